"""Costs that pile up or explode do not set the units."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.known_pile_ups import Hover, SetPoint
from benchmarks.known_tasks import Drift
from sb3_dreamer.learning.survey.runaway import drift_off, judge_costs, steps_that_matter
from sb3_dreamer.maths.records import State
from sb3_dreamer.models.preprocessor import Costs
from tests.helpers import rows, tiny

STEP = np.tile(np.arange(1, 101), 3)
WOBBLE = 0.1 * (-1.0) ** STEP


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-4, 0), (1e3, 1e6)])
@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        pytest.param(-(STEP**3.0), Costs.RUN_AWAY, id="a cost that grows"),
        pytest.param(STEP**3.0, Costs.STEADY, id="a gain that grows"),
        pytest.param(-STEP, Costs.PILE_UP, id="a cost that grows evenly"),
        pytest.param(-np.minimum(STEP, 12), Costs.STEADY, id="a cost that soon levels off"),
        pytest.param(WOBBLE - 100 * (STEP > 50), Costs.STEADY, id="a lasting penalty that comes at once"),
        pytest.param(WOBBLE - np.maximum(STEP - 95, 0) ** 3, Costs.STEADY, id="a brief one that grows"),
        pytest.param(WOBBLE - np.resize([0, 0, 0.2, 9], 300) * (STEP > 8), Costs.STEADY, id="many brief ones"),
        pytest.param(-np.maximum(STEP - 50, 0), Costs.STEADY, id="early and best rewards that give no unit"),
        pytest.param(WOBBLE - np.minimum(STEP, 50) + 900 * (STEP > 75), Costs.STEADY, id="a dip before a large gain"),
    ],
)
def test_only_a_cost_that_grows_gradually_and_lasts_counts(reward, expected, scale, shift):
    assert judge_costs(scale * reward + shift, STEP, may_pile_up=True) is expected
    late = judge_costs(scale * reward + shift, STEP, may_pile_up=False)
    assert late is (Costs.STEADY if expected is Costs.PILE_UP else expected)


def test_the_early_steps_and_the_best_count_alike():
    chosen = STEP[steps_that_matter(-abs(STEP - 50.5), STEP)]
    assert chosen[:24].tolist() == [*range(1, 9)] * 3
    assert len(chosen) == 48
    assert (chosen[24:].min(), chosen[24:].max()) == (38, 63)


def test_where_few_steps_pay_those_are_the_best():
    chosen = STEP[steps_that_matter((STEP == 70).astype(float), STEP)]
    assert chosen[24:].tolist() == [70] * 24


@pytest.mark.parametrize(
    ("sensor", "reward", "expected"),
    [
        pytest.param(STEP, 1 / STEP, True, id="a place that drifts from the reward"),
        pytest.param(STEP, STEP < 6, True, id="and from a band that pays"),
        pytest.param(STEP, 1 - 1 / STEP, False, id="one that drifts towards it"),
        pytest.param(STEP, 0 * STEP, False, id="no reward yet"),
        pytest.param(STEP, WOBBLE, False, id="a clock that the reward ignores"),
        pytest.param(WOBBLE + 9 * (STEP > 50), 1 / STEP, False, id="a switch"),
        pytest.param(np.maximum(STEP - 50, 0), 1 / STEP, False, id="a sensor that gives no unit"),
    ],
)
def test_a_sensor_drifts_off_only_gradually_and_for_the_worse(sensor, reward, expected):
    values, reward = np.column_stack([WOBBLE, 1e6 + sensor]), reward.astype(float)
    assert drift_off(values, reward, STEP) is expected
    assert not drift_off(values[:100], reward[:100], STEP[:100])


class Pushed(gym.ActionWrapper):
    def action(self, action):
        return np.ones(self.action_space.shape)


def test_an_agent_whose_mass_drifts_off_trains_on_the_start_of_its_episodes(monkeypatch):
    model = tiny(env=Pushed(Drift()), learning_starts=300).learn(312)
    model.replay_buffer.choose(300)  # so that no row is new
    read, costs = model.replay_buffer.read, []

    def watched(*arguments):
        batch = read(*arguments)
        costs.extend(-batch.reward[0])
        return batch

    monkeypatch.setattr(model.replay_buffer, "read", watched)
    model.train(10)
    assert np.median(costs) < 10 < 100 < np.median(-rows(model)["reward"])


@pytest.mark.parametrize("n_envs", [1, 3])
def test_the_units_of_a_mass_that_drifts_off_are_those_near_its_start(n_envs):
    model = tiny(env=make_vec_env(lambda: Pushed(Drift()), n_envs, seed=0), learning_starts=300).learn(312)
    world_model, stream = model.policy.world_model, rows(model)
    assert stream["observation0"][:, 0].std() > 10
    assert stream["reward"].std() > 300
    assert 0.1 < world_model.preprocessor.sensors.scale[0] < 2
    assert 0.1 < world_model.preprocessor.rewards.scale < 3
    assert model.policy.actor_critic.value_center == 0

    far = torch.tensor([[500.0, 10.0]])
    sensors = world_model.preprocessor({"vector": far})["vector"]
    assert world_model.decode(State(torch.zeros(1, 41), sensors.repeat(1, 4)))["vector"] == pytest.approx(far, rel=1e-4)


def test_the_units_of_a_cost_that_piles_up_are_those_near_the_start_and_values_stay_centred():
    model = tiny(env=Pushed(SetPoint()), learning_starts=300).learn(312)
    preprocessor, stream = model.policy.world_model.preprocessor, rows(model)
    assert preprocessor.costs is Costs.PILE_UP
    assert preprocessor.sensors.scale[0] < stream["observation0"][:, 0].std() / 3
    assert preprocessor.rewards.scale < stream["reward"].std() / 3
    assert model.policy.actor_critic.value_center != 0


@pytest.mark.parametrize("n_envs", [1, 3])
def test_the_units_of_a_drone_that_drifts_from_a_bounded_reward_are_those_near_it(n_envs):
    model = tiny(env=make_vec_env(lambda: Pushed(Hover()), n_envs, seed=0), learning_starts=600).learn(612)
    assert model.policy.world_model.preprocessor.sensors.scale[0] < rows(model)["observation0"][:, 0].std() / 3


def test_a_seasoned_agent_keeps_its_kind_of_units():
    model = tiny(env=Pushed(SetPoint()), learning_starts=5100).learn(5000)
    model.policy.world_model.preprocessor.rewards.rows_seen.fill_(10_000)
    model.train(1)
    assert model.policy.world_model.preprocessor.rewards.scale > 10
    assert model.policy.world_model.preprocessor.costs is Costs.STEADY


class Crashes(gym.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        has_crashed = bool(observation[0] > 60)
        return observation, -1e4 if has_crashed else reward, has_crashed, truncated, info


def test_a_crash_at_the_end_of_a_pile_up_stays_within_the_range_of_the_heads():
    model = tiny(env=Crashes(Pushed(SetPoint())), learning_starts=300).learn(312)
    preprocessor = model.policy.world_model.preprocessor
    assert preprocessor.costs is Costs.PILE_UP
    assert preprocessor.scale_reward(torch.tensor(-1e4), "none").item() == pytest.approx(-100, rel=0.05)
