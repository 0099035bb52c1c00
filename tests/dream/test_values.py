import math

import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from tests.dream.helpers import Walk, exact, hold_output, plain, untrained
from tests.tasks import Echo


def test_a_dream_holds_the_value_of_each_state_that_it_reaches():
    model = exact(Walk(length=4))
    assert model.imagine([0, 0], horizon=3).values == pytest.approx([2 + 3 / 2 + 4 / 4, 3 + 4 / 2, 4])
    assert model.imagine([[[0, 0]], [[0, 1]]], horizon=2).values == pytest.approx(np.array([[4.5, 5], [5, 4]]))


def test_an_observation_is_valued_with_the_state_that_predict_takes():
    model, observations = untrained(), np.random.default_rng(0).normal(size=(2, 3, 4))
    actions, state = model.predict(observations[0], deterministic=True)
    latents = torch.from_numpy(model.encode(observations.swapaxes(0, 1), actions[:, None])[:, -1])
    critic = model.policy.actor_critic.critic.predict(latents).detach().numpy()
    remembering, fresh = model.predict_values(observations[1], state), model.predict_values(observations[1])
    assert remembering == pytest.approx(critic, abs=1e-5)  # no update has fitted a scale yet
    assert (remembering != fresh).all()
    mixed = model.predict_values(observations[1], state, np.array([True, False, True]))
    assert mixed == pytest.approx([fresh[0], remembering[1], fresh[2]])
    single = model.predict_values(observations[1, 0])
    assert (single.shape, single) == ((), pytest.approx(fresh[0], abs=1e-5))


@pytest.mark.parametrize(("terminal_step", "center", "steps"), [(0, -7, 5), (-1, 0, 0), (3, 100, 1 + 0.4 + 0.16)])
def test_the_rewards_scale_and_shift_and_vec_normalize_are_undone(terminal_step, center, steps):
    env = VecNormalize(DummyVecEnv([Echo]), epsilon=0)
    model, env.ret_rms.var = plain(env, dict(normalize_rewards=True), gamma=0.8), 9
    rewards = model.policy.world_model.preprocessor.rewards
    for buffer, value in [(rewards.center, center), (rewards.scale, 10), (rewards.terminal_step, terminal_step)]:
        buffer.fill_(value)
    hold_output(model.policy.actor_critic.critic, [2.0])
    hold_output(model.policy.world_model.continue_head, [0.0])
    expected = 3 * (10 * 2 + center * steps)
    assert model.predict_values(np.zeros(4)) == pytest.approx(expected)
    assert model.imagine(np.zeros(4), horizon=2).values == pytest.approx([expected] * 2)


@pytest.mark.parametrize("convention", ["future", "arrival", "arrival_after_start"])
def test_a_value_never_counts_the_reward_that_was_already_paid(convention):
    model, future = plain(value_convention=convention, gamma=0.5), 3 / (1 - 0.5 * 0.8)
    hold_output(model.policy.world_model.reward_head, [3.0])
    hold_output(model.policy.world_model.continue_head, [math.log(0.8 / 0.2)])
    hold_output(model.policy.actor_critic.critic, [future if convention == "future" else 3 + 0.5 * 0.8 * future])
    assert model.predict_values(np.zeros(4)) == pytest.approx(future)
