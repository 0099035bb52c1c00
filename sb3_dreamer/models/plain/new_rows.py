"""Counting the rows that no network has trained on yet, which are the only fair test of one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sb3_dreamer.maths.records import Batch

_UNTRAINED_UPDATES = 50  # errors until then show only how each network began


class Tally(NamedTuple):
    """How a batch adds to the evidence. A row counts in proportion to the rows before it, since networks improve."""

    weight: Tensor  # (T, B), 1 for a row that counts
    kept: Tensor  # the share of the earlier evidence that stays
    batches: Tensor  # that all rows so far would fill

    def shrinkage(self, standard_errors: float) -> Tensor:
        """Give the L1 step that drops a weight unless its gradient over all of replay is that far from 0.

        Adam's step is g / √(g² + s²) for a gradient g whose noise in one batch is s. Over all of replay, chance alone
        gives a g of s / √batches.
        """
        return standard_errors / (standard_errors**2 + self.batches).sqrt()


class NewRows(nn.Module):
    """The counts of new rows and of updates."""

    rows: Tensor
    updates: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("rows", "updates"):
            self.register_buffer(name, torch.zeros(()))

    def count(self, batch: Batch, pool: Callable[[Tensor], Tensor]) -> Tally:
        """Take in one update's batch. ``pool`` joins all ranks' shares of a tensor."""
        is_new = torch.zeros_like(batch.reward) if batch.is_new is None else (batch.is_new & ~batch.is_first).float()
        all_new, before = pool(is_new), self.rows + 1
        self.rows.add_(all_new.sum())
        is_trained = self.updates.add_(1) > _UNTRAINED_UPDATES
        return Tally(is_new * is_trained, before / (self.rows + 1), self.rows / all_new.numel())
