"""Tiling, compilation, mixed precision and CUDA graphs, all applied to the one algorithm from outside."""

import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from sb3_dreamer.config.settings import RunSettings, Settings
from sb3_dreamer.envs.native_libraries import import_triton_before_mesa
from sb3_dreamer.models.actor_critic import ActorCritic
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.runtime.cuda_graph import Graphed
from sb3_dreamer.runtime.tiling import tiled

Function = Callable[..., Any]

_TILE_ROWS = 1024
_TILE_IMAGES = 128
# Compiling takes about a minute. It saves about a tenth of a second an update on large batches, and nothing on small.
_FEWEST_UPDATES_TO_COMPILE = 2000
_FEWEST_STARTS_TO_COMPILE = 512


def _compilation_repays(settings: Settings, updates: float) -> bool:
    """Tell whether compiling for the CPU saves time over this many updates."""
    starts = settings.run.batch_size * settings.run.batch_length * settings.behavior.imagination_fraction
    may_pause = settings.run.async_collection != "real_time"
    return may_pause and updates >= _FEWEST_UPDATES_TO_COMPILE and starts >= _FEWEST_STARTS_TO_COMPILE


class FastPath:
    """Swaps the policy's hot methods for faster ones, only within :meth:`active` and :meth:`acting`.

    Outside them the policy is plain, so it saves and copies as ever.
    """

    def __init__(self, policy: DreamerPolicy, settings: RunSettings) -> None:
        self._policy = policy
        self.device = policy.device
        precision = settings.precision
        if precision == "auto":
            native = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            precision = "bfloat16" if native else "float32"
        self.dtype: torch.dtype = getattr(torch, precision)
        self.compiling = settings.compile is True
        self._uses_graphs = self.device.type == "cuda" and settings.compile is not False
        self._swaps: list[tuple[nn.Module, str, Function]] = []
        self._act: Function | None = None

    def decide(self, settings: Settings, updates: float, chosen_before: bool) -> bool:
        """Let ``compile="auto"`` compile for a run of this many updates. Tell whether it has ever chosen to."""
        if settings.run.compile != "auto":
            return chosen_before
        chosen = chosen_before or _compilation_repays(settings, updates)
        # On a GPU, graphs give the gain without a compiler.
        if chosen and not self.compiling and self.device.type == "cpu" and shutil.which(os.environ.get("CXX", "g++")):
            self.compiling, self._swaps, self._act = True, [], None
        return chosen

    def capture(self, function: Function) -> Function:
        """Run a function of tensors as a CUDA graph, where those are in use."""
        return Graphed(function, self._policy) if self._uses_graphs else function

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Speed up the policy's ``step`` and ``predict``."""
        self._act = self._act or self.capture(self._compile(self._policy.act))
        vars(self._policy)["act"] = self._act
        try:
            yield
        finally:
            vars(self._policy).pop("act", None)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Apply everything to one forward pass."""
        self._swaps = self._swaps or self._make_swaps()
        with ExitStack() as stack:
            for owner, name, function in self._swaps:
                vars(owner)[name] = function
                stack.callback(vars(owner).pop, name)
            if self.compiling:
                # Compile each backward pass at once, so that a failure comes where there is a way back.
                stack.enter_context(torch._functorch.config.patch(force_non_lazy_backward_lowering=True))
            if self.dtype != torch.float32:
                stack.enter_context(torch.autocast(self.device.type, self.dtype))
            yield

    @contextmanager
    def tensor_cores(self) -> Iterator[None]:
        """Allow TF32 products on a GPU, and then put the process's own setting back."""
        matmul = torch.backends.cuda.matmul
        before = matmul.fp32_precision
        if self.device.type != "cuda" or before == "tf32":
            yield
            return
        matmul.allow_tf32 = True  # sets the newer switch too; parts of PyTorch raise if the two disagree
        try:
            yield
        finally:
            matmul.allow_tf32, matmul.fp32_precision = False, before

    def _compile(self, eager: Function) -> Function:
        """Compile a function if compilation is on. The first failure turns it off, with a warning."""
        if self.compiling and not import_triton_before_mesa():
            self._give_up("Triton crashes when loaded after Mesa; `import triton` before dm_control or shimmy")
        if not self.compiling:
            return eager
        compiled = torch.compile(eager, dynamic=False, isolate_recompiles=True)  # type: ignore[call-overload]

        def with_fallback(*arguments: Any) -> Any:
            if self.compiling:
                try:
                    return compiled(*arguments)
                except torch._dynamo.exc.TorchDynamoException as error:
                    self._give_up(str(error).strip().splitlines()[0])
            return eager(*arguments)

        return with_fallback

    def _make_swaps(self) -> list[tuple[nn.Module, str, Function]]:
        world_model = self._policy.world_model
        observations = _TILE_IMAGES if self._policy.observations.image_shapes else _TILE_ROWS
        # Each method, whether to compile it, and its tile. Compiling the loops around the steps would take many
        # minutes, and compiled convolutions are no faster.
        methods: list[tuple[nn.Module, str, bool, int | None]] = [
            (world_model.rssm, "observe_step", True, None),
            (world_model, "embed", False, observations),
            (world_model.decoder, "errors", False, observations),
            (world_model, "outcomes", True, _TILE_ROWS),
        ]
        for actor_critic in (module for module in self._policy.modules() if isinstance(module, ActorCritic)):
            methods += [
                (actor_critic, "dream_step", True, None),
                (actor_critic, "value", True, _TILE_ROWS),
                (actor_critic, "critic_errors", True, _TILE_ROWS),
            ]
        swaps = []
        for owner, name, compiles, tile in methods:
            if not hasattr(owner, name):  # the decoder-free loss needs the whole batch at once
                continue
            function = self._compile(getattr(owner, name)) if compiles else getattr(owner, name)
            swaps.append((owner, name, tiled(function, tile) if tile and self.device.type == "cpu" else function))
        return swaps

    def _give_up(self, cause: str) -> None:
        self.compiling = False
        warnings.warn(f"Dreamer cannot compile, and goes on without: {cause}", stacklevel=1)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_swaps": [], "_act": None}  # they are bound to this policy, not to a copy's
