"""How the update and acting run: compiled on a CPU, as CUDA graphs on a GPU, and in which precision.

Both are functions of tensors, which are handed in whole. Nothing here knows or replaces any part of the networks.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from sb3_dreamer.config.settings import RunSettings
from sb3_dreamer.policies import ActingFunction, DreamerPolicy
from sb3_dreamer.runtime.captured import Captured, Recorder
from sb3_dreamer.runtime.cuda_graph import CudaGraph
from sb3_dreamer.runtime.native.library import kernels
from sb3_dreamer.runtime.native.program import Program

Function = Callable[..., Any]

# Compiling costs about as much as this many plain updates. The count is saved, so a resumed run switches where an
# unbroken one would.
UPDATES_BEFORE_COMPILING = 50


class FastPath:
    """The faster forms of one policy's update and acting. The policy itself stays plain."""

    def __init__(self, policy: DreamerPolicy, settings: RunSettings) -> None:
        self._policy, self.device = policy, policy.device
        precision = settings.precision
        if precision == "auto":
            native = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device)[0] >= 8
            precision = "bfloat16" if native else "float32"
        self.dtype: torch.dtype = getattr(torch, precision)
        self._compile = settings.compile
        self._waits = UPDATES_BEFORE_COMPILING if settings.compile == "auto" and self.device.type == "cpu" else 0
        self._plain_updates_left = 0
        self.captured: dict[str, Function] = {}

    def update(self, function: Function, updates_so_far: int, *arguments: Any) -> Any:
        """Run one update in its fastest form."""
        self._plain_updates_left = max(self._plain_updates_left - 1, 0)
        return self.for_updates("update", function, updates_so_far)(*arguments)

    def for_updates(self, name: str, function: Function, updates_so_far: int) -> Function:
        """Give the fastest form of the function called ``name``, which depends on the same settings as the update."""
        return function if updates_so_far < self._waits or self._plain_updates_left else self._capture(name, function)

    def acting(self, updates_so_far: int) -> ActingFunction | None:
        """Give a faster form of the policy's ``act``, if there is one yet."""
        return None if updates_so_far < self._waits else self._capture("act", self._policy.act)

    def forget_update(self) -> None:
        """Drop a captured update, whose settings have changed. They may go on changing, so wait before the next."""
        if "update" in self.captured or self._plain_updates_left:
            self._plain_updates_left = self._waits
        self.captured = {name: each for name, each in self.captured.items() if name == "act"}

    def autocast(self) -> AbstractContextManager[Any]:
        """Run layers in the chosen precision."""
        if self.dtype == torch.float32:
            return nullcontext()
        # Autocast asks the current GPU whether it has bfloat16.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            return torch.autocast(self.device.type, self.dtype)

    @contextmanager
    def tensor_cores(self) -> Iterator[None]:
        """Allow TF32 products on a GPU, unless the process has made its own choice."""
        matmul = torch.backends.cuda.matmul
        if self.device.type != "cuda" or matmul.fp32_precision != "none":
            yield
            return
        matmul.allow_tf32 = True  # sets the newer switch too; parts of PyTorch raise if the two disagree
        try:
            yield
        finally:
            matmul.allow_tf32, matmul.fp32_precision = False, "none"

    def _capture(self, name: str, function: Function) -> Function:
        if name not in self.captured:
            self.captured[name] = function
            trains = name == "update"
            if self._compile and (record := self._recorder(trains)) is not None:
                self.captured[name] = Captured(function, self._policy, record, trains, self._compile is True)
        return self.captured[name]

    def _recorder(self, trains: bool) -> Recorder | None:
        if self.device.type == "cuda":
            return partial(CudaGraph, self.device, self._policy if trains else None)
        if self.device.type == "cpu" and self.dtype == torch.float32 and (library := kernels()) is not None:
            return partial(Program, library)
        return None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "captured": {}}  # they are bound to this policy's memory, not to a copy's
