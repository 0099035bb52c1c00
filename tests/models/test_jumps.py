"""Sensors that rest until an event makes them jump."""

import math

import pytest
import torch
from torch.testing import assert_close

from benchmarks.known_sensors import Chase
from sb3_dreamer.maths.mixture import Mixture, MixtureLatent, Rests
from sb3_dreamer.models.mixture.jumps import Jumps
from tests.helpers import tiny, with_batch

LATENT = MixtureLatent(numbers=1, components=1, may_rest=True)


def resting(std=0.0, batch=()):
    """It stays at 5 four times in five, and otherwise goes to 11."""
    one = torch.ones(*batch, 1)
    rests = Rests(math.log(4) * one[..., None], 5 * one, torch.tensor([True]))
    return Mixture(0 * one, 3 * one[..., None], std * one, 5 * one, torch.tensor([2.0]), rests=rests)


def test_a_number_keeps_its_value_exactly_or_jumps_at_its_rate():
    code, moved = LATENT.sample(resting(batch=(4000,)), LATENT.noise((4000,), "cpu", torch.Generator().manual_seed(0)))
    assert code.unique().tolist() == [5, 11]
    assert torch.equal(moved, (code == 11).float())
    assert moved.mean() == pytest.approx(0.2, abs=0.03)
    assert LATENT.sample(resting(), None).code.item() == 5


def test_a_rest_costs_only_its_chance_and_a_jump_also_its_error():
    surprise = [LATENT.surprise(torch.tensor([z]), resting()).item() for z in (5.0, 11, 11.2)]
    assert surprise == pytest.approx([-math.log(0.8), -math.log(0.2), 0.5 - math.log(0.2)], abs=1e-4)
    assert LATENT.surprise(torch.tensor([5.0]), resting(std=1)).item() == pytest.approx(-math.log(0.8))
    assert LATENT.error_of_mean(torch.tensor([5.0]), resting()) == 0


def test_the_two_priors_are_compared_on_the_chance_of_a_rest_and_on_where_a_jump_lands():
    errors = [LATENT.squared_errors(torch.tensor([z]), resting()).item() for z in (5.0, 13)]
    assert errors == pytest.approx([2 * 0.2**2, 1 + 2 * 0.8**2])


@pytest.mark.parametrize(("std", "slope"), [(0.1, 2), (1, 0)])
def test_the_actor_follows_the_chance_of_a_jump_and_its_place_unless_that_is_random(std, slope):
    mixture = resting(std)
    means, logits = mixture.means.requires_grad_(), mixture.rests.logits.requires_grad_()
    code, moved = LATENT.sample(mixture, torch.tensor([0, 0.5, 0.9]))
    assert torch.autograd.grad(code, means, retain_graph=True)[0].item() == slope
    assert torch.autograd.grad(moved, logits)[0].item() == pytest.approx(-0.8 * 0.2)


def follow(jumps, *columns, weight=1.0):
    return jumps.follow(torch.stack(columns, -1)[:, None].float(), torch.tensor(weight), lambda shares: shares)


def test_only_a_sensor_that_moves_seldom_far_and_not_in_runs_jumps():
    steps, jumps = torch.arange(200), Jumps(numbers=6, sensors=5)
    goal, busy, nudged, pushed = 2 * (steps % 20 == 0), steps % 2, 0.1 * (steps % 20 == 0), steps % 50 < 5
    sizes = follow(jumps, goal, busy, nudged, pushed, 0 * steps, goal)
    assert jumps.applies.tolist() == [True, False, False, False, False, False]
    assert sizes.tolist() == pytest.approx([2, 0.5**0.5, 0.1 * 0.05**0.5, 0.1**0.5, 0, 2 * 0.05**0.5])
    assert jumps.rest_logit.sigmoid().tolist() == pytest.approx([0.95, 0, 0, 0, 0, 0], abs=1e-6)


def test_a_goal_still_jumps_when_it_is_reached_often_and_a_busy_sensor_never_does():
    steps, jumps = torch.arange(200), Jumps(numbers=2, sensors=2)
    seldom, often = steps % 20 == 0, steps % 3 == 0
    follow(jumps, seldom, often)
    follow(jumps, seldom, often, weight=0.01)
    follow(jumps, often, seldom)
    assert jumps.applies.tolist() == [True, False]


def test_a_first_batch_with_many_jumps_does_not_rule_a_sensor_out():
    steps, jumps = torch.arange(200), Jumps(numbers=1, sensors=1)
    follow(jumps, steps % 5 == 0)
    assert not jumps.applies
    follow(jumps, steps % 20 == 0, weight=0.5)
    assert jumps.applies


def test_a_goal_that_rests_is_found_and_is_dreamt_to_stay_where_it_is():
    model = tiny(env=Chase(), learning_starts=1500, batch_size=64, batch_length=32).learn(1500)
    model.train(3)
    world = model.policy.world_model
    assert world.rssm.jumps.applies.tolist() == [False, False, True, True]
    state = world.rssm.initial(500, "cpu")._replace(stochastic=torch.ones(500, 4))
    dreamt = world.imagine_step(state, torch.eye(4)[[0] * 500], world.rssm.latent.noise((500,), "cpu", None))
    share_still = (dreamt.stochastic == 1).float().mean(0)
    assert share_still[:2].max() < 0.01 < 0.9 < share_still[2:].min()
    assert_close(dreamt.recurrent[:, -2:], 3.0 * (dreamt.stochastic[:, 2:] != 1))


def test_a_stored_state_that_is_slightly_off_shows_no_jump():
    learner, batch, _ = with_batch(env=Chase())
    rssm = learner.policy.world_model.rssm
    rssm.jumps.verdict[2:] = 1
    state = rssm.initial(1, "cpu")._replace(stochastic=torch.ones(1, 4))
    seen = rssm.observe_step(state, torch.tensor([[2, 1, 1.001, 2]]), batch.action[0, :1], torch.tensor([False]), None)
    assert (seen.recurrent[0, -4:] > 0).tolist() == [False, False, False, True]
