"""A time limit is an ending where it is part of the task, and nowhere else."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_dreamer import Dreamer, evaluate_world_model
from sb3_dreamer.learning.learner import SURVEY_INTERVAL
from sb3_dreamer.learning.survey.deadline import at_deadline, pays_at_the_end
from tests.helpers import rows, tiny


class Timed(gym.Env):
    """Shows ``clock(step, length)`` beside a noisy sensor, and is truncated at one of ``lengths``."""

    action_space = spaces.Discrete(2)

    def __init__(self, clock, lengths=(8,), payoff=0.0, space=None):
        self.clock, self.lengths, self.payoff = clock, lengths, payoff
        space = space or spaces.Box(-np.inf, np.inf, np.shape(clock(0, 8)))
        self.observation_space = spaces.Dict(clock=space, noise=spaces.Box(0, 1, (1,)))

    def seen(self):
        clock = np.asarray(self.clock(self.steps, self.length), self.observation_space["clock"].dtype)
        return dict(clock=clock, noise=self.np_random.random(1, np.float32))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.length = 0, self.np_random.choice(self.lengths)
        return self.seen(), {}

    def step(self, action):
        self.steps += 1
        is_over = bool(self.steps == self.length)
        return self.seen(), 1 + 0.1 * action + self.payoff * is_over, False, is_over, {}


def counting(step, length):
    return [step]


def stopped(step, length):
    return [3]


def taken_as_terminal(model):
    replay = model.replay_buffer
    everything = np.arange(replay.streams.written[0])
    deadline = model.policy.world_model.known_deadline()
    return [] if deadline is None else at_deadline(deadline, replay, np.array(0), everything).tolist()


def surveyed(env, **settings):
    return tiny(env=env, learning_starts=94, **settings).learn(100)


@pytest.mark.parametrize(
    "env",
    [
        Timed(counting),
        Timed(lambda step, length: [1 - step / length]),
        Timed(lambda step, length: [length - step], lengths=(5, 6, 7, 8)),
        Timed(lambda step, length: [min(step, length - 1)]),
        Timed(lambda step, length: [np.sin(step * np.pi / 4), np.cos(step * np.pi / 4)]),
        Timed(lambda step, length: [step % 4, step // 4]),
        Timed(lambda step, length: step % 8, space=spaces.Discrete(8)),
        Timed(stopped, payoff=-5),
        Timed(stopped, lengths=(1,)),
    ],
    ids=["steps", "share left", "varied", "repeated", "angle", "hour and day", "one day", "payoff", "one step"],
)
def test_a_deadline_is_an_ending(env):
    model = surveyed(env)
    assert taken_as_terminal(model) == rows(model)["is_last"].tolist()
    assert not rows(model)["is_terminal"].any()


@pytest.mark.parametrize(
    "env",
    [
        Timed(stopped),
        Timed(lambda step, length: [step % 4]),
        Timed(counting, lengths=range(4, 20)),
        Timed(lambda step, length: [np.sin(0.9 * step), np.cos(0.9 * step)], lengths=(20,)),
    ],
    ids=["no clock", "two days", "cut off at any time", "a gait's phase"],
)
def test_any_other_time_limit_is_not(env):
    assert not any(taken_as_terminal(surveyed(env)))


@pytest.mark.parametrize("env", [Timed(counting), Timed(stopped, payoff=-5)])
def test_an_episode_that_was_interrupted_has_not_met_it(env):
    model = surveyed(env).learn(20)
    model.train(SURVEY_INTERVAL)
    ends = np.flatnonzero(rows(model)["is_last"])
    lengths = np.diff(ends, prepend=-1) - 1
    assert set(lengths) == {4, 8}
    assert np.flatnonzero(taken_as_terminal(model)).tolist() == ends[lengths == 8].tolist()
    assert model.policy.world_model.preprocessor.rewards.terminal_step == 8


def test_a_loaded_agent_keeps_its_deadline_until_its_episodes_show_none(tmp_path):
    surveyed(Timed(counting)).save(tmp_path / "agent")
    model = Dreamer.load(tmp_path / "agent", Timed(stopped, lengths=(30,)))
    world_model = model.policy.world_model
    model.learn(40).train(SURVEY_INTERVAL)
    assert world_model.known_deadline() is not None
    model.learn(100, reset_num_timesteps=False).train(SURVEY_INTERVAL)
    assert world_model.known_deadline() is None
    assert world_model.preprocessor.rewards.terminal_step == 0


def test_a_cost_that_explodes_is_no_payoff():
    number = np.tile(np.arange(1, 101), 5)
    assert not pays_at_the_end(-(1.3**number), number, np.flatnonzero(number == 100))


@pytest.mark.parametrize(("penalties", "expected"), [([9, 19, 29], True), ([9], False), (range(9, 300, 7), False)])
def test_a_penalty_that_falls_on_a_last_step_by_chance_is_no_payoff(penalties, expected):
    reward, number = np.zeros(300), np.tile(np.arange(1, 11), 30)
    reward[penalties] = -100
    assert pays_at_the_end(reward, number, np.flatnonzero(number == 10)) == expected


def test_it_is_saved_and_its_episodes_count_as_ended_when_the_model_is_scored(tmp_path):
    surveyed(Timed(counting)).save(tmp_path / "agent")
    report = evaluate_world_model(Dreamer.load(tmp_path / "agent"), Timed(counting), n_episodes=2)
    assert "endings_foreseen" in report.summary()
    assert report.returns.max() < 8 * 1.1


@pytest.mark.parametrize(("watches", "expected"), [(True, [1.1 * (1 - 0.9**5) / 0.1, 1.1]), (False, [11, 11])])
def test_values_count_only_the_steps_that_are_left(watches, expected):
    settings = dict(gamma=0.9, train_ratio=48, batch_size=8, policy_kwargs=dict(watch_deadline=watches))
    model = tiny(env=Timed(counting, lengths=(5,)), learning_starts=100, **settings).learn(1000)
    state, values = None, []
    for step in range(5):
        observation = dict(clock=np.full(1, step, np.float32), noise=np.full(1, 0.5, np.float32))
        values.append(model.predict_values(observation, state).item())
        state = model.predict(observation, state, deterministic=True)[1]
    assert values[::4] == pytest.approx(expected, rel=0.1)
