"""Discrete entries that the latent holds as they are."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch.testing import assert_close

from sb3_dreamer import Dreamer
from sb3_dreamer.maths.mixture import Mixture, MixtureLatent
from tests.helpers import tiny, with_batch
from tests.tasks import AnySpaces

ENTRIES = Dict(cell=MultiDiscrete([3, 4, 9], start=[1, 0, -2]), flags=MultiBinary(2), speed=Box(-1, 1, (2,)))
TWO_COINS = MixtureLatent(numbers=1, components=2, groups=((2, 2),))


def coins_that_agree():
    """Both show tails seven times in ten. Otherwise the first shows heads, and the second is fair."""
    chances = torch.tensor([[[1, 1], [0, 0]], [[0, 0.5], [1, 0.5]]])
    still = torch.zeros(2, 1), torch.zeros(1), torch.zeros(1), torch.ones(1)
    return Mixture(torch.tensor([0.7, 0.3]).log(), *still, (chances.log().clamp(min=-30),))


def test_classes_are_drawn_together_at_their_rates():
    *parts, (logits,), _ = coins_that_agree()
    many = Mixture(*(part.expand(4000, *part.shape) for part in parts), (logits.expand(4000, 2, 2, 2),))
    heads = TWO_COINS.sample(many, TWO_COINS.noise((4000,), "cpu", None)).code[:, 3:]
    rates = (heads @ torch.tensor([2.0, 1])).long().bincount() / 4000
    assert rates.tolist() == pytest.approx([0.7, 0, 0.15, 0.15], abs=0.03)
    assert TWO_COINS.sample(coins_that_agree(), None).code.tolist() == [0, 1, 1, 0, 0]


def test_the_surprise_and_the_entropy_are_those_of_the_classes():
    outcomes = torch.tensor([[0.0, 1, 1, 0, 0], [0, 0, 1, 1, 0]])
    assert TWO_COINS.surprise(outcomes, coins_that_agree()).exp().tolist() == pytest.approx([1 / 0.7, 1 / 0.15])
    of_the_number = 0.5 * math.log(2 * math.pi * math.e * 0.01)
    expected = of_the_number - 0.7 * math.log(0.7) - 0.3 * math.log(0.15)
    assert TWO_COINS.entropy(coins_that_agree()).item() == pytest.approx(expected, abs=1e-5)


def test_replay_stores_one_number_a_variable_and_keeps_an_empty_state_empty():
    states = torch.tensor([[0.5, 0, 1, 1, 0], [0, 0, 0, 0, 0]])
    assert TWO_COINS.compress(states).tolist() == [[0.5, 2, 1], [0, 0, 0]]
    assert_close(TWO_COINS.expand(TWO_COINS.compress(states)), states)


def test_the_state_holds_the_classes_and_the_heads_also_see_the_last_ones():
    learner, batch, noise = with_batch(env=AnySpaces(Discrete(5), Discrete(2)))
    recurrent, stochastic = learner.evaluate(batch, noise).results["world_model"].states
    classes = batch.observation["discrete0"].squeeze(-1)
    assert_close(stochastic[..., -5:], classes)
    assert_close(recurrent[1:, :, -7:-2], classes[:-1] * ~batch.is_first[1:, :, None])


def test_a_state_decodes_to_the_very_classes_that_were_seen():
    policy = tiny(env=AnySpaces(ENTRIES, Discrete(2))).policy
    seen = dict(cell=np.array([[3, 1, 6]]), flags=np.array([[1, 0]]), speed=np.float32([[0.5, -0.25]]))
    state = policy.memory_from_arrays(policy.predict(seen)[1], 1).state
    np.testing.assert_equal(policy.observations.from_tensors(policy.world_model.decode(state)), seen)


@pytest.mark.parametrize(
    ("space", "held", "numbers"),
    [(Discrete(256), True, 8), (Discrete(257), False, 32), (MultiBinary(120), True, 8), (MultiBinary(121), False, 64)],
)
def test_past_the_limits_a_wider_code_is_learned(space, held, numbers):
    architecture = Dreamer("MlpPolicy", AnySpaces(space, Discrete(2))).policy.architecture
    assert (architecture.discrete_sensors, architecture.latent_size) == (held, numbers)
