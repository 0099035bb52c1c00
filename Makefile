PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install train test lint benchmark gpu test-pinned

install: $(INSTALLED)

# torch goes first, so that pip keeps the tested release.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

train: $(INSTALLED)
	$(BIN)/python train.py --env dm_control/walker-walk-v0 --n-timesteps 12500 --eval-freq 2500 --eval-episodes 2 \
		--log-interval -2 --tensorboard-log logs/tensorboard --video-freq -1 --progress

# SLOW=1 adds the tests that run a C++ compiler or start many processes.
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(if $(SLOW),,-m "not slow")

# These suites need an older MuJoCo or protobuf, so each gets an environment of its own.
PINNED ?= brax fetch unity
test-pinned: $(PINNED:%=.venv-%/.installed)
	for suite in $(PINNED); do .venv-$$suite/bin/pytest tests/envs/pinned/core.py tests/envs/pinned/$$suite.py || exit; done

.venv-%/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0
	$(@D)/bin/pip install --quiet --editable ".[$*]" pytest
	touch $@

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed

gpu: $(INSTALLED)
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'PyTorch finds no CUDA device.')"
	$(BIN)/pytest tests/runtime/test_cuda.py
	$(BIN)/python -m benchmarks.speed --device cuda --precision bfloat16 --rounds 50
