"""``async_collection``."""

import sys
import threading
import time
import traceback

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dreamer import Dreamer, DreamerError, SequenceReplayBuffer
from sb3_dreamer.learning.learner import Learner
from tests.helpers import rows, same, tiny, weights
from tests.tasks import Echo, Reach
from tests.test_learning import trained_return

PATIENCE = 60


@pytest.fixture(autouse=True)
def _no_thread_outlives_learn():
    yield
    assert [thread for thread in threading.enumerate() if "dreamer" in thread.name] == []


class Each(BaseCallback):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self.model) is not False


class Before(gym.Wrapper):
    def __init__(self, env, function):
        super().__init__(env)
        self.function, self.count = function, 0

    def step(self, action):
        self.count += 1
        self.function(self.count)
        return super().step(action)


def before_updates(monkeypatch, function):
    update = Learner.update

    def patched(learner, *arguments):
        function(learner)
        return update(learner, *arguments)

    monkeypatch.setattr(Learner, "update", patched)


def test_a_small_task_is_learned():
    assert trained_return("MlpPolicy", Reach, 2400, async_collection=True) > 5.5  # of 6.5


def test_envs_step_during_an_update_and_callbacks_stay_on_the_callers_thread(monkeypatch):
    meeting, threads = threading.Barrier(2, timeout=PATIENCE), set()
    before_updates(monkeypatch, lambda learner: learner.optimizers.applied == 0 and meeting.wait())
    env = Before(Echo(), lambda count: count == 16 and meeting.wait())  # the first update is ordered after step 14
    model = tiny(env=env, async_collection=True).learn(30, Each(lambda _: threads.add(threading.current_thread())))
    assert (model._n_updates, threads) == (5, {threading.current_thread()})


def test_the_result_depends_neither_on_which_side_is_slower_nor_on_saves(monkeypatch, tmp_path):
    def trained(pause=0.0, callback=None):
        envs = VecNormalize(make_vec_env(lambda: Before(Echo(), lambda _: time.sleep(pause)), 2))
        return tiny(env=envs, async_collection=True, acting_update_interval=2, buffer_size=40).learn(70, callback)

    slow_env = trained(pause=0.02)
    saving = trained(callback=Each(lambda model: model.num_timesteps % 14 or model.save(tmp_path / "agent")))
    before_updates(monkeypatch, lambda _: time.sleep(0.05))
    slow_learner = trained()
    for model in (saving, slow_learner):
        assert same(weights(model), weights(slow_env))
        assert all(np.array_equal(values, rows(slow_env)[name]) for name, values in rows(model).items())
        assert (model._n_updates, model.logger.name_to_value["train/train_ratio"]) == (15, 6)


def test_acting_has_the_weights_of_the_version_that_is_logged(monkeypatch):
    def last_bias(policy):
        return policy.actor_critic.actor[-1].bias.detach().clone()

    history, acted = [], []
    before_updates(monkeypatch, lambda learner: history.append(last_bias(learner.policy)))

    def note(model):
        acted.append(last_bias(model._trainer.collector.policy))

    model = tiny(async_collection=True, acting_update_interval=3, acting_device="cpu").learn(46, Each(note))
    versions = [next(n for n, known in enumerate(history) if torch.equal(known, weight)) for weight in acted]
    # Update n is ordered after step 10 + 4n, and is waited for when update n + 1 is ordered.
    assert versions == [0] * 26 + [3] * 12 + [6] * 8
    log = model.logger.name_to_value
    assert (model._n_updates, log["async/policy_version"], log["async/policy_lag"]) == (9, 6, 3)


def test_acting_takes_the_fast_path_with_each_new_version_and_touches_no_cuda_stream(monkeypatch):
    monkeypatch.setattr(torch.cuda, "stream", None)  # even stream(None) fails on Apple's processors
    paths = []

    def actions(compile):
        model = tiny(env=Reach(), async_collection=True, compile=compile, learning_rate=1e-2, warmup_updates=0)
        model._trainer.learner.fast_path.captured["update"] = model._trainer.learner.update
        return rows(model.learn(40, Each(lambda _: paths.append(model._trainer.background._fast_path))))["action"]

    np.testing.assert_allclose(actions(False), actions(True), atol=1e-3)
    assert len(paths[-1].captured["act"].recordings) == 1


