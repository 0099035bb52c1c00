import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_dreamer import Dreamer, DreamerError, make_env
from sb3_dreamer.replay.goals import GoalEndings
from sb3_dreamer.replay.normalization import Normalization
from tests.features.helpers import assert_resumes_exactly
from tests.helpers import rows, same, tiny


class Line(gym.Env):
    """Walks 8 steps up from a multiple of 100, whatever the action. Every other goal is 3 steps on, or out of reach.

    A step costs 1 unless it is at the goal, and 0.25 besides. With ``falls``, the last step is terminal.
    """

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(achieved_goal=spaces.Box(0, 1e6, (1,)), desired_goal=spaces.Box(0, 1e6, (1,)))

    def __init__(self, ends_at_goal=True, falls=False):
        self.ends_at_goal, self.falls, self.episode = ends_at_goal, falls, 0

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal).any(-1).astype(float)

    def observe(self):
        return dict(achieved_goal=np.float32([self.place]), desired_goal=np.float32([self.goal]))

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.place, self.goal = 100 * self.episode, 100 * self.episode + (3 if self.episode % 2 else 50)
        return self.observe(), {}

    def step(self, action):
        self.place += 1
        has_arrived, is_over = self.place == self.goal, self.place % 100 == 8
        terminated = (has_arrived and self.ends_at_goal) or (is_over and self.falls)
        return self.observe(), has_arrived - 1.25, terminated, is_over, {}


def relabeled(env, count=300):
    """Give a batch in hindsight, the same windows as they are stored, and which of them may take new latents."""
    model = tiny(env=env, goal_relabeling=True, learning_starts=100, buffer_size=60).learn(70)
    replay, before = model.replay_buffer, rows(model)
    windows = replay.choose(count)
    batch, to_write = model._trainer.hindsight(model.env).read(replay, windows, Normalization(None))
    np.testing.assert_equal(rows(model), before)
    return batch, replay.read(windows), (to_write.rows >= 0).all(0)


@pytest.mark.parametrize(("ends_at_goal", "falls"), [(True, False), (False, False), (True, True), (False, True)])
def test_a_relabelled_sequence_is_what_the_env_would_have_given_for_that_goal(ends_at_goal, falls):
    batch, stored, is_real = relabeled(Line(ends_at_goal, falls))
    (place, goal), (old_place, old_goal) = (each.observation["vector"].unbind(-1) for each in (batch, stored))
    first, arrived = batch.is_first, place == goal
    assert place.equal(old_place)
    assert batch.reward.equal(~first * (arrived.float() - 1.25))
    assert batch.is_terminal.equal(~first & ((arrived & ends_at_goal) | ((place % 100 == 8) & falls)))
    assert batch.is_last.equal(stored.is_last | batch.is_terminal)
    assert first[1:].equal(batch.is_last[:-1])
    assert (first[1:] | (goal[1:] == goal[:-1])).all()
    assert not batch.action[first].any()

    assert 0.1 < is_real.mean() < 0.3
    assert goal[:, is_real].equal(old_goal[:, is_real])
    assert first[0, ~is_real].all()
    ahead = (goal - place)[0, ~is_real]  # each goal was achieved later in the same episode, also past the sequence
    assert set(ahead.tolist()) == set(range(9))
    assert (goal // 100).equal(place // 100)


def test_rewards_follow_make_envs_scale_and_shift():
    batch, _, _ = relabeled(make_env(Line(), reward_scale=4, reward_shift=2))
    place, goal = batch.observation["vector"].unbind(-1)
    assert batch.reward.equal(~batch.is_first * (4.0 * (place == goal) - 3))


def test_endings_are_inferred_for_dense_rewards_and_a_coincidence_is_forgotten():
    endings = GoalEndings()
    endings.observe(np.array([-3, -0.6, -2, -0.4, -0.1]), np.array([False, False, True, True, True]))
    assert endings.least_terminal == -0.4
    endings.observe(np.array([-0.2]), np.array([False]))
    assert endings.least_terminal == np.inf


@pytest.mark.parametrize("goal_relabeling", [False, True])
def test_windows_are_not_chosen_by_the_promise_of_a_goal_that_hindsight_replaces(goal_relabeling):
    def trained(fraction):
        options = dict(goal_relabeling=goal_relabeling, replay_buffer_kwargs=dict(online_queue=False))
        model = tiny(env=Line(ends_at_goal=False), promising_fraction=fraction, **options).learn(30)
        return dict(model.policy.named_parameters())

    assert same(trained(0), trained(1)) == goal_relabeling


def test_both_goals_are_standardised_alike():
    model = tiny(env=Line(), goal_relabeling=True).learn(14)
    sensors = model.policy.world_model.preprocessor.sensors
    assert (sensors.center[0], sensors.scale[0]) == (sensors.center[1], sensors.scale[1])


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (lambda: BitFlippingEnv(3, discrete_obs_space=True), {}),
        (lambda: BitFlippingEnv(3, continuous=True, image_obs_space=True, channel_first=False), {}),
        (lambda: VecNormalize(make_vec_env(Line, 2)), dict(compile=True)),
        (
            lambda: make_vec_env(Line, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs=dict(start_method="fork")),
            dict(async_collection=True),
        ),
    ],
    ids=["discrete", "images", "normalised", "workers"],
)
def test_the_envs_that_her_takes_are_trained_in(make, changes):
    model = tiny(env=make(), goal_relabeling=True, **changes).learn(30)
    model.env.close()
    assert model.optimizers.applied > 0 == model.optimizers.skipped


def test_goals_resume_exactly_and_a_loaded_agent_needs_its_env_only_to_train(tmp_path):
    assert_resumes_exactly(lambda: tiny(env=Line(), goal_relabeling=True, batch_size=2), tmp_path)
    model = Dreamer.load(tmp_path / "agent")
    model.predict(model.observation_space.sample())
    model.load_replay_buffer(tmp_path / "replay")
    with pytest.raises(DreamerError, match="Pass env="):
        model.learn_offline(1)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda achieved, desired, info: np.linalg.norm(achieved - desired), "Make it take batches"),
        (lambda achieved, desired, info: [each["contact"] for each in info], "empty infos"),
        (lambda achieved, desired, info: achieved * np.nan, "holds nan"),
    ],
)
def test_a_compute_reward_that_cannot_serve_is_named(method, message):
    env = Line()
    env.compute_reward = method
    with pytest.raises(DreamerError, match=message):
        tiny(env=env, goal_relabeling=True).learn(20)


def test_an_env_without_goals_is_refused():
    with pytest.raises(DreamerError, match="achieved_goal"):
        tiny(goal_relabeling=True)
