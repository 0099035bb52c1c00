"""New states pay, but only until the env has something to teach."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from sb3_dreamer.maths.novelty import novelty
from tests.helpers import perturb, same, tiny, weights
from tests.tasks import Reach


def test_novelty_grows_with_the_distance_to_the_nearest_state_seen():
    seen, latents = torch.tensor([[0.0, 0], [10, 0]]), torch.tensor([[[10.0, 0], [3, 4], [9, -1]]])
    assert novelty(latents, seen)[0].tolist() == pytest.approx(np.log([1, 26, 3]))


def flat():
    return gym.wrappers.TransformReward(Reach(), lambda _: -0.1)


@pytest.mark.parametrize(("env", "matters"), [(flat, True), (Reach, False)])
def test_it_has_no_say_once_two_rewards_have_differed(env, matters):
    with_novelty, without = (weights(tiny(env=env(), novelty_coef=coef).learn(30)) for coef in (None, 0))
    assert same(with_novelty, without) != matters


def test_it_is_no_part_of_the_values_that_users_see():
    model = tiny(env=flat(), gamma=0.5).learn(30)
    perturb(model.policy, 1)
    assert model.predict_values(np.ones(1)).item() == pytest.approx(-0.2)
