PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install train test lint benchmark gpu test-pinned test-lowest test-highest

install: $(INSTALLED)

# torch goes first, so that pip keeps the tested release.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

train: $(INSTALLED)
	$(BIN)/python train.py --env dm_control/walker-walk-v0 --n-timesteps 12500 --eval-freq 2500 --eval-episodes 2 \
		--log-interval -2 --tensorboard-log logs/tensorboard --video-freq -1 --progress

# SLOW=1 adds the slowest tests, TESTS names files, and SPAWN=1 starts workers as Windows does.
PYTEST = pytest --numprocesses 2 --dist worksteal $(if $(SLOW),,-m "not slow") $(if $(SPAWN),--spawn)
test: $(INSTALLED)
	$(BIN)/$(PYTEST) $(TESTS)

# These suites need an older MuJoCo or protobuf, so each gets an environment of its own.
PINNED ?= brax fetch unity
test-pinned: $(PINNED:%=.venv-%/.installed)
	for suite in $(PINNED); do .venv-$$suite/bin/pytest tests/envs/pinned/core.py tests/envs/pinned/$$suite.py || exit; done

.venv-%/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	$(@D)/bin/pip install --quiet --editable ".[$*]" pytest
	touch $@

# The oldest and the newest releases that pyproject.toml allows. On Linux each downloads a CUDA build of PyTorch.
test-lowest test-highest: test-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet uv
	.venv-$*/bin/uv pip install --quiet --python .venv-$* --upgrade --resolution $(subst lowest,lowest-direct,$*) \
		--compile-bytecode --editable ".[dev]"
	.venv-$*/bin/$(PYTEST) $(TESTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed

# If the peer cannot be installed, the rest still runs.
gpu: $(INSTALLED)
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'PyTorch finds no CUDA device.')"
	-$(BIN)/pip install --quiet $(TORCH) torchrl==0.15.0
	$(BIN)/python -m benchmarks.gpu
