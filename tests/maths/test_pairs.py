"""Pairs of rollouts, and what the critic learns from them."""

import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple
from torch.testing import assert_close

from sb3_dreamer.maths.pairs import as_large_as, difference_errors
from tests.helpers import perturb, with_batch
from tests.tasks import AnySpaces

PLANE = Box(-1, 1, (2,))


def test_only_the_difference_within_a_pair_is_scored():
    value, target = torch.tensor([[1.0, 2, 1, 2, 1, 2]]), torch.tensor([[11.0, 12, 1, 9, 1, 9]])
    errors = difference_errors(value, target, torch.tensor([[1, 1, 1, 0.5, 0, 1]]))
    assert_close(errors, torch.tensor([[0, 0.5 * 0.5 * 7**2 / 7, 0]]))


@pytest.mark.parametrize(("own", "reference", "weight"), [(1, 2, 2), (1e-9, 2, 1e4), (0, 0, 0)])
def test_the_errors_are_scaled_to_the_reference_by_a_bounded_constant(own, reference, weight):
    errors = torch.full((3,), float(own), requires_grad=True)
    as_large_as(errors, torch.full((5,), float(reference)), lambda each: each).sum().backward()
    assert errors.grad.tolist() == pytest.approx([weight] * 3, rel=1e-3)


@pytest.mark.parametrize("actions", [PLANE, Tuple([PLANE, Discrete(3)])])
def test_a_pair_shares_all_its_luck_but_that_of_the_first_action(actions):
    noise = with_batch(env=AnySpaces(PLANE, actions), imagination_fraction=0.3)[2]["behavior"]
    assert len(noise.starts) == 2 * len(set(noise.starts.tolist())) == 8
    for shared in (noise.starts[None], noise.prior, noise.action[1:]):
        assert torch.equal(shared[:, ::2], shared[:, 1::2])
    one, other = noise.action[0, ::2], noise.action[0, 1::2]
    assert (one != other).all()
    assert_close(one[:, -2:], -other[:, -2:])


def test_the_pairs_train_the_critic_alone_and_not_its_level():
    learner, batch, noise = with_batch(env=AnySpaces(PLANE, PLANE), policy_kwargs=dict(critic_head="gaussian"))
    perturb(learner.policy)
    learner.evaluate(batch, noise).losses["paired_critic"].values.mean().backward()
    pulls = {name: each.grad.abs().max() for name, each in learner.policy.named_parameters() if each.grad is not None}
    assert all(name.startswith("actor_critic.critic.") for name in pulls)
    *others, output_bias = pulls.values()
    assert output_bias < 1e-4 * max(others)


@pytest.mark.parametrize(("sensors", "actions", "horizon"), [(2, 1, 3), (17, 2, 3), (2, 2, 1)])
def test_one_action_many_sensors_or_one_step_have_no_pairs(sensors, actions, horizon):
    learner, batch, noise = with_batch(env=AnySpaces(Box(-1, 1, (sensors,)), Box(-1, 1, (actions,))), horizon=horizon)
    assert "paired_critic" not in learner.evaluate(batch, noise).losses
    assert len(noise["behavior"].starts) == len(set(noise["behavior"].starts.tolist()))
