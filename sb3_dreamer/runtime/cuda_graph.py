"""Running a function of tensors as one CUDA graph, since on a GPU Dreamer is bound by kernel launches."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from sb3_dreamer.runtime.captured import NotRecordable

_WARM_UP_CALLS = 3  # lets cuBLAS and cuDNN set themselves up, which they cannot during a capture


class CudaGraph:
    """One set of shapes. The warm-up calls are real calls and a capture executes nothing, so no work is repeated."""

    def __init__(self, device: torch.device, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._device, self._function, self._arguments = device, function, arguments
        self._stream, self._calls = torch.cuda.Stream(device), 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Any:
        with torch.cuda.device(self._device):
            if self._calls == _WARM_UP_CALLS:
                self._capture()
            self._calls += 1
            if self.graph is not None:
                self.graph.replay()
            else:
                torch.cuda.synchronize()
                with torch.cuda.stream(self._stream):
                    self._results = self._function(*self._arguments)
                torch.cuda.synchronize()
        return self._results

    def _capture(self) -> None:
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        capturing = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        gc.collect()
        gc.disable()  # freeing an old graph in the middle of a capture would spoil it (pytorch#161037)
        try:
            # The outer context puts the caller's stream back even where a failed capture does not.
            with torch.cuda.stream(torch.cuda.current_stream()), capturing:
                self._results = self._function(*self._arguments)
        except RuntimeError as error:
            # Ending a spoiled capture raises an error of its own, which says nothing of the cause.
            raise NotRecordable(f"a CUDA graph could not be captured: {error.__context__ or error}") from error
        finally:
            if was_collecting:
                gc.enable()
        self.graph = graph
