"""From NumPy to tensors of the right device and type."""

import threading
from contextlib import ContextDecorator

import numpy as np
import torch

_CPU = torch.device("cpu")  # a comparison is quicker than reading a device's type


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Share the array on a CPU. Send it to a GPU through pinned memory, so that the host does not wait."""
    tensor = torch.from_numpy(array)
    if device == _CPU:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class _Float32ByDefault(ContextDecorator):
    """Make float32 tensors, even in a program that has called ``torch.set_default_dtype``.

    The default belongs to the process, so the last thread to leave puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._chosen = threading.Lock(), 0, torch.float32

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if (chosen := torch.get_default_dtype()) != torch.float32:
                self._chosen = chosen
                torch.set_default_dtype(torch.float32)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._chosen != torch.float32:
                torch.set_default_dtype(self._chosen)
                self._chosen = torch.float32


float32_by_default = _Float32ByDefault()
