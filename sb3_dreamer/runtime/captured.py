"""Running a function of tensors from a recording of it, for as long as that recording holds."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

Replay = Callable[[], Any]
"""Calls a function on the tensors that it was recorded with, and gives tensors that the next call may overwrite."""
Recorder = Callable[[Callable[..., Any], tuple[Any, ...]], Replay]
Exchange = Callable[[list[Tensor]], None]
"""Changes tensors in place by means that no recording sees, such as other processes."""

_defer: ContextVar[Callable[[Exchange, list[Tensor]], None] | None] = ContextVar("defer", default=None)
_MOST_RECORDINGS = 8  # each keeps its own memory
_KNOWN_PACKAGES = ("torch.nn.", "sb3_dreamer.", "stable_baselines3.")


class NotRecordable(Exception):
    """A recording would not do what the function does."""


def unrecorded(exchange: Exchange, tensors: Sequence[Tensor]) -> None:
    """Call ``exchange`` now or, during a recording, at this point of each replay."""
    if (defer := _defer.get()) is None:
        exchange(list(tensors))
    else:
        defer(exchange, list(tensors))


@contextmanager
def deferring_exchanges(defer: Callable[[Exchange, list[Tensor]], None]) -> Iterator[None]:
    """Hand this thread's :func:`unrecorded` calls to a recorder."""
    before = _defer.set(defer)
    try:
        yield
    finally:
        _defer.reset(before)


class Captured:
    """Records ``function``, which uses the weights of ``module``, for each set of shapes that it meets.

    The function must not branch on data, must change its state only in place, and must turn gradients on itself.

    :param trains: Whether it matters which weights are frozen
    :param trusts_all_modules: Record even if a hook or a class from elsewhere might do in Python what no recording sees
    """

    def __init__(
        self, function: Callable[..., Any], module: nn.Module, record: Recorder, trains: bool, trusts_all_modules: bool
    ) -> None:
        self._function, self._module, self._record = function, module, record
        self._trains, self._trusts_all_modules = trains, trusts_all_modules
        self._lock = threading.Lock()  # a recording's inputs and results are shared between callers
        self._is_recordable = False
        self.recordings: dict[tuple[Any, ...], tuple[Replay, list[Tensor]]] = {}
        self._survey()

    def __call__(self, *arguments: Any) -> Any:
        signature: list[Any] = [self._module.training]
        given: list[Tensor] = []
        _describe(arguments, signature, given)
        # Tensors that were made in inference mode could not be written outside it.
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self._fingerprint() != self._surveyed:
                self._survey()
            if self._is_recordable:
                try:
                    return self._replay(tuple(signature), arguments, given)
                except NotRecordable as reason:
                    self._is_recordable, self.recordings = False, {}
                    warnings.warn(f"Dreamer goes on without its fast path, since {reason}.", stacklevel=1)
            return self._function(*arguments)

    def _replay(self, signature: tuple[Any, ...], arguments: tuple[Any, ...], given: list[Tensor]) -> Any:
        if (recording := self.recordings.pop(signature, None)) is None:
            inputs = _cloned(arguments)
            held: list[Tensor] = []
            _describe(inputs, [], held)
            recording = self._record(self._function, inputs), held
            if len(self.recordings) == _MOST_RECORDINGS:
                del self.recordings[next(iter(self.recordings))]
        replay, held = self.recordings[signature] = recording  # the latest used goes last
        for place, tensor in zip(held, given, strict=True):
            place.copy_(tensor)
        return _cloned(replay())

    def _survey(self) -> None:
        modules = list(self._module.modules())
        self._tables = [
            table for each in modules for table in (each._modules, each._parameters, each._buffers) if table
        ]
        self._hooks = [table for each in modules for table in (each._forward_hooks, each._forward_pre_hooks)]
        self._hooks += [each._backward_hooks for each in modules if self._trains]
        self._tensors = [*self._module.parameters(), *self._module.buffers()]
        self._members = modules  # alive, so that no newcomer gets the id of one of them
        self._surveyed = self._fingerprint()
        is_known = all(type(each).__module__.startswith(_KNOWN_PACKAGES) for each in modules[1:])
        self._is_recordable = self._trusts_all_modules or (is_known and not any(self._hooks))
        self.recordings = {}

    def _fingerprint(self) -> tuple[Any, ...]:
        """Change when a layer is swapped, hooked or frozen, or its weights move, as they do in ``Module.to``."""
        return (
            list(map(id, chain.from_iterable([table.values() for table in self._tables]))),
            list(map(Tensor.data_ptr, self._tensors)),
            self._trains and [(tensor.requires_grad, len(tensor._backward_hooks or ())) for tensor in self._tensors],
            any(self._hooks),
        )


# PyTorch's tree functions do the same as these two, but take longer than a whole recorded action.
def _describe(value: Any, signature: list[Any], tensors: list[Tensor]) -> None:
    if isinstance(value, Tensor):
        signature += value.shape, value.dtype
        tensors.append(value)
    elif isinstance(value, tuple | list | dict):
        for part in value.items() if isinstance(value, dict) else value:
            _describe(part, signature, tensors)
    else:
        signature.append(value)


def _cloned(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone(memory_format=torch.contiguous_format)
    if isinstance(value, dict):
        return {key: _cloned(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map(_cloned, value))
    return value
