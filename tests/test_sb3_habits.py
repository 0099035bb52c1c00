"""Scripts that work with SAC work with Dreamer."""

import io
import json
import math
import random
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_dreamer import DreamEnv, Dreamer, DreamerError, DreamerPolicy
from sb3_dreamer.replay.journal import Journal
from tests.helpers import rows, same, tiny, weights
from tests.tasks import Echo


def add_bonus(local, _):
    local["rewards"] += 100
    return local["self"].num_timesteps < 29


@pytest.mark.parametrize(
    "changes", [{}, dict(async_collection=True), dict(env=VecNormalize(DummyVecEnv([Echo]), norm_reward=False))]
)
def test_a_callbacks_edit_of_the_reward_reaches_replay_even_if_it_stops(changes):
    stream = rows(tiny(**changes).learn(40, add_bonus))
    np.testing.assert_allclose(stream["reward"], stream["observation0"][:, 3] + 100 * ~stream["is_first"], atol=1e-4)


def test_a_checkpoint_that_was_taken_before_the_edit_is_corrected_by_the_next(tmp_path):
    journal, model = Journal(tmp_path), tiny()
    model.learn(3, lambda local, _: journal.save(local["replay_buffer"]) and add_bonus(local, _))
    journal.load((resumed := tiny()).replay_buffer, journal.save(model.replay_buffer))
    assert (rows(resumed)["reward"][1:] > 90).all()


def assert_no_false_step(model):
    stream = rows(model)
    steps = np.diff(stream["observation0"][:, 1:3], axis=0)[~stream["is_first"][1:]]
    assert steps.tolist() == [[0, 1]] * model.num_timesteps
    assert (stream["is_last"][:-1] == stream["is_first"][1:]).all()


@pytest.mark.filterwarnings("ignore:(Evaluation env|Training and eval)")
@pytest.mark.parametrize("which", ["the agent's", "the one inside", "workers"])
def test_evaluating_in_the_training_env_stores_no_false_step(which):
    env = SubprocVecEnv([Echo], "fork") if which == "workers" else Echo()
    model = tiny(env=env, train_ratio=0)
    shared = model.get_env() if which == "the agent's" else env
    with pytest.warns(UserWarning, match="stepped or reset from outside"):
        model.learn(22, EvalCallback(shared, eval_freq=4, n_eval_episodes=1, verbose=0))
    evaluate_policy(model, shared, 1)
    with pytest.warns(UserWarning, match="stepped or reset from outside"):
        assert_no_false_step(model.learn(3, reset_num_timesteps=False))
    env.close()


@pytest.mark.filterwarnings("ignore:The training env")
@pytest.mark.parametrize("use", [lambda env: env.reset(), lambda env: env.step(np.zeros((1, 1)))])
def test_nor_does_a_single_reset_or_step_by_hand(use):
    model = tiny().learn(2)
    use(model.get_env())
    assert_no_false_step(model.learn(2, reset_num_timesteps=False))


@pytest.mark.filterwarnings("error:The training env")
def test_a_curriculum_and_an_evaluation_elsewhere_cut_no_episode():
    def harder(local, _):
        local["env"].unwrapped.envs[0].unwrapped.level = object()
        return local["self"].predict(local["new_obs"]) is not None

    tiny().learn(12, harder).learn(12, EvalCallback(DummyVecEnv([Echo]), eval_freq=3, warn=False, verbose=0))


def test_frozen_weights_stay_frozen_and_the_others_learn():
    model = tiny(weight_decay=0.1).learn(30)
    model.policy.world_model.encoder.requires_grad_(False)
    before = weights(model)
    model.train(3)
    moved = {name for name, value in weights(model).items() if not torch.equal(value, before[name])}
    assert {name.split(".")[1] for name in moved} & {"encoder", "rssm"} == {"rssm"}


@pytest.mark.parametrize("budget", [math.inf, 10**18, 1e12])
def test_an_endless_run_ends_when_a_callback_says_so_and_takes_little_room(budget):
    model = tiny(learning_rate=lambda progress: 1e-3 * progress).learn(budget, StopTrainingOnMaxEpisodes(4), 1)
    assert (model.num_timesteps, model._n_updates, model.replay_buffer.streams._slots < 100) == (20, 2, True)


