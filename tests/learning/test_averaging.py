"""The running mean of the weights, which the policy holds between updates."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from sb3_dreamer import Dreamer
from sb3_dreamer.learning.optimizers import Optimizers
from tests.helpers import same, tiny, weights, with_batch
from tests.learning.test_optimizers import ADAM

SPAN = 3


class Descent:
    """Takes one weight down from 0 by 1 an update, as Adam does under a constant gradient."""

    def __init__(self):
        self.layer = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.layer.weight)
        self.optimizers = Optimizers({"part": self.layer})
        self.optimizers.set_learning_rates({"part": 1})
        self.optimizers.average.reserve(True)

    def step(self, slope=1.0):
        """Give the weight that the update saw, and the one that it leaves."""
        with self.optimizers.average.set_aside(SPAN, self.optimizers.applied):
            seen = self.layer.weight.item()
            self.optimizers.minimize(slope * self.layer.weight.sum(), dataclasses.replace(ADAM, max_grad_norm=0))
        return seen, self.layer.weight.item()

    def after(self, steps):
        return [self.step() for _ in range(steps)][-1]


def test_updates_see_the_optimisers_weights_and_leave_their_mean():
    descent = Descent()
    seen, left = zip(*[descent.step() for _ in range(60)], strict=True)
    assert seen == pytest.approx(range(0, -60, -1), abs=0.01)
    assert left[:9] == pytest.approx([*range(-1, -9, -1), -8 - 8 / 9], abs=0.01)  # it spans an eighth of the updates
    assert left[-1] == pytest.approx(-60 + SPAN - 1, abs=0.01)


def test_a_weight_that_the_user_sets_is_the_one_that_trains_on():
    (descent := Descent()).after(60)
    descent.layer.weight.data.fill_(7)
    assert descent.step() == pytest.approx((7, 7 - 1 / SPAN), abs=0.01)


def test_small_changes_at_every_update_do_not_undo_the_training():
    (descent := Descent()).after(30)
    for _ in range(40):
        descent.step()
        descent.layer.weight.data -= 0.25
    assert descent.step()[0] == pytest.approx(-80, abs=0.01)


def test_an_interrupted_update_leaves_the_mean():
    descent = Descent()
    _, left = descent.after(60)
    with pytest.raises(KeyboardInterrupt), descent.optimizers.average.set_aside(SPAN, descent.optimizers.applied):
        raise KeyboardInterrupt
    assert descent.layer.weight.item() == left


@pytest.mark.parametrize("way", ["frozen", "no rate", "skipped"])
def test_a_weight_that_must_not_move_does_not_drift_to_the_latest(way):
    descent = Descent()
    _, left = descent.after(60)
    if way == "frozen":
        descent.layer.requires_grad_(False)
    descent.optimizers.set_learning_rates({"part": float(way != "no rate")})
    slope = torch.tensor(torch.nan if way == "skipped" else 1.0, requires_grad=True)
    assert [descent.step(slope)[1] for _ in range(3)] == [left] * 3


def test_the_mean_changes_nothing_of_what_the_same_batches_teach():
    (averaged, batch, noise), (plain, _, _) = (with_batch(averaged_updates=span) for span in (100, 1))
    for learner in (averaged, plain):
        learner.optimizers.set_learning_rates(dict.fromkeys(learner.optimizers.groups, 1e-3))
        for _ in range(20):
            learner.update(batch, noise)
    assert not same(weights(averaged), weights(plain))
    with averaged.optimizers.average.set_aside(100, averaged.optimizers.applied):
        assert same(weights(averaged), weights(plain))


@pytest.mark.parametrize(("saved", "loaded"), [(1, 100), (100, 1)])
def test_it_can_be_turned_on_or_off_at_load(saved, loaded, tmp_path):
    model = tiny(averaged_updates=saved).learn(80)
    model.save(tmp_path / "agent")
    other = Dreamer.load(tmp_path / "agent", model.get_env(), averaged_updates=loaded)
    assert same(weights(other), weights(model))
    left = other.learn(30).optimizers.average.left
    trained = [weight for group in other.optimizers.groups.values() for weight in group.weights]
    assert_close(left[0], parameters_to_vector(trained) if loaded > 1 else torch.zeros(0))
