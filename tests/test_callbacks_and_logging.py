import csv
import json
import math

import numpy as np
import pytest
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger, configure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dreamer import Dreamer
from tests.helpers import same, tiny, weights
from tests.tasks import Echo, Reach

LOGGED = """
    world_model_loss reconstruction_loss reward_loss continue_loss kl_prior_loss kl_posterior_loss kl actor_loss
    critic_loss replay_critic_loss world_model_grad_norm actor_grad_norm critic_grad_norm prior_entropy
    posterior_entropy actor_entropy imagined_return imagined_reward imagined_value return_scale train_ratio n_updates
    skipped_updates learning_rate actor_learning_rate critic_learning_rate
"""


class Recorder(callbacks.BaseCallback):
    def _on_training_start(self):
        self.events, self.first_locals = ["start"], dict(self.locals)

    def _on_rollout_start(self):
        self.events.append("(")

    def _on_step(self):
        self.events.append(self.num_timesteps)
        return True

    def _on_rollout_end(self):
        self.events.append(")")

    def _on_training_end(self):
        self.events.append("end")


class Dumps(KVWriter):
    def __init__(self):
        self.steps = []

    def write(self, key_values, key_excluded, step=0):
        self.steps.append(step)


def test_callbacks_run_in_sb3s_order_and_see_sb3s_locals():
    recorder = Recorder()
    tiny(env=make_vec_env(Echo, 2), train_freq=2).learn(8, recorder)
    assert recorder.events == ["start", "(", 2, 4, ")", "(", 6, 8, ")", "end"]
    at_start = "self total_timesteps callback log_interval tb_log_name reset_num_timesteps progress_bar"
    at_step = """env actions buffer_actions new_obs rewards dones infos replay_buffer train_freq action_noise
        learning_starts num_collected_steps num_collected_episodes"""
    assert set(at_start.split()) <= set(recorder.first_locals)
    assert set(at_step.split()) <= set(recorder.locals)
    np.testing.assert_allclose(recorder.locals["actions"], 2 * recorder.locals["buffer_actions"])


def test_a_stop_skips_the_rollouts_end_but_not_trainings():
    recorder = Recorder()
    tiny(train_freq=3).learn(8, [recorder, callbacks.ConvertCallback(lambda *_: False)])
    assert recorder.events == ["start", "(", 1, "end"]


def test_checkpoints_hold_the_step_that_they_are_named_after(tmp_path):
    checkpoint = callbacks.CheckpointCallback(18, tmp_path, save_replay_buffer=True, save_vecnormalize=True)
    tiny(env=Echo(lengths=[100])).learn(20, checkpoint)
    loaded = Dreamer.load(tmp_path / "rl_model_18_steps.zip")
    loaded.load_replay_buffer(tmp_path / "rl_model_replay_buffer_18_steps.pkl")
    assert (loaded.num_timesteps, loaded.replay_buffer.size()) == (18, 19)


def test_evaluation_saves_the_best_agent_and_can_stop_training(tmp_path):
    threshold = callbacks.StopTrainingOnRewardThreshold(-100)
    evaluation = callbacks.EvalCallback(make_vec_env(Reach, 3), threshold, eval_freq=15, best_model_save_path=tmp_path)
    assert tiny(env=Reach()).learn(100, evaluation).num_timesteps == 15
    assert Dreamer.load(tmp_path / "best_model").num_timesteps == 15

    patience = callbacks.StopTrainingOnNoModelImprovement(1)
    evaluation = callbacks.EvalCallback(make_vec_env(Reach), callback_after_eval=patience, eval_freq=2)
    evaluation.best_mean_reward = patience.last_best_mean_reward = 100
    assert tiny(env=Reach()).learn(100, evaluation).num_timesteps == 4


def test_stochastic_evaluation_does_not_change_training():
    evaluation = callbacks.EvalCallback(make_vec_env(Reach), eval_freq=7, deterministic=False, n_eval_episodes=1)
    assert same(weights(tiny(env=Reach()).learn(40, evaluation)), weights(tiny(env=Reach()).learn(40)))


def test_the_progress_bar_runs_to_the_presets_budget(capsys):
    model = tiny()
    model._budget = 24
    model.learn(progress_bar=True)
    assert "24/24" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("log_interval", "every_n_steps", "expected"),
    [
        (4, None, [30, 60]),
        (10, None, [60]),
        (None, None, []),
        (0, None, []),
        (None, 25, [30, 60]),
        (None, 1, range(6, 61, 6)),
    ],
)
def test_logs_are_dumped_once_when_an_interval_is_crossed(log_interval, every_n_steps, expected):
    model, dumps = tiny(env=make_vec_env(Echo, 6)), Dumps()
    model.set_logger(Logger(None, [dumps]))
    model.learn(60, every_n_steps and callbacks.LogEveryNTimesteps(every_n_steps), log_interval)
    assert dumps.steps == list(expected)


def test_every_logger_format_gets_every_value(tmp_path, capsys):
    model = tiny("dreamer-v3")
    model.set_logger(configure(str(tmp_path), ["stdout", "log", "csv", "json", "tensorboard"]))
    model.learn(40, log_interval=1).logger.close()
    keys = {f"train/{name}" for name in LOGGED.split()}
    last = json.loads((tmp_path / "progress.json").read_text().splitlines()[-1])
    assert {key for key in last if key.startswith("train/")} == keys
    assert all(math.isfinite(last[key]) for key in keys)
    assert (last["time/total_timesteps"], last["rollout/ep_len_mean"], last["train/train_ratio"]) == (40, 5, 6)
    assert keys <= set(next(csv.reader((tmp_path / "progress.csv").read_text().splitlines())))
    assert keys <= set(EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"])
    for text in (capsys.readouterr().out, (tmp_path / "log.txt").read_text()):
        assert all(name in text for name in LOGGED.split())


def test_tensorboard_runs_are_numbered_and_continued_as_in_sb3(tmp_path):
    model = tiny(tensorboard_log=str(tmp_path))
    model.learn(5).learn(5).learn(5, reset_num_timesteps=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Dreamer_1", "Dreamer_2"]