def test_repeated_runs_leave_no_thread_and_no_temporary_folder(tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    for model in (tiny(verbose=1), tiny(async_collection=True, tensorboard_log=str(tmp_path))):
        threads = set(model.learn(12) and threading.enumerate())
        for _ in range(3):
            model.learn(6)
        assert threading.active_count() <= len(threads)
    assert list(temporary.iterdir()) == []


def test_a_moved_policy_predicts_and_trains_from_its_new_memory():
    model = tiny().learn(20)
    fast_path = model._trainer.learner.fast_path
    model.policy._apply(torch.clone)  # as policy.to does between devices
    assert model._trainer.acting_function is None
    assert model.learn(8)._trainer.learner.fast_path is not fast_path
    model.policy.to("meta")
    with pytest.raises(DreamerError, match=r"policy.to\('cpu'\)"):
        model.learn(8)


def test_a_seed_gives_the_same_agent_while_other_threads_draw_and_seed():
    def train(_):
        return weights(tiny().learn(18))

    def disturb():
        while not done.wait(1e-4):
            torch.manual_seed(np.random.randint(9))

    alone, done = train(0), threading.Event()
    with ThreadPoolExecutor(3) as pool:
        pool.submit(disturb)
        try:
            assert all(same(alone, each) for each in pool.map(train, range(2)))
        finally:
            done.set()


@pytest.mark.parametrize("seed", [None, 5])
def test_load_reseeds_the_process_as_sb3s_does(seed):
    draws = []
    for model in (SAC("MlpPolicy", Echo(), seed=seed, buffer_size=10), tiny(seed=seed)):
        model.save(file := io.BytesIO())
        random.seed(1)
        np.random.seed(1)
        type(model).load(file)
        draws.append((random.random(), np.random.rand()))
    assert draws[0] == draws[1]


def test_a_default_dtype_of_float64_changes_nothing():
    def run():
        model = tiny(async_collection=True).learn(20)
        (env := DreamEnv(model)).reset(seed=0)
        dreams = env.step(np.ones(1))[:2], model.imagine(np.ones(4), horizon=2).values, model.predict_values(np.ones(4))
        torch.manual_seed(0)
        return weights(model), model.predict(np.ones(4)), dreams

    expected = run()
    torch.set_default_dtype(torch.float64)
    try:
        found = run()
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert same(found[0], expected[0])
    np.testing.assert_equal(found[1:], expected[1:])


def test_replay_can_be_freed_and_loaded_again_and_says_how_to_read_it():
    model = tiny().learn(16)
    before = rows(model)
    model.save_replay_buffer(file := io.BytesIO())
    with pytest.raises(AttributeError, match=r"numpy\.load"):
        _ = model.replay_buffer.rewards
    model.replay_buffer = None
    model.save(io.BytesIO())
    model.replay_buffer = None
    model.load_replay_buffer(file, truncate_last_traj=False)
    np.testing.assert_equal(rows(model), before)


@pytest.mark.parametrize("name", ["run", "lr0.001", "run.pkl", "folder", "folder.1", "run."])
@pytest.mark.parametrize("order", [1, -1])
def test_all_that_is_saved_under_one_name_is_found_under_it(name, order, tmp_path):
    for folder in ("folder", "folder.1"):
        (tmp_path / folder).mkdir()
    model, path = tiny().learn(16), str(tmp_path / name)
    for save in [model.save, model.save_replay_buffer][::order] * 2:
        save(path)
    assert sum(file.is_file() for file in tmp_path.iterdir()) == 2
    if not name.startswith("folder"):
        model.policy.save(path)
        assert same(DreamerPolicy.load(path).state_dict(), weights(model))
    (loaded := Dreamer.load(path)).load_replay_buffer(path)
    assert (same(weights(loaded), weights(model)), loaded.replay_buffer.size()) == (True, model.replay_buffer.size())


def test_a_folder_or_a_healthy_file_of_another_kind_gets_the_call_that_opens_it(tmp_path):
    model = tiny()
    model.save(agent := tmp_path / "best_model.zip")
    model.save_replay_buffer(replay := tmp_path / "replay.pkl")
    model.policy.save(policy := tmp_path / "policy.pth")
    for read, path, message in [
        (Dreamer.load, tmp_path, r"is a folder\. Name .*best_model\.zip"),
        (Dreamer.load, replay, "Open it with model.load_replay_buffer"),
        (Dreamer.load, policy, "DreamerPolicy.load"),
        (model.load_replay_buffer, agent, "Open it with Dreamer.load"),
        (DreamerPolicy.load, agent, "Open it with Dreamer.load"),
    ]:
        with pytest.raises(DreamerError, match=message):
            read(path)


def test_set_parameters_refuses_other_networks_of_the_same_shapes():
    tiny(policy_kwargs={"activation": "tanh"}, seed=1).save(file := io.BytesIO())
    before = weights(model := tiny(policy_kwargs={"activation": "elu"}))
    with pytest.raises(DreamerError, match=r"activation='tanh'.*Dreamer\.load"):
        model.set_parameters(file)
    assert same(weights(model), before)


@pytest.mark.parametrize(
    ("schedule", "ratio"),
    [(dict(train_ratio=6), "6"), (dict(gradient_steps=3, train_freq=2), "18"), (dict(gradient_steps=-1), "24")],
)
def test_printing_shows_the_preset_the_size_and_the_ratio_that_results(schedule, ratio, capsys):
    model = tiny("dmc", DummyVecEnv([Echo, Echo]), verbose=1, **schedule).learn(2)
    size = sum(sum(group.sizes) for group in model.optimizers.groups.values())
    assert f"Dreamer(dmc, {size:,} trainable parameters, train_ratio {ratio})" in capsys.readouterr().out


def test_the_time_left_follows_the_pace_since_training_began(tmp_path, monkeypatch):
    model = tiny(train_ratio=24)
    # Random steps take no time, and each later one takes 2 s.
    monkeypatch.setattr("time.perf_counter", lambda: 2 * max(model.num_timesteps - 10, 0) + next(ticks) * 1e-9)
    ticks = iter(range(10**9))
    model.set_logger(configure(str(tmp_path), ["json"]))
    model.learn(25, log_interval=1)
    lines = [json.loads(line) for line in (tmp_path / "progress.json").read_text().splitlines()]
    assert [line.get("time/time_left") for line in lines] == [None, None, 20, 10, 0]
