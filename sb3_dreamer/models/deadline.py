"""A time limit that is part of the task: a clock shows it, a payoff is due at it, or it comes after a single step.

Elsewhere a truncated episode could have gone on, so its last state keeps its value. Past a deadline there is only
what the model makes up. The agent would plan for time that it never has, and miss what is due at the end.
"""

import numpy as np
import torch
from torch import Tensor, nn


class Deadline(nn.Module):
    """What the clock reads when time is up. learning/survey/deadline.py finds that."""

    is_known: Tensor
    is_clock: Tensor  # (N,), 1 for each of an observation's numbers that tells the time, if any does
    reading: Tensor  # (N,), in the env's own units

    def __init__(self, numbers: int) -> None:
        super().__init__()
        self.register_buffer("is_known", torch.zeros(()))
        self.register_buffer("is_clock", torch.zeros(numbers))
        self.register_buffer("reading", torch.zeros(numbers, dtype=torch.float64))

    def is_met(self, last: np.ndarray) -> np.ndarray:
        """Flag which of episodes' ``last`` observations (n, N) show that time was up. It waits for the device."""
        is_clock, reading = self.is_clock.cpu().numpy() > 0, self.reading.cpu().numpy()
        return bool(self.is_known) & (last[:, is_clock] == reading[is_clock]).all(-1)
