"""What an env must not return, and extremes that it may."""

import functools
import math

import numpy as np
import pytest
import supersuit
from gymnasium import spaces, wrappers
from pettingzoo import ParallelEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from sb3_dreamer import DreamerError, make_env
from tests.collection.test_collector import assert_whole_episodes
from tests.helpers import VERSIONS, rows, same, tiny, weights
from tests.tasks import AnySpaces, Echo, Reach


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


NOT_FINITE = [
    (dict(value=np.full(4, np.nan)), r"26: observation\['echo'\] holds nan"),
    (dict(value=np.full(4, 1e39)), r"26: observation\['echo'\] holds 1e\+39"),
    (dict(value=np.full(4, np.inf), moment=(2, 5)), r"30: observation\['echo'\] holds inf"),
    (dict(value=np.full(4, np.inf), moment=(2, 0)), r"20: observation\['echo'\] holds inf"),
    (dict(value=np.full(4, np.inf), moment=(0, 0)), r"0: observation\['echo'\] holds inf"),
    (dict(value=np.nan, as_reward=True), "26: reward holds nan"),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize], ids=["plain", "VecNormalize"])
@pytest.mark.parametrize(("fault", "message"), NOT_FINITE)
def test_a_fault_is_named_before_it_is_stored_and_training_can_go_on(fault, message, wrap):
    model = tiny(env=wrap(DummyVecEnv([Faulty, functools.partial(Faulty, **fault)])))
    with pytest.raises(DreamerError, match=f"Env 1 returned a bad value at step {message}"):
        model.learn(100)
    stream = rows(model.learn(20, reset_num_timesteps=False), 1)
    assert all(np.isfinite(values).all() for values in stream.values())
    assert (np.diff(stream["observation0"][:, 2].round(5))[~stream["is_first"][1:]] == 1).all()
    assert (model.optimizers.skipped, model.optimizers.applied > 0) == (0, True)


class Shows(AnySpaces):
    """Shows a valid observation at a reset, and then ``value``."""

    def __init__(self, space, value):
        super().__init__(spaces.Dict(x=space), spaces.Discrete(2))
        self.value = value if isinstance(value, dict) else {"x": value}

    def step(self, action):
        return self.value, *super().step(action)[1:]


BAD_VALUES = [
    (spaces.Discrete(4), 4, "holds 4. That is outside Discrete"),
    (spaces.Discrete(4, start=1), np.int64(0), "holds 0. That is outside"),
    (spaces.Discrete(4), 1.5, "holds 1.5. Its space is of int64"),
    (spaces.MultiDiscrete([9, 2]), np.array([3, 3]), "holds 3 at index 1"),
    (spaces.MultiBinary(2), np.int8([0, -1]), "holds -1 at index 1"),
    (spaces.Box(0, 9, (2,), np.int64), np.array([1, 0.5]), "holds 0.5 at index 1"),
    (spaces.Box(0, 255, (8, 8), np.uint8), np.full((8, 8), 256), "holds 256 at index 0, 0"),
    (spaces.Box(0, 1, (4,)), np.zeros(1), r"has shape \(1,\)"),
    (spaces.Box(0, 1, (4,)), "text", "must be an array of numbers"),
]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: env,
        lambda env: DummyVecEnv([lambda: env]),
        lambda env: VecMonitor(DummyVecEnv([lambda: make_env(env)])),
    ],
    ids=["alone", "DummyVecEnv", "make_env"],
)
@pytest.mark.parametrize(("space", "value", "message"), BAD_VALUES)
def test_a_value_that_its_space_cannot_hold_is_refused_at_once_by_its_key(space, value, message, wrap):
    model = tiny(env=wrap(Shows(space, value)))
    with pytest.raises(DreamerError, match=rf"Env 0 .* at step 1: observation\['x'\] {message}"):
        model.learn(5)
    assert model.replay_buffer.size() == 0


@pytest.mark.parametrize(("space", "value", "message"), BAD_VALUES[:-1])
def test_what_a_wrapped_vec_env_rounds_or_broadcasts_is_refused_within_one_episode(space, value, message):
    with pytest.raises(DreamerError, match=rf"Env 0 .* at step [15]: observation\['x'\] {message}"):
        tiny(env=VecMonitor(DummyVecEnv([lambda: Shows(space, value)]))).learn(20)


def test_among_several_envs_the_one_with_a_wrong_shape_is_named():
    with pytest.raises(DreamerError, match=r"step 26: env 1's observation\['echo'\] has shape \(1,\)"):
        tiny(env=DummyVecEnv([Faulty, functools.partial(Faulty, np.zeros(1))])).learn(100)


