"""Running a function of tensors as CUDA graphs, since on a GPU Dreamer is bound by kernel launches."""

import gc
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sb3_dreamer.runtime.captured import Exchange, NotRecordable, deferring_exchanges

_WARM_UP_CALLS = 3  # lets cuBLAS and cuDNN set themselves up, which they cannot during a capture
_SETTING_UP = threading.Lock()  # a process has one capture at a time, and no thread may wait for the device during it


class CudaGraph:
    """One set of shapes. The warm-up calls are real calls and a capture executes nothing, so no work is repeated.

    It is one graph, unless ranks exchange tensors. Those calls run between graphs, since a collective inside one
    escapes the timeout and can hang ``destroy_process_group`` (pytorch#115388).

    :param trained: The module that the function takes gradients for, if it takes any
    """

    def __init__(
        self, device: torch.device, trained: nn.Module | None, function: Callable[..., Any], arguments: Sequence[Any]
    ) -> None:
        self._device, self._trained, self._function, self._arguments = device, trained, function, arguments
        self._stream, self._calls = torch.cuda.Stream(device), 0
        self.stages: list[Callable[[], object]] = []

    def __call__(self) -> Any:
        with torch.cuda.device(self._device):
            if not self.stages:
                with _SETTING_UP:
                    if self._trained is not None:
                        _drop_gradient_accumulators(self._trained)
                    self._warm_up() if self._calls < _WARM_UP_CALLS else self._capture()
            for stage in self.stages:
                stage()
        return self._results

    def _warm_up(self) -> None:
        self._calls += 1
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            self._results = self._function(*self._arguments)
        torch.cuda.synchronize()

    def _capture(self) -> None:
        stages: list[Callable[[], object]] = []
        capturing, pool, was_collecting = ExitStack(), torch.cuda.graph_pool_handle(), gc.isenabled()

        def begin_graph() -> None:
            graph = torch.cuda.CUDAGraph()
            capturing.enter_context(torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"))
            stages.append(graph.replay)

        def between_graphs(exchange: Exchange, tensors: list[Tensor]) -> None:
            capturing.close()
            stages.append(partial(exchange, tensors))
            begin_graph()

        gc.collect()
        gc.disable()  # freeing an old graph in the middle of a capture would spoil it (pytorch#161037)
        try:
            # The outer context puts the caller's stream back even where a failed capture does not.
            with torch.cuda.stream(torch.cuda.current_stream()), capturing, deferring_exchanges(between_graphs):
                begin_graph()
                self._results = self._function(*self._arguments)
        except RuntimeError as error:
            # Ending a spoiled capture raises an error of its own, which says nothing of the cause.
            raise NotRecordable(f"a CUDA graph could not be captured: {error.__context__ or error}") from error
        finally:
            if was_collecting:
                gc.enable()
        self.stages = stages


def _drop_gradient_accumulators(module: nn.Module) -> None:
    """Have the next backward pass make its own, on its own stream.

    A live autograd graph, such as a user's ``weight.clone()``, keeps a weight's accumulator on the stream where that
    graph was made, and a capture cannot wait for that stream. PyTorch drops the accumulator when the dtype changes.
    """
    for weight in module.parameters():
        values = weight.data
        weight.data = values.new_empty(0, dtype=torch.float64)
        weight.data = values
