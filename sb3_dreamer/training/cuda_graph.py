"""Running a function of tensors as one CUDA graph, since on a GPU Dreamer is bound by kernel launches."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_WARM_UP_CALLS = 3  # lets cuBLAS, cuDNN and any compilation set themselves up, which they cannot during a capture


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Graphed:
    """Captures ``function`` for the shapes of its first call. Calls with other shapes run it as it is.

    The function must not wait for the device or branch on data, and must change its state only in place.
    The warm-up calls are real calls, and a capture executes nothing, so no work is repeated or lost.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._signature: list[Any] | None = None
        self._calls = 0
        self._failed = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arguments: Any) -> Any:
        signature = [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(arguments)]
        self._signature = self._signature or signature
        if self._failed or signature != self._signature:
            return self._function(*arguments)
        with torch.cuda.device(self._device):
            self._calls += 1
            if self._calls <= _WARM_UP_CALLS:
                return self._warm_up(arguments)
            if self._graph is None and not self._capture(arguments):
                return self._function(*arguments)
            assert self._graph is not None
            for held, given in zip(_tensors(self._inputs), _tensors(arguments), strict=True):
                held.copy_(given)
            self._graph.replay()
            return tree_map_only(Tensor, Tensor.clone, self._outputs)  # the next replay overwrites them

    def _warm_up(self, arguments: tuple[Any, ...]) -> Any:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            outputs = self._function(*arguments)
        torch.cuda.synchronize()
        return outputs

    def _capture(self, arguments: tuple[Any, ...]) -> bool:
        self._inputs = tree_map_only(Tensor, Tensor.clone, arguments)
        try:
            graph = torch.cuda.CUDAGraph()
            # The outer context puts the caller's stream back even where a failed capture does not.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, capture_error_mode="thread_local"),
            ):
                self._outputs = self._function(*self._inputs)
        except RuntimeError as error:
            self._failed = True
            warnings.warn(f"Dreamer cannot capture a CUDA graph, and goes on without: {error}", stacklevel=1)
            return False
        self._graph = graph
        return True

    def __getstate__(self) -> dict[str, Any]:
        # A graph points at this process's memory. A copy captures its own.
        return vars(Graphed(self._function, self._device))
