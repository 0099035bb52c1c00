"""Compilation and mixed precision, applied to an update from outside."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from stable_baselines3.common.utils import get_device

from sb3_dreamer.config.settings import RunSettings
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.native_libraries import import_triton_before_mesa
from sb3_dreamer.policies import DreamerPolicy


def choose_device(requested: torch.device | str) -> torch.device:
    """Resolve a device as SB3 does, but do not fall back to the CPU in silence."""
    try:
        device = get_device(requested)
    except RuntimeError as error:
        raise DreamerError(f"Unknown device {requested!r}. Use 'auto', 'cpu', 'cuda' or 'cuda:N'.") from error
    if str(requested).startswith("cuda") and device.type != "cuda":
        warnings.warn(
            f"device={str(requested)!r} was asked for, but PyTorch finds no CUDA device, so Dreamer uses the CPU. "
            "Install a CUDA build of PyTorch, or pass device='cpu'.",
            stacklevel=3,
        )
    return device


class FastPath:
    """Within :meth:`active`, the policy's step functions are compiled and its layers run in lower precision."""

    def __init__(self, policy: DreamerPolicy, settings: RunSettings) -> None:
        self._device_type = policy.device.type
        precision = settings.precision
        if precision == "auto":
            native = self._device_type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            precision = "bfloat16" if native else "float32"
        self.dtype: torch.dtype = getattr(torch, precision)
        self._compiling = settings.compile is True
        rssm = policy.world_model.rssm
        self._steps = [(rssm, "observe_step"), (rssm, "imagine_step"), (policy.actor_critic, "act")]
        self._compiled: dict[str, Callable[..., Any]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Apply both for one forward pass. Outside it the policy is plain, so it saves, copies and acts as ever."""
        if self._compiling and not self._compiled:
            self._compile()
        steps = self._steps if self._compiling else []
        for owner, name in steps:
            vars(owner)[name] = self._compiled[name]
        try:
            if self.dtype == torch.float32:
                yield
            else:
                with torch.autocast(self._device_type, self.dtype):
                    yield
        finally:
            for owner, name in steps:
                del vars(owner)[name]

    def _compile(self) -> None:
        if import_triton_before_mesa():
            self._compiled = {name: self._with_fallback(getattr(owner, name)) for owner, name in self._steps}
        else:
            self._give_up("Triton crashes when loaded after Mesa; `import triton` before dm_control or shimmy")

    def _with_fallback(self, eager: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(eager, dynamic=False)

        def step(*arguments: Any) -> Any:
            if self._compiling:
                try:
                    return compiled(*arguments)
                except torch._dynamo.exc.TorchDynamoException as error:
                    self._give_up(str(error).strip().splitlines()[0])
            return eager(*arguments)

        return step

    def _give_up(self, cause: str) -> None:
        self._compiling = False
        warnings.warn(f"Dreamer cannot compile, and goes on without: {cause}", stacklevel=1)
