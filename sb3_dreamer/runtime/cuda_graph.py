"""Running a function of tensors as one CUDA graph, since on a GPU Dreamer is bound by kernel launches."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_WARM_UP_CALLS = 3  # lets cuBLAS, cuDNN and any compilation set themselves up, which they cannot during a capture
_MOST_GRAPHS = 4  # each keeps its own memory


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Graph:
    """One set of shapes. The warm-up calls are real calls and a capture executes nothing, so no work is repeated."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function = function
        self._inputs = tree_map_only(Tensor, Tensor.clone, arguments)
        self._stream = torch.cuda.Stream()
        self.calls = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        capturing = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        # The outer context puts the caller's stream back even where a failed capture does not.
        with torch.cuda.stream(torch.cuda.current_stream()), capturing:
            self._outputs = self._function(*self._inputs)
        self.graph = graph

    def run(self, arguments: tuple[Any, ...]) -> Any:
        self.calls += 1
        for held, given in zip(_tensors(self._inputs), _tensors(arguments), strict=True):
            held.copy_(given)
        if self.graph is not None:
            self.graph.replay()
        else:
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                self._outputs = self._function(*self._inputs)
            torch.cuda.synchronize()
        return tree_map_only(Tensor, Tensor.clone, self._outputs)  # the next replay overwrites them


class Graphed:
    """Captures ``function``, which uses the weights of ``module``, for each of the first few shapes that it meets.

    The function must not wait for the device or branch on data, and must change its state only in place.
    If it needs gradients, it must turn them on itself.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self._function = function
        self._weights = list(module.parameters())
        self._addresses: list[int] = []
        self._failed = False
        self._lock = threading.Lock()  # a graph's inputs and outputs are shared between callers
        self.graphs: dict[tuple[Any, ...], _Graph] = {}

    def __call__(self, *arguments: Any) -> Any:
        signature = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in tree_leaves(arguments))
        # A capture in inference mode would leave CUDA's random generator unfit for any later one outside it.
        with self._lock, torch.cuda.device(self._weights[0].device), torch.inference_mode(False), torch.no_grad():
            graph = self._graph_for(signature, arguments)
            return self._function(*arguments) if graph is None else graph.run(arguments)

    def _graph_for(self, signature: tuple[Any, ...], arguments: tuple[Any, ...]) -> _Graph | None:
        # Module.to() and SB3's load_from_vector() move the weights, and a graph would go on reading the old memory.
        if (addresses := [weight.data_ptr() for weight in self._weights]) != self._addresses:
            self._addresses, self.graphs = addresses, {}
        if signature not in self.graphs and not self._failed and len(self.graphs) < _MOST_GRAPHS:
            self.graphs[signature] = _Graph(self._function, arguments)
        graph = self.graphs.get(signature)
        if graph is not None and graph.calls == _WARM_UP_CALLS:
            try:
                graph.capture()
            except RuntimeError as error:
                self._failed, self.graphs, graph = True, {}, None
                warnings.warn(f"Dreamer cannot capture a CUDA graph, and goes on without: {error}", stacklevel=1)
        return graph

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "graphs": {}}  # a copy captures its own

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())
