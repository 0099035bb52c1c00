"""What an env must not return, and extremes that it may."""

import functools
import math

import numpy as np
import pytest
from gymnasium import spaces, wrappers
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_dreamer import DreamerError
from tests.helpers import VERSIONS, rows, same, tiny, weights
from tests.tasks import Echo, Reach


class Faulty(Echo):
    """Has a Dict observation, and returns ``value`` as its entry, or as the reward, at one step of one episode."""

    def __init__(self, value=None, moment=(2, 3), as_reward=False):
        super().__init__()
        self.observation_space = spaces.Dict(echo=spaces.Box(-np.inf, np.inf, (4,), np.float64))
        self.value, self.moment, self.as_reward = value, moment, as_reward

    def is_now(self):
        return self.value is not None and (self.episode, self.steps) == self.moment

    def observe(self, action):
        if self.is_now() and not self.as_reward:
            return self.value if isinstance(self.value, dict) else {"echo": self.value}
        return {"echo": super().observe(action).astype(float)}

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.value if self.is_now() and self.as_reward else reward, *rest


FAULTS = [
    (dict(value=np.full(4, np.nan)), r"a NaN or infinite observation \(entry 'echo'\) at step 26"),
    (dict(value=np.full(4, 1e39)), r"a NaN or infinite observation \(entry 'echo'\) at step 26"),
    (dict(value=np.full(4, np.inf), moment=(2, 5)), r"a NaN or infinite observation \(entry 'echo'\) at step 30"),
    (dict(value=np.full(4, np.inf), moment=(2, 0)), r"a NaN or infinite observation \(entry 'echo'\) at step 20"),
    (dict(value=np.full(4, np.inf), moment=(0, 0)), r"a NaN or infinite first observation \(entry 'echo'\) at step 0"),
    (dict(value=np.nan, as_reward=True), "a NaN or infinite reward at step 26"),
    (dict(value=np.zeros(3)), r"an observation \(entry 'echo'\) of shape \(3,\) at step 26.*shape \(4,\)"),
    (dict(value=np.zeros(1)), r"an observation \(entry 'echo'\) of shape \(1,\) at step 26"),
    (dict(value=np.zeros(3), moment=(2, 5)), r"an observation \(entry 'echo'\) of shape \(3,\) at step 30"),
    (dict(value=np.zeros(3), moment=(0, 0)), r"an observation \(entry 'echo'\) of shape \(3,\) at step 0"),
    (dict(value={"ecco": np.zeros(4)}), "an observation without the entry 'echo' at step 26"),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize], ids=["plain", "VecNormalize"])
@pytest.mark.parametrize(("fault", "message"), FAULTS)
def test_a_fault_is_named_before_it_is_stored_and_training_can_go_on(fault, message, wrap):
    model = tiny(env=wrap(DummyVecEnv([Faulty, functools.partial(Faulty, **fault)])))
    with pytest.raises(DreamerError, match=f"Env 1 returned {message}"):
        model.learn(100)
    stream = rows(model.learn(20, reset_num_timesteps=False), 1)
    assert all(np.isfinite(values).all() for values in stream.values())
    assert (np.diff(stream["observation0"][:, 2].round(5))[~stream["is_first"][1:]] == 1).all()
    assert (model.optimizers.skipped, model.optimizers.applied > 0) == (0, True)


def test_a_workers_wrong_shape_is_named_too():
    env = SubprocVecEnv([Faulty, functools.partial(Faulty, np.zeros(3))], start_method="fork")
    with pytest.raises(DreamerError, match=r"Env 1 returned an observation .* of shape \(3,\) at step 26"):
        tiny(env=env).learn(100)
    env.close()


@pytest.mark.parametrize("preset", [*VERSIONS, "MlpPolicy"])
@pytest.mark.parametrize("reward", [1e-3, 1e6])
def test_extreme_rewards_and_constant_observations_stay_finite(preset, reward):
    env = wrappers.TransformObservation(Reach(), np.zeros_like, None)
    model = tiny(preset, wrappers.TransformReward(env, lambda r: reward * (r + 1)), train_ratio=24, warmup_updates=0)
    model.learn(40, log_interval=None)
    assert (model.optimizers.applied, model.optimizers.skipped) == (30, 0)
    assert all(math.isfinite(value) for value in model.logger.name_to_value.values())


def test_updates_that_are_not_finite_are_skipped_and_counted_and_a_run_of_them_is_a_value_error():
    model = tiny().learn(30)
    model.reward_coef, before = 1e38, weights(model)
    model.train(3)
    assert model.logger.name_to_value["train/skipped_updates"] == 3
    with pytest.raises(ValueError, match="diverged"):
        model.train(50)
    trained = [name for name in before if "slow_critic" not in name and name.endswith(("weight", "bias"))]
    assert same(*({name: values[name] for name in trained} for values in (before, weights(model))))


class Sluggish(Echo):
    """Executes half of a continuous action, and always the second discrete one."""

    def step(self, action):
        executed = 2 if isinstance(self.action_space, spaces.Discrete) else action / 2
        *result, _ = super().step(executed)
        return *result, {"action": executed}


@pytest.mark.parametrize("discrete", [False, True])
def test_the_executed_action_is_stored_and_fed_to_the_model(discrete):
    model = tiny(env=Sluggish(discrete=discrete, lengths=[100]), store_executed_action=True).learn(20)
    stream = rows(model)
    executed = stream["observation0"][1:, 3]
    np.testing.assert_allclose(stream["action"][1:].ravel(), executed if discrete else executed / 2)
    np.testing.assert_allclose(model._trainer.collector.get_state()[2][0], [0, 1, 0] if discrete else executed[-1] / 2)


def test_an_env_that_reports_no_executed_action_is_refused():
    with pytest.raises(DreamerError, match=r"Env 0 returned None as info\['action'\] at step 1"):
        tiny(store_executed_action=True).learn(5)
