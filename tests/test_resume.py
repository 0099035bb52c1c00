"""A run that is stopped, saved and loaded is the same run."""

import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize
from torch.testing import assert_close

from sb3_dreamer import Dreamer
from tests.helpers import rows, same, tiny, weights
from tests.tasks import Corridor, Echo, PixelCorridor, Reach

BUDGET = 30


class Windy(Reach):
    """Draws from NumPy's global generator, as many home-made envs do."""

    def step(self, action):
        return super().step(action + np.random.normal(0, 0.1))


def falling(left):
    return 1e-3 * left


RUNS = {
    "promising windows, 2 envs": lambda: tiny(env=make_vec_env(Reach, 2), promising_fraction=0.5),
    "v1, schedules": lambda: tiny("dreamer-v1", Reach(), learning_rate=falling, exploration_noise=lambda left: left),
    "v2, slow critic, episodes": lambda: tiny(
        "dreamer-v2", Corridor(), target_update_interval=3, train_freq=(2, "episode"), train_ratio=7
    ),
    "v3, wrapping queue, 2 envs": lambda: tiny(
        "dreamer-v3", make_vec_env(Corridor, 2), buffer_size=20, warmup_updates=3, train_freq=3, train_ratio=11
    ),
    "action noise, gradient_steps": lambda: tiny(
        env=Windy(), action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1)), train_freq=5, gradient_steps=2
    ),
    "VecNormalize, float16": lambda: tiny(
        env=VecNormalize(make_vec_env(Reach, 2)), precision="float16", reward_coef=1, continue_coef=1
    ),
    "pixels on disk": lambda: tiny(env=PixelCorridor(), replay_buffer_kwargs={"storage": "disk"}),
}


def stopped(model, step):
    return model.learn(BUDGET, lambda *_: model.num_timesteps < step)


def reloaded(model, folder, env=None, **arguments):
    model.save(folder / "agent")
    model.save_replay_buffer(folder / "replay")
    loaded = Dreamer.load(folder / "agent", env or model.get_env(), **arguments)
    loaded.load_replay_buffer(folder / "replay")
    return loaded


@pytest.mark.parametrize("run", RUNS)
def test_stopping_at_every_step_gives_the_weights_of_an_unbroken_run(run, tmp_path):
    unbroken = RUNS[run]().learn(BUDGET)
    model, stops = stopped(RUNS[run](), 0), 1
    while True:
        step = model.num_timesteps
        model = reloaded(model, tmp_path, force_reset=False).learn(None, lambda *_: False, reset_num_timesteps=False)
        if model.num_timesteps == step:
            break
        stops += 1
    assert stops == unbroken.num_timesteps // model.n_envs
    assert unbroken.optimizers.applied > 0
    assert_close(model.get_parameters(), unbroken.get_parameters(), rtol=0, atol=0)
    np.testing.assert_equal(rows(model), rows(unbroken))
    assert (model._n_updates, model._trainer.counters) == (unbroken._n_updates, unbroken._trainer.counters)


def test_an_unseeded_run_resumes_exactly_too(tmp_path):
    def start():
        np.random.seed(3)
        torch.manual_seed(3)
        return tiny(seed=None)

    resumed = reloaded(stopped(start(), 17), tmp_path, force_reset=False).learn(13, reset_num_timesteps=False)
    assert same(weights(resumed), weights(start().learn(BUDGET)))


def test_sb3s_own_checkpoints_resume_exactly(tmp_path):
    env = make_vec_env(Echo)
    model = tiny(env=env)
    model.learn(BUDGET, [CheckpointCallback(18, tmp_path, save_replay_buffer=True)])
    live = stopped(tiny(), 18).get_env()
    loaded = Dreamer.load(tmp_path / "rl_model_18_steps", live, force_reset=False)
    loaded.load_replay_buffer(tmp_path / "rl_model_replay_buffer_18_steps")
    assert same(weights(loaded.learn(reset_num_timesteps=False)), weights(model))


def test_a_fresh_env_ends_the_cut_episode_without_terminating_it(tmp_path):
    loaded = reloaded(stopped(tiny(env=Echo(lengths=[100])), 3), tmp_path, Echo(lengths=[100]))
    stream = rows(loaded.learn(2, reset_num_timesteps=False))
    assert stream["observation0"][:, 2].tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert (stream["is_last"].nonzero()[0].tolist(), stream["is_first"].nonzero()[0].tolist()) == ([3], [0, 4])
    assert not stream["is_terminal"].any()


def test_replay_from_another_step_is_not_joined_to_the_live_episode(tmp_path):
    model = tiny(env=Echo(lengths=[100])).learn(3)
    model.save_replay_buffer(tmp_path / "early")
    model.learn(4, reset_num_timesteps=False).load_replay_buffer(tmp_path / "early")
    stream = rows(model.learn(1, reset_num_timesteps=False))
    assert stream["observation0"][:, 2].tolist() == [0, 1, 2, 3, 7, 8]
    assert (stream["is_last"][3], stream["is_first"][4]) == (True, True)


def test_without_its_replay_an_agent_acts_with_its_policy_and_owes_nothing(tmp_path):
    no_probes = dict(actor_search=False)
    model = tiny(env=Echo(lengths=[100]), train_freq=25, train_ratio=24, learning_rate=0, policy_kwargs=no_probes)
    model.policy.actor_critic.actor[-1].bias.data = torch.tensor([50.0, -50.0])  # always near +1
    stopped(model, 24).save(tmp_path / "agent")  # 14 updates are owed
    loaded = Dreamer.load(tmp_path / "agent", Echo(lengths=[100])).learn(26, reset_num_timesteps=False)
    assert rows(loaded)["action"][1:].min() > 0.5
    assert loaded._n_updates == 21  # the first 5 steps wait for a sequence


@pytest.mark.parametrize("n_envs", [1, 3])
def test_an_agent_and_its_replay_go_on_in_another_number_of_envs(n_envs, tmp_path):
    noise = NormalActionNoise(np.zeros(1), np.ones(1))
    model = tiny(env=make_vec_env(Echo, 2), action_noise=noise).learn(24)
    loaded = reloaded(model, tmp_path, make_vec_env(Echo, n_envs), force_reset=False)
    assert loaded.replay_buffer.size() == model.replay_buffer.size()
    assert loaded.learn(12, reset_num_timesteps=False)._n_updates == model._n_updates + 3


def test_generators_saved_on_another_kind_of_device_seed_this_ones(tmp_path):
    model = tiny().learn(20)
    state = model._trainer.randomness.get_state()
    model._trainer.randomness.get_state = lambda: state | {"device": "cuda", "acting": "A" * 24, "updates": "B" * 24}
    model.save(tmp_path / "agent")
    first, second = (weights(Dreamer.load(tmp_path / "agent", Echo()).learn(20)) for _ in range(2))
    assert same(first, second)
    assert not same(first, weights(model))


def test_a_seed_given_to_load_starts_another_run(tmp_path):
    tiny().learn(20).save(tmp_path / "agent")
    first, again, other = (weights(Dreamer.load(tmp_path / "agent", Echo(), seed=s).learn(20)) for s in (1, 1, 2))
    assert same(first, again)
    assert not same(first, other)


def test_evaluating_more_often_does_not_change_training():
    def trained(every):
        model = tiny(env=Reach(), action_noise=NormalActionNoise(np.zeros(1), np.ones(1)))
        evaluation = EvalCallback(make_vec_env(Windy), eval_freq=every, n_eval_episodes=1, deterministic=False)
        return weights(model.learn(BUDGET, evaluation))

    assert same(trained(3), trained(1000))