def test_a_missing_entry_and_a_workers_fractions_are_named():
    with pytest.raises(DreamerError, match="observation lacks the entry 'x'"):
        tiny(env=Shows(spaces.Discrete(2), {"y": 0})).learn(5)
    env = SubprocVecEnv([functools.partial(Shows, spaces.Discrete(4), value) for value in (1, 1.5)], "fork")
    with pytest.raises(DreamerError, match=r"Env 1 .* at step 2: observation\['x'\] holds 1.5"):
        tiny(env=env).learn(100)
    env.close()


@pytest.mark.parametrize(("space", "value", "message"), BAD_VALUES[:5])
def test_predict_refuses_them_too(space, value, message):
    with pytest.raises(DreamerError, match=message):
        tiny(env=Shows(space, value)).predict({"x": value})


class Loose(Echo):
    """Takes no options, reuses its array and its info, and wraps all it returns in one more axis."""

    def __init__(self):
        super().__init__(reuse_array=True)
        self.info = {}

    def reset(self, seed=None):
        return super().reset(seed=seed)[0][None], self.info

    def step(self, action):
        observation, *numbers, _ = super().step(action)
        return observation[None], *(np.array([number]) for number in numbers), self.info


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: make_env(env, action_repeat=1, time_limit=9, seed=0)])
def test_a_loosely_written_env_gives_the_rows_of_a_strict_one(wrap):
    loose, strict = (rows(tiny(env=wrap(env), seed=np.int64(3)).learn(20)) for env in (Loose(), Echo()))
    np.testing.assert_equal(loose, strict)


def test_frames_from_a_reused_array_are_stacked_as_they_were():
    env = make_env(Loose(), frame_stack=3)
    env.reset()
    assert [env.step(np.zeros(1))[0] for _ in range(2)][1][:, 2].tolist() == [0, 1, 2]


class Rendezvous(ParallelEnv):
    """Two Echoes as one PettingZoo env."""

    metadata, render_mode = {}, None

    def __init__(self):
        self.possible_agents = ["a", "b"]
        self.echoes = {agent: Echo(index) for index, agent in enumerate(self.possible_agents)}

    def observation_space(self, agent):
        return self.echoes["a"].observation_space

    def action_space(self, agent):
        return self.echoes["a"].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._by_agent([echo.reset() for echo in self.echoes.values()])

    def step(self, actions):
        return self._by_agent([echo.step(actions[agent]) for agent, echo in self.echoes.items()])

    def _by_agent(self, results):
        return tuple(dict(zip(self.agents, values, strict=True)) for values in zip(*results, strict=True))


def test_time_limits_stay_time_limits_through_supersuit():
    envs = supersuit.pettingzoo_env_to_vec_env_v1(Rendezvous())
    model = tiny(env=VecMonitor(supersuit.concat_vec_envs_v1(envs, 1, base_class="stable_baselines3")))
    model.learn(40, log_interval=1)
    for stream in (0, 1):
        assert_whole_episodes(rows(model, stream), 5)


@pytest.mark.parametrize("options", [None, {}, dict(rescale_action=True)])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (2,)),
        spaces.Box(np.float32([-1, 0]), np.float32([1, 1e10])),
        spaces.Box(-65504, 65504, (1,), np.float16),
    ],
)
def test_bounds_that_mean_no_limit_are_refused(space, options):
    env = AnySpaces(spaces.Discrete(2), space)
    with pytest.raises(DreamerError, match=r"action space .* unbounded"):
        tiny(env=env if options is None else make_env(env, **options))


@pytest.mark.parametrize("rescale", [False, True])
def test_an_action_with_equal_bounds_keeps_its_one_value(rescale):
    class Fixed(AnySpaces):
        def step(self, action):
            assert action[1] == 3
            return *super().step(action)[:4], {"action": action}

    env = Fixed(spaces.Discrete(2), spaces.Box(np.float32([0, 3]), np.float32([8, 3])))
    model = tiny(env=make_env(env, rescale_action=rescale), store_executed_action=True).learn(20)
    assert (rows(model)["action"][:, 1] == 0).all()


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
    trained = [name for name, weight in model.policy.named_parameters() if weight.requires_grad]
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
    with pytest.raises(DreamerError, match=r"Env 0 .* at step 1: info\['action'\] is None"):
        tiny(store_executed_action=True).learn(5)


def test_an_action_that_is_not_finite_is_blamed_on_the_agent_and_never_sent():
    model = tiny(env=(env := Echo()), learning_starts=0)
    model.policy.actor_critic.actor[-1].bias.data.fill_(np.nan)
    with pytest.raises(DreamerError, match="Training has diverged"):
        model.learn(1)
    assert env.steps == 0
