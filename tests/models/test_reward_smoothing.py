"""Smoothing follows how far the reward head overfits, and not how wrong it is."""

import pytest
import torch
from torch.testing import assert_close

from sb3_dreamer.maths.records import Batch, State
from sb3_dreamer.models.reward_smoothing import RewardSmoothing
from tests.helpers import tiny


def after_errors(on_new, on_old, smoothing=None, new_rows=1):
    """Follow batches of 20 rows. With the floor of 0.01, the errors are as given. A first row's means nothing."""
    smoothing, row = smoothing or RewardSmoothing(blur=2, cell_size=2), torch.arange(21)[:, None]
    batch = Batch({}, None, None, row == 20, None, None, None, is_new=row < new_rows)
    errors = torch.where(batch.is_new, on_new - 0.01, 0.01 - on_old).where(~batch.is_first, 1000)
    for _ in range(800):
        smoothing.follow(errors, batch, lambda shares: shares)
    return smoothing


@pytest.mark.parametrize(
    ("on_new", "on_old", "gap"),
    [(0.8, 0.8, 0), (0.3, 0.8, 0), (0.8, 0.6, 0.8 - 0.8**0.05 * 0.6**0.95), (0.8, 0.02, 0.4)],
)
def test_the_gap_is_what_new_rows_add_to_the_error(on_new, on_old, gap):
    assert after_errors(on_new, on_old).gap.item() == pytest.approx(gap, abs=0.007)


def test_the_gap_fades_when_no_new_rows_come():
    assert after_errors(0.8, 0.1, after_errors(0.8, 0.1), new_rows=0).gap < 1e-3


@pytest.mark.parametrize("on_old", [0.8, 0.1])
def test_it_blurs_h_and_weakens_the_cells_gradient_but_leaves_z(on_old):
    smoothing = after_errors(0.8, on_old)
    gap, states = smoothing.gap.item(), State(torch.ones(3, requires_grad=True), torch.ones(1, requires_grad=True))
    features = smoothing(states, torch.tensor([1.0, -1, 3]))
    assert_close(features, 1 + 2 * gap * torch.tensor([1.0, -1, 3, 0]))
    pull = 1 if on_old == 0.8 else (0.015 / gap) ** 2
    assert_close(torch.cat(torch.autograd.grad(features.sum(), states)), torch.tensor([pull, pull, 1.0, 1]))


def test_rows_count_as_new_until_the_queue_has_served_them():
    model, shares = tiny(learning_starts=100, compile=False).learn(100), []
    smoothing = model.policy.world_model.reward_smoothing
    smoothing.follow = lambda errors, batch, pool: shares.append(batch.is_new.float().mean().item())
    model.train(60)
    assert shares[0] == 1
    assert sum(shares[10:]) / 50 < 0.03  # a few rows at the end fill no window
