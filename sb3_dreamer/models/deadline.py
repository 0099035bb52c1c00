"""A time limit that is part of the task: a clock shows it, a payoff is due at it, or it comes after a single step.

Elsewhere a truncated episode could have gone on, so its last state keeps its value. Past a deadline there is only
what the model makes up. The agent would plan for time that it never has, and miss what is due at the end.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class Deadline(NamedTuple):
    """What tells an episode that ran out of time from one that was interrupted."""

    is_clock: np.ndarray  # (N,), flags those of an observation's numbers that tell the time, if any do
    reading: np.ndarray  # (N,), the numbers when time is up, in the env's own units
    length: int  # the steps that an episode must have had, or 0 for any

    def shows_in(self, last: np.ndarray) -> np.ndarray:
        """Flag which of episodes' ``last`` observations (n, N) agree with the clock's last reading."""
        return (last[:, self.is_clock] == self.reading[self.is_clock]).all(-1)


class KeptDeadline(nn.Module):
    """Saves the deadline, if there is one, with the weights. learning/survey/deadline.py finds it."""

    is_clock: Tensor
    reading: Tensor
    length: Tensor  # -1 for no deadline

    def __init__(self, numbers: int) -> None:
        super().__init__()
        self.register_buffer("is_clock", torch.zeros(numbers))
        self.register_buffer("reading", torch.zeros(numbers, dtype=torch.float64))
        self.register_buffer("length", torch.full((), -1.0))

    def get(self) -> Deadline | None:
        """Read it, which waits for the device."""
        if (length := int(self.length)) < 0:
            return None
        return Deadline(self.is_clock.cpu().numpy() > 0, self.reading.cpu().numpy(), length)

    def set(self, deadline: Deadline | None) -> None:
        """Replace it."""
        self.length.fill_(-1 if deadline is None else deadline.length)
        if deadline is not None:
            self.is_clock.copy_(torch.from_numpy(deadline.is_clock))
            self.reading.copy_(torch.from_numpy(deadline.reading))
