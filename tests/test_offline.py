"""``learn_offline``."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dreamer import Dreamer, DreamerError
from tests.helpers import same, tiny, weights
from tests.tasks import Reach
from tests.test_learning import QUICK


class Untouchable(gym.Wrapper):
    def step(self, action):
        raise AssertionError("The env was stepped.")

    def reset(self, **options):
        raise AssertionError("The env was reset.")


def random_episodes(count):
    env, rng = Reach(), np.random.default_rng(0)
    for seed in range(count):
        first, actions = env.reset(seed=seed)[0], rng.uniform(-0.25, 0.25, (8, 1))
        observations, rewards, terminations, truncations, _ = zip(*map(env.step, actions), strict=True)
        ends = dict(terminations=terminations, truncations=truncations)
        yield dict(observations=np.stack([first, *observations]), actions=actions, rewards=rewards, **ends)


def test_a_task_is_learned_from_random_episodes_with_an_env_that_raises():
    model = Dreamer("MlpPolicy", Untouchable(Reach()), seed=0, **QUICK).add_episodes(random_episodes(300))
    model.learn_offline(500)
    assert evaluate_policy(model, make_vec_env(Reach, 10, seed=1), 40)[0] > 5.5  # of 6.5; the data earn about 0


def test_callbacks_logs_and_schedules_count_updates(tmp_path):
    class StopAt7(BaseCallback):
        def _on_step(self):
            return self.num_timesteps < 7

    model = tiny(env=make_vec_env(Reach, 3), learning_rate=lambda left: left / 100).add_episodes(random_episodes(5))
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn_offline(10, [StopAt7(), CheckpointCallback(4, tmp_path)], log_interval=3, progress_bar=True)
    log = np.genfromtxt(tmp_path / "progress.csv", delimiter=",", names=True, deletechars="")
    assert (log["train/n_updates"].tolist(), model._n_updates) == ([3, 6], 7)
    assert log["train/learning_rate"].tolist() == pytest.approx([0.008, 0.005])
    assert Dreamer.load(tmp_path / "rl_model_4_steps")._n_updates == 4


def test_an_agent_with_no_env_learns_from_a_replay_file(tmp_path):
    model = tiny().learn(30)
    model.save(tmp_path / "agent")
    model.save_replay_buffer(tmp_path / "replay")
    loaded = Dreamer.load(tmp_path / "agent").add_episodes(tmp_path / "replay").learn_offline(2)
    assert loaded._n_updates == model._n_updates + 2
    assert not same(weights(loaded), weights(model))


def test_going_on_online_takes_no_random_steps_and_logs_the_online_ratio(tmp_path):
    tiny(env=Reach(), learning_starts=1000).add_episodes(random_episodes(5)).learn_offline(3).save(tmp_path / "agent")
    model = Dreamer.load(tmp_path / "agent", Reach()).add_episodes(random_episodes(5)).learn(20)
    assert (model._n_updates, model.logger.name_to_value["train/train_ratio"]) == (3 + 5, 6)


def test_bad_input_is_refused():
    with pytest.raises(DreamerError, match="add_episodes"):
        tiny().learn_offline(5)
    with pytest.raises(DreamerError, match="total_updates must be a whole number"):
        tiny().learn_offline(None)


def test_a_vec_normalize_with_no_statistics_is_warned_of(tmp_path):
    fitted = tiny(env=VecNormalize(make_vec_env(Reach))).learn(20)
    fitted.save_replay_buffer(tmp_path / "replay")
    with warnings.catch_warnings(action="error"):
        fitted.learn_offline(1)
    with pytest.warns(UserWarning, match="no statistics yet"):
        tiny(env=VecNormalize(make_vec_env(Reach))).add_episodes(tmp_path / "replay.pkl").learn_offline(1)
