"""The units of sensors and rewards make no difference."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.known_tasks import OtherUnits, Risk
from sb3_dreamer import Dreamer
from sb3_dreamer.learning.survey.statistics import above_a_living_bonus, likeness, sensor_statistics
from sb3_dreamer.maths.records import State
from tests.helpers import rows, same, tiny, weights
from tests.tasks import AnySpaces, Reach


def statistics_of(column):
    return [each.item() for each in sensor_statistics(np.array(column, float)[:, None])]


def test_a_sensor_gets_its_mean_and_spread_however_large_its_offset():
    assert statistics_of(1e9 + np.array([-2, -1, 0, 1, 2] * 20) / 8) == pytest.approx([1e9, 2**0.5 / 8], abs=1e-6)


def test_constant_sensors_and_flags_get_no_scale():
    assert statistics_of([350] * 50) == [350, 0]
    assert statistics_of([0, 0, 1] * 20) == [0, 0]


def test_a_spike_hardly_moves_the_statistics():
    assert statistics_of([-1, 1] * 500 + [1e12]) == pytest.approx([0, 1], abs=0.05)


def test_a_sensor_that_mostly_rests_is_scaled_by_how_far_it_moves():
    assert statistics_of([0] * 998 + [400, -400]) == [0, 100]


@pytest.mark.parametrize(("scale", "shift"), [(1e-3, 0), (1e4, 0), (1, 100)])
def test_an_update_has_the_same_losses_in_any_units(scale, shift):
    def losses(env):
        model = tiny(env=env, learning_starts=40, replay_buffer_kwargs=dict(store_latents=False)).learn(40)
        model.train(1)
        return {name: value for name, value in model.logger.name_to_value.items() if name.endswith("_loss")}

    plain = losses(Reach())
    assert plain["train/reward_loss"] > 0.1
    assert losses(OtherUnits(Reach(), 0, scale, shift)) == pytest.approx(plain, rel=1e-3, abs=1e-4)


def test_rewards_are_not_shifted_where_that_would_pay_for_ending_or_staying():
    rewards = tiny(env=Risk(), learning_starts=40).learn(44).policy.world_model.preprocessor.rewards
    assert (rewards.center, rewards.scale) == (0, 1)


def test_a_sensor_that_first_moves_late_is_scaled_from_then_on():
    class Late(gym.ObservationWrapper):
        size = 0.0

        def observation(self, observation):
            return (0.5 + self.size * observation).astype(np.float32)

    model = tiny(env=(env := Late(Reach())), train_ratio=24).learn(15)
    sensors = model.policy.world_model.preprocessor.sensors
    assert sensors(torch.tensor([0.5])) == 0
    env.size = 1e-4
    model.learn(20, reset_num_timesteps=False)
    assert 2e-5 < sensors.scale < 2e-4


def test_a_wild_prediction_is_not_magnified_exponentially():
    model = tiny(env=Reach()).policy.world_model
    dreamt = model.decode(State(torch.zeros(1, 32), torch.full((1, 8), 30.0)))
    assert dreamt["vector"].item() == pytest.approx(5 + np.expm1(2))


def test_replay_stays_raw_and_the_statistics_are_saved_and_never_moved_by_evaluation(tmp_path):
    def env():
        return OtherUnits(Reach(), 0, 1e4)

    model = tiny(env=env()).learn(30)
    assert abs(rows(model)["reward"]).max() > 1000
    before = weights(model)
    evaluate_policy(model, make_vec_env(env), 2)
    model.save(tmp_path / "agent")
    assert same(weights(Dreamer.load(tmp_path / "agent")), before)
    assert before["world_model.preprocessor.sensors.center"].item() == pytest.approx(env().offset.item(), rel=1e-5)


@pytest.mark.parametrize(("bonus", "expected"), [(-50, None), (4, None), (8, (6, 2)), (10, (8.4, 1.6))])
def test_the_scale_is_finer_the_more_a_living_bonus_dwarfs_the_rest(bonus, expected):
    reward, is_terminal = np.append(bonus + np.tile([-1.0, 1], 50), -60), np.arange(101) == 100
    assert above_a_living_bonus(reward, is_terminal) == pytest.approx(expected)


@pytest.mark.parametrize("settings", [{}, dict(replay_critic_coef=1.0)])
def test_a_living_bonus_that_is_taken_out_of_the_rewards_still_counts_in_values(settings):
    noise = np.random.default_rng(0)
    env = gym.wrappers.TransformReward(Risk(), lambda reward: 20 * reward + noise.normal(0, 2))
    model = tiny(env=env, learning_starts=600, batch_size=16, train_ratio=96, **settings).learn(1400)
    assert model.policy.world_model.preprocessor.rewards.center > 15
    assert model.predict_values(np.zeros(1)).item() == pytest.approx(20 / (1 - 0.99 * 0.8), rel=0.15)


@pytest.mark.parametrize("beams", [128, 800])
def test_a_sensor_among_many_that_repeat_each_other_keeps_its_weight(beams):
    class Scanner(AnySpaces):
        def step(self, action):
            distance, goal = self.np_random.normal(size=2)
            return np.append(np.full(beams, 3 * distance), goal).astype(np.float32), 1.0, False, False, {}

        def reset(self, **arguments):
            super().reset(**arguments)
            return self.step(0)[0], {}

    model = tiny(env=Scanner(Box(-np.inf, np.inf, (beams + 1,)), Box(-1, 1, (1,))), learning_starts=400).learn(408)
    scale = model.policy.world_model.preprocessor.sensors.scale.numpy()
    np.testing.assert_allclose(scale, [3 * (beams / 2) ** 0.5] * beams + [1], rtol=0.15)


@pytest.mark.parametrize("sensors", [130, 3000])
def test_independent_sensors_are_like_themselves_alone(sensors):
    values = np.random.default_rng(0).normal(size=(300, sensors))
    assert (likeness(values, *sensor_statistics(values)) == 1).all()
