import collections
import json

import pytest
import torch
from gymnasium.wrappers import RepeatAction
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.logger import configure

from sb3_dreamer import Dreamer, DreamerError, ProfilerCallback, SequenceReplayBuffer
from tests.helpers import same, tiny, weights
from tests.tasks import Echo


def regions(path):
    names = (event.get("name", "") for event in json.loads(path.read_text())["traceEvents"])
    return collections.Counter(name.removeprefix("dreamer/") for name in names if name.startswith("dreamer/"))


@pytest.mark.parametrize(("skip", "warmup"), [(2, 1), (1, 0)])
def test_the_trace_holds_the_chosen_updates_in_named_regions(skip, warmup, tmp_path):
    path = tmp_path / "new folder" / "trace.json"
    model = tiny().learn(40, ProfilerCallback(path, skip, warmup, active=2))
    found = regions(path)
    assert [found[name] for name in ("world_model", "behavior", "gradient_step")] == [2] * 3
    assert found["collection"] == found["env"] == 8
    assert found["sampling"] >= 2
    assert same(weights(model), weights(tiny().learn(40)))


@pytest.mark.parametrize(("steps", "traced"), [(12, None), (16, None), (20, 0), (24, 1)])
def test_a_run_that_ends_early_warns_and_keeps_what_was_traced(steps, traced, tmp_path):
    path = tmp_path / "trace.json"
    with pytest.warns(UserWarning, match="ended before the profiler"):
        tiny().learn(steps, ProfilerCallback(path, skip=1, warmup=1, active=5))
    assert (regions(path)["world_model"] if path.exists() else None) == traced


@pytest.mark.filterwarnings("error:Training ended")
def test_a_run_that_raised_inside_the_window_can_be_profiled_again(tmp_path):
    profiler = ProfilerCallback(tmp_path / "trace.json", skip=0, warmup=1, active=2)
    with pytest.raises(ZeroDivisionError):
        tiny().learn(40, [profiler, ConvertCallback(lambda local, _: 1 / (16 - local["self"].num_timesteps))])
    tiny().learn(22, profiler)  # the window fits exactly
    assert regions(tmp_path / "trace.json")["world_model"] == 2
    assert not torch.autograd.profiler._is_profiler_enabled


def test_a_bad_window_is_refused():
    with pytest.raises(DreamerError, match="active must be"):
        ProfilerCallback("trace.json", active=0)


def test_rates_and_the_time_split_are_logged(tmp_path):
    model = tiny(env=RepeatAction(Echo(lengths=[24]), 3))
    model.set_logger(configure(str(tmp_path), ["json"]))
    model.learn(32, log_interval=1)
    model.logger.close()
    last = json.loads((tmp_path / "progress.json").read_text().splitlines()[-1])
    # The last episode took 8 steps of 3 frames, and 2 updates of 24 rows.
    assert last["speed/frames_per_s"] == pytest.approx(12 * last["speed/updates_per_s"])
    assert last["speed/replayed_steps_per_s"] == pytest.approx(24 * last["speed/updates_per_s"])
    shares = {key.partition("/")[2]: value for key, value in last.items() if key.startswith("time_share/")}
    assert {"env", "collection", "sampling", "world_model", "behavior", "gradient_step"} <= set(shares)


def test_each_phase_is_charged_its_own_time_and_not_that_of_the_phases_inside(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    def slowed(owner, name, seconds):
        original = getattr(owner, name)

        def slow(*arguments):
            clock[0] += seconds
            return original(*arguments)

        monkeypatch.setattr(owner, name, slow)

    model = tiny(env=Echo(lengths=[8]), compile=False)
    slowed(Echo, "step", 1)
    slowed(SequenceReplayBuffer, "add", 2)  # in collection, which also holds the env's step
    slowed(SequenceReplayBuffer, "choose", 20)
    slowed(Dreamer, "_on_step", 3)  # in no phase
    model.set_logger(configure(str(tmp_path), ["json"]))
    model.learn(32, log_interval=1)
    model.logger.close()
    last = json.loads((tmp_path / "progress.json").read_text().splitlines()[-1])
    seconds = {key[11:]: 88 * share for key, share in last.items() if key.startswith("time_share/") and share}
    assert seconds == pytest.approx({"env": 8, "collection": 16, "sampling": 40, "other": 24})
