"""Keeping the reward head from learning a noisy reward by heart."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sb3_dreamer.maths.records import Batch, State
from sb3_dreamer.maths.running import if_finite

_USUAL_RATE, _NEW_RATE = 0.1, 0.02
_SMALLEST_ERROR, _HARMLESS_GAP = 0.01, 0.015  # standardised rewards have a spread of 1
_FEWEST_NEW = 2e-4  # a share of rows. With fewer, as in offline training, the gap fades


class RewardSmoothing(nn.Module):
    """Blurs the h that the reward head trains on, and weakens its pull on the cell, as far as the head overfits.

    Each history in replay is unique, so the cell can store the noise that followed it. The reward is then a jagged
    function of the actions, and the actor follows its gradient nowhere. That shows as a gap between the errors on new
    rows and on replayed ones. A large error alone proves nothing: it may be a cue that is yet to be remembered.

    The means are geometric, so a reward that is uncertain at only a few steps leaves no gap. z stays sharp, or a small
    difference of two sensors could not be learned.

    :param blur: The spread of the noise on h, for each unit of the gap
    """

    log_error: Tensor  # the running mean over all rows
    of_new_rows: Tensor  # (2,), running means: their share of all rows, and that times their surplus over log_error

    def __init__(self, blur: float, cell_size: int) -> None:
        super().__init__()
        self._blur, self._cell_size = blur, cell_size
        self.register_buffer("log_error", torch.zeros(()))
        self.register_buffer("of_new_rows", torch.zeros(2))

    @property
    def gap(self) -> Tensor:
        """By how much the error on new rows exceeds the usual one, but at most half of their error."""
        share, surplus = self.of_new_rows
        on_new = (self.log_error + surplus / (share + _FEWEST_NEW)).exp()
        return (on_new - self.log_error.exp()).minimum(on_new / 2).clamp(min=0)

    def forward(self, states: State, noise: Tensor) -> Tensor:
        """Give the features (..., F) to train on, given standard normal ``noise`` (..., D)."""
        gap = self.gap
        memory, beside = (states.recurrent + self._blur * gap * noise).tensor_split([self._cell_size], -1)
        memory = memory.detach().lerp(memory, (_HARMLESS_GAP / gap.clamp(min=_HARMLESS_GAP)).square())
        return torch.cat([memory, beside, states.stochastic], -1)

    def follow(self, errors: Tensor, batch: Batch, pool: Callable[[Tensor], Tensor]) -> None:
        """Take in the ``errors`` (T, B) on a batch. ``pool`` joins all ranks' shares of a tensor."""
        is_paid = ~batch.is_first
        surplus = is_paid * ((errors.abs() + _SMALLEST_ERROR).log() - self.log_error)
        is_new = torch.zeros_like(surplus) if batch.is_new is None else (is_paid & batch.is_new).float()
        means = pool(torch.stack([surplus, is_new, is_new * surplus], -1)).mean((0, 1))
        self.log_error.copy_(if_finite(self.log_error + _USUAL_RATE * means[0], self.log_error))
        self.of_new_rows.copy_(if_finite(self.of_new_rows.lerp(means[1:], _NEW_RATE), self.of_new_rows))