def test_a_callback_sees_networks_and_replay_at_rest(monkeypatch, tmp_path):
    before_updates(monkeypatch, lambda _: time.sleep(0.05))
    seen = []

    def look(model):
        if model.num_timesteps == 23:  # just after the third update was ordered
            action = model.predict(np.ones(4), deterministic=True)[0]
            model.save(tmp_path / "agent")
            seen.extend([action, weights(model), (~rows(model)["is_first"]).sum()])

    tiny(async_collection=True).learn(30, Each(look))
    loaded = Dreamer.load(tmp_path / "agent", Echo())
    assert (loaded._n_updates, loaded.optimizers.applied, seen[2]) == (3, 3, 23)
    assert same(weights(loaded), seen[1])
    assert loaded.predict(np.ones(4), deterministic=True)[0] == seen[0]
    assert loaded.learn(reset_num_timesteps=False).async_collection is True


def test_in_real_time_acting_goes_on_through_a_stuck_update_and_no_burst_follows(monkeypatch):
    began, released = threading.Event(), threading.Event()
    before_updates(monkeypatch, lambda _: (began.set(), released.wait(PATIENCE)))
    env = Before(Echo(), lambda count: {15: lambda: began.wait(PATIENCE), 200: released.set}.get(count, int)())
    model = tiny(env=env, async_collection="real_time").learn(200)
    assert model._n_updates in (1, 2)  # the stuck one, and perhaps the newest of the 46 that were earned meanwhile
    assert (~rows(model)["is_first"]).sum() == 200
    assert model._trainer.counters.postponed_updates == 0


def test_in_real_time_the_ratio_is_a_ceiling():
    def let_the_learner_finish(count):
        for future in list(model._trainer.background._pending):
            future.exception()

    model = tiny(env=Before(Echo(), let_the_learner_finish), async_collection="real_time")
    model.learn(51)
    assert (model._n_updates, model.logger.name_to_value["async/policy_version"]) == (10, 9)


@pytest.mark.parametrize("mode", [True, "real_time"])
def test_an_error_in_an_update_reaches_the_caller_with_its_traceback(mode, monkeypatch):
    def explode(learner):
        raise ZeroDivisionError

    before_updates(monkeypatch, explode)
    with pytest.raises(ZeroDivisionError) as raised:
        tiny(env=Before(Echo(), lambda _: time.sleep(0.001)), async_collection=mode).learn(100_000)
    assert "explode" in [frame.name for frame in traceback.extract_tb(raised.tb)]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_after_an_error_in_the_env_no_row_or_update_is_lost(error, monkeypatch):
    def fail_once(count):
        if count == 16:
            raise error

    before_updates(monkeypatch, lambda _: time.sleep(0.02))
    model = tiny(env=Before(Echo(), fail_once), async_collection=True, train_ratio=120)
    with pytest.raises(error):
        model.learn(18)
    assert (~rows(model)["is_first"]).sum() == model.num_timesteps == 15
    assert model._n_updates == model.optimizers.applied
    assert model.learn(reset_num_timesteps=False)._n_updates == 8 * 5


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "xpu"])
def test_an_acting_device_that_does_not_exist_is_refused(device):
    with pytest.raises(DreamerError, match=f"acting_device.*{device}.*'cpu'"):
        tiny(async_collection=True, acting_device=device)


def test_no_window_is_torn_while_a_small_buffer_is_overwritten():
    space = gym.spaces.Box(0, np.inf, (2000,), np.float32)  # wide enough for NumPy to let go of the GIL
    buffer = SequenceReplayBuffer(24, space, gym.spaces.Box(-1, 1, (1,)), "cpu", 2, batch_length=10)
    done, steps = threading.Event(), [0]

    def step():
        before, after = (np.full((2, 2000), steps[0] + offset) for offset in (0, 1))
        buffer.add(before, after, np.zeros((2, 1)), after[:, 0], np.zeros(2, bool), [{}, {}])
        steps[0] += 1

    def write():
        while not done.is_set():
            step()

    for _ in range(12):
        step()
    interval, writer = sys.getswitchinterval(), threading.Thread(target=write)
    sys.setswitchinterval(1e-6)
    writer.start()
    try:
        samples = 0
        while samples < 200 or steps[0] < 500:
            batch, samples = buffer.sample(4), samples + 1
            assert (batch.observation["vector"] == batch.reward[..., None]).all()
            assert (batch.reward.diff(dim=0) == 1).all()
    finally:
        done.set()
        writer.join()
        sys.setswitchinterval(interval)


def test_the_acting_copy_follows_the_statistics_as_well_as_the_weights():
    centers = []

    def note(model):
        centers.append(model._trainer.collector.policy.world_model.preprocessor.sensors.center.clone())

    model = tiny(async_collection=True, policy_kwargs={"normalize_observations": True}).learn(30, Each(note))
    assert (centers[0].any(), centers[-1].any()) == (False, True)
    assert torch.equal(centers[-1], model.policy.world_model.preprocessor.sensors.center)
