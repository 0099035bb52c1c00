"""``train.py`` under real signals and real faults, and ``--resume`` after them."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_dreamer import Dreamer
from sb3_dreamer.learning.learner import Learner
from sb3_dreamer.zoo.cli import main
from sb3_dreamer.zoo.runs.checkpoints import Checkpoints
from sb3_dreamer.zoo.runs.logs import open_log
from tests.helpers import rows, tiny
from tests.zoo import mishap as _registers_the_env  # noqa: F401

ROOT = Path(__file__).parents[2]
TINY = "size:tiny batch_size:4 batch_length:6 horizon:3 learning_starts:10 train_ratio:3"
ENV = "Mishap-v0"


def flags(logs, *more, params=""):
    common = f"--gym-packages tests.zoo.mishap --env {ENV} -n 60 --eval-freq 10 --eval-episodes 1 --verbose 0 --seed 1"
    return [
        *common.split(),
        "--eval-env-kwargs",
        "evaluates:True",
        "-f",
        str(logs),
        *map(str, more),
        "-params",
        *TINY.split(),
        *params.split(),
    ]


def run_in(logs):
    return logs / "dreamer" / f"{ENV}_1"


@contextmanager
def started(arguments, mishap):
    with subprocess.Popen(
        [sys.executable, ROOT / "train.py", *arguments],
        env={**os.environ, "MISHAP": mishap, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def newest(run, n_envs=1):
    return Checkpoints(run / "checkpoints").load(make_vec_env(f"tests.zoo.mishap:{ENV}", n_envs))[0]


def assert_finished(run, n_envs=1, steps=60):
    model = newest(run, n_envs)
    assert (model.num_timesteps, model._n_updates) == (steps, (steps - 10) // 8)
    assert sum((~rows(model, stream)["is_first"]).sum() for stream in range(n_envs)) == steps
    assert Dreamer.load(run / f"{ENV}.zip").num_timesteps == steps
    evaluated = list(range(10, steps + 1, 10))
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == evaluated
    times = np.loadtxt(run / "evaluation_times.csv", delimiter=",")
    assert (times[:, 0].tolist(), (np.diff(times[:, 1]) > 0).all()) == (evaluated, True)
    assert [path.name for path in run.parent.iterdir()] == [run.name]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "send", "status", "says"),
    [
        ("hang", lambda process: os.killpg(process.pid, signal.SIGINT), 130, "To go on"),
        ("hang", lambda process: process.terminate(), 143, "To go on"),
        ("die", None, 1, "worker process died"),
    ],
    ids=["Ctrl-C", "SIGTERM", "dead worker"],
)
def test_a_stuck_or_dead_worker_ends_in_a_save_and_leaves_no_process(mishap, send, status, says, tmp_path):
    arguments = flags(tmp_path, "--vec-env", "subproc", params="n_envs:2")
    with started(arguments, f"{mishap} 13") as process:
        assert any("mishap" in line for line in process.stdout)
        workers = psutil.Process(process.pid).children(recursive=True)
        if send:
            send(process)
        output = process.communicate(timeout=120)[0]
        assert (process.returncode, says in output, "Traceback" in output) == (status, True, False), output
        assert [w for w in psutil.wait_procs(workers, timeout=20)[1] if w.status() != psutil.STATUS_ZOMBIE] == []
    assert newest(run_in(tmp_path), 2).num_timesteps == 24
    main(["train", "--resume", str(run_in(tmp_path)), "--vec-env", "dummy"])
    assert_finished(run_in(tmp_path), 2)


def test_after_a_kill_the_logs_go_on_from_the_checkpoint_in_the_same_tensorboard_run(tmp_path):
    arguments = flags(tmp_path / "logs", "--save-freq", 12, "-tb", tmp_path / "board", "--video-freq", -1)
    with started(arguments, "hang 34") as process:
        assert any("mishap" in line for line in process.stdout)
        with pytest.raises(SystemExit, match="Another process is training"):
            main(["train", "--resume", str(run_in(tmp_path / "logs"))])
        process.kill()
    run = run_in(tmp_path / "logs")
    assert newest(run).num_timesteps == 24
    state = max(run.glob("checkpoints/*/state.json"))
    seconds = json.loads(state.read_text())["run"]["seconds"]
    (tmp_path / "board" / ENV / "Dreamer_2").mkdir()  # somebody else's, and later
    main(["train", *arguments, "--resume", str(run)])
    assert_finished(run)
    _, lengths, times = np.loadtxt(run / "0.monitor.csv", delimiter=",", skiprows=2).T
    assert (lengths.tolist(), (np.diff(times) > 0).all()) == ([5] * 11, True)  # 4 are from before step 24
    assert times[3] <= seconds < times[4]
    board = EventAccumulator(str(tmp_path / "board" / ENV / "Dreamer_1")).Reload()
    assert [event.step for event in board.Scalars("eval/mean_reward")] == list(range(10, 61, 10))
    assert list((tmp_path / "board" / ENV / "Dreamer_2").iterdir()) == []


def test_tensorboard_reads_a_resumed_runs_events_last_even_if_it_began_in_the_same_second(tmp_path):
    time.sleep(1 - time.time() % 1)
    earlier = tmp_path / f"events.out.tfevents.{int(time.time())}.~last-of-all-hosts.9999.0"
    earlier.touch()
    open_log(tmp_path, tmp_path, 0, {}, 0).close()
    assert [path == earlier for path in sorted(tmp_path.iterdir())] == [True, False]


@pytest.mark.parametrize(
    ("mishap", "error", "step"),
    [("raise 28", RuntimeError, 27), ("sigterm 28", SystemExit, 27), ("sigterm-in-evaluation 8", SystemExit, 20)],
)
def test_a_run_stopped_in_its_own_process_resumes_with_its_statistics(mishap, error, step, tmp_path, monkeypatch):
    monkeypatch.setenv("MISHAP", mishap)
    with pytest.raises(error):
        main(["train", *flags(tmp_path, params="normalize:True learning_rate:lin_0.001")])
    monkeypatch.delenv("MISHAP")
    run = run_in(tmp_path)
    assert Dreamer.load(run / f"{ENV}.zip").num_timesteps == step
    main(["train", "--resume", str(shutil.move(run.parent, tmp_path / "moved") / run.name)])
    assert_finished(run := tmp_path / "moved" / run.name)
    assert newest(run)._current_progress_remaining == 0
    statistics = VecNormalize.load(run / ENV / "vecnormalize.pkl", make_vec_env(ENV)).obs_rms
    assert round(statistics.count) == 62  # each step, and two resets


def test_a_signal_waits_for_one_update_and_the_rest_are_made_up_later(tmp_path, monkeypatch):
    update = Learner.update

    def signalled(learner, *arguments):
        if learner.optimizers.applied == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return update(learner, *arguments)

    monkeypatch.setattr(Learner, "update", signalled)
    with pytest.raises(SystemExit, match="143"):
        main(["train", *flags(tmp_path, params="train_ratio:12 train_freq:6")])
    model = newest(run_in(tmp_path))
    assert (model.num_timesteps, model._n_updates, model.optimizers.applied) == (18, 2, 2)  # of 4
    main(["train", "--resume", str(run_in(tmp_path))])
    assert newest(run_in(tmp_path)).optimizers.applied == 25


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MISHAP", "raise 45")
        with pytest.raises(RuntimeError):
            main(["train", *flags(tmp_path, "--save-freq", 8)])
    return run_in(tmp_path)


@pytest.mark.parametrize("name", ["agent.zip", "state.json"])
def test_old_checkpoints_are_pruned_and_a_damaged_one_is_passed_over(name, stopped):
    older, newer, _ = sorted((stopped / "checkpoints").iterdir())
    assert (older.name, newer.name) == ("000006", "000007")
    os.truncate(newer / name, 100)
    with pytest.warns(UserWarning, match="Going back to checkpoint 000006"):
        main(["train", "--resume", str(stopped)])
    assert_finished(stopped)
    assert len(list((stopped / "checkpoints").iterdir())) == 2


def test_a_finished_run_stays_as_it_is_unless_its_budget_is_raised(stopped):
    for _ in range(2):
        main(["train", "--resume", str(stopped)])
        assert_finished(stopped)
    main(["train", "--resume", str(stopped), "-n", "80"])
    assert_finished(stopped, steps=80)


def test_a_run_killed_before_its_first_checkpoint_starts_again_but_saved_agents_are_never_replaced(stopped):
    shutil.rmtree(stopped / "checkpoints")
    with pytest.raises(SystemExit, match=r"has no checkpoint.*-i"):
        main(["train", "--resume", str(stopped)])
    for agent in stopped.glob("*.zip"):
        agent.unlink()
    main(["train", "--resume", str(stopped)])
    assert_finished(stopped)


def test_a_stale_checkpoint_never_replaces_a_finished_agent(stopped):
    main(["train", "--resume", str(stopped), "--checkpoint-seconds", "-1"])
    with pytest.raises(SystemExit, match="has finished the run"):
        main(["train", "--resume", str(stopped)])
    assert Dreamer.load(stopped / f"{ENV}.zip").num_timesteps == 60


def test_a_run_begun_from_an_agent_resumes_when_that_agent_is_gone(stopped):
    main(["train", "-i", str(stopped / f"{ENV}.zip"), "-n", "6", "-f", "sequel", "--verbose", "0"])
    shutil.rmtree(stopped)
    main(["train", "--resume", str(run_in(Path("sequel"))), "-n", "16"])
    assert newest(run_in(Path("sequel"))).num_timesteps == 60


def test_faults_of_the_disk_lose_no_replay_and_leave_no_litter(tmp_path, monkeypatch):
    model, checkpoints = tiny(env=make_vec_env(ENV)).learn(12), Checkpoints(tmp_path / "checkpoints")
    checkpoints.save(model, {}, {}, True)

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr("sb3_dreamer.zoo.runs.checkpoints._read_state", fail)
        checkpoints.save(model.learn(2, reset_num_timesteps=False), {}, {}, True)
    assert newest(tmp_path).replay_buffer.size() == 17
    with monkeypatch.context() as patch:
        patch.setattr("sb3_dreamer.zoo.runs.checkpoints.rename_durably", fail)
        with pytest.raises(OSError, match="Input/output"):
            checkpoints.save(model.learn(2, reset_num_timesteps=False), {}, {}, True)
    assert sorted(path.name for path in checkpoints.folder.iterdir()) == ["000001", "000002", "replay"]
    assert newest(tmp_path).num_timesteps == 14

    shutil.rmtree(checkpoints.folder)
    checkpoints.save(model, {}, {}, True)
    np.testing.assert_equal(rows(newest(tmp_path)), rows(model))


def test_what_cannot_be_resumed_is_refused_and_left_as_it_is(stopped):
    def refused(message, folder=stopped, *more):
        before = {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}
        with pytest.raises(SystemExit, match=message):
            main(["train", "--resume", str(folder), *more])
        assert {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()} == before

    refused(f"is none. Name one such as {re.escape(str(stopped))}", stopped.parent)
    refused("has seed=1, not 2", stopped, "--seed", "2")
    refused("has taken 44 steps already", stopped, "-n", "10")
    refused("keeps its settings", stopped, "-params", "gamma:0.5")
    (stopped / "checkpoints" / "000007" / "state.json").write_text('{"format_version": 99}')
    refused("newer release")
    shutil.rmtree(stopped / "checkpoints" / "000007")
    (stopped / "checkpoints" / "000006" / "agent.zip").write_text("")
    refused(r"No checkpoint can be resumed.*agent\.zip is not a whole")


@pytest.mark.parametrize("name", ["released_checkpoint", "released_checkpoint_2"])
def test_a_checkpoint_of_each_format_still_resumes(name):
    """Never write these folders again."""
    run = shutil.copytree(Path(__file__).parent / name, Path("old"))
    main(["train", "--resume", str(run), "-n", "60"])
    model, _ = Checkpoints(run / "checkpoints").load(make_vec_env("Pendulum-v1"))
    stream = rows(model)
    assert (model.num_timesteps, model.optimizers.applied, (~stream["is_first"]).sum()) == (60, 12, 60)
    np.testing.assert_allclose(np.square(stream["observation0"][:, :2]).sum(-1), 1, atol=1e-5)
    assert np.load(run / "evaluations.npz")["timesteps"].tolist() == [20, 40, 60]
