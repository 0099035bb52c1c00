"""Every way out saves, and a fault of the disk costs the least that it can."""

import ctypes
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import kills
from sb3_dreamer.runtime import exits, interruptions
from sb3_dreamer.zoo.runs.agents import SavedAgent
from tests.zoo.commands import TINY, Clock, forked, refusal, run

RUN = Path("logs/dreamer/Scripted-v0_1")
TRAIN = f"train --env Scripted-v0 -n 60 --eval-episodes 1 --eval-env-kwargs trains:False {TINY}"


class Scripted(Clock):
    """Calls `script[n]` at its nth step in training. Every step of evaluation pays `script["pay"]`."""

    script = {}  # noqa: RUF012

    def __init__(self, trains=True, render_mode=None):
        super().__init__(render_mode=render_mode)
        self.trains, self.total = trains, 0

    def step(self, action):
        self.total += self.trains
        self.script.get(self.total, lambda: None)()
        observation, _, *rest = super().step(action)
        return observation, self.script.get("pay", 0), *rest

    def close(self):
        self.script.get("close", lambda: None)()


gym.register("Scripted-v0", Scripted)


@pytest.fixture(autouse=True)
def script(monkeypatch):
    for module, name in ((interruptions, "PATIENCE"), (exits, "PATIENCE"), (exits, "_TO_CLOSE")):
        monkeypatch.setattr(module, name, 0.5)
    monkeypatch.setattr(Scripted, "script", {})
    return Scripted.script


def steps(file="Scripted-v0.zip"):
    return SavedAgent.at(RUN / file).steps


def send(number):
    return lambda: os.kill(os.getpid(), number)


def deaf():
    while True:
        with suppress(BaseException):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1000)


def stuck_in_c():
    """Locks a mutex twice, which no signal interrupts."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    os.system(f"(sleep 0.2; kill {os.getpid()}) &")
    for _ in range(2):
        libc.pthread_mutex_lock(mutex)


def close_the_pipe():
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.close(reader)
    print("anybody?", flush=True)


@pytest.mark.parametrize(
    ("mishap", "status", "says"),
    [
        (sys.exit, 1, "called sys.exit(None)"),
        (send(signal.SIGINT), 130, "To go on"),
        (send(signal.SIGHUP), 129, "To go on"),
        (send(signal.SIGUSR1), 128 + signal.SIGUSR1, "To go on"),
        (close_the_pipe, 141, ""),
        (deaf, 143, "does not give way"),
        (stuck_in_c, 143, "does not give way"),
    ],
    ids=["sys.exit", "Ctrl-C", "SIGHUP", "SIGUSR1", "pipe", "deaf", "stuck in C"],
)
def test_every_way_out_saves_and_says_what_happened(mishap, status, says, script):
    script[26] = mishap
    ended, output = forked(TRAIN)
    assert (ended, says in output, steps()) == (status, True, 25), output
    script.clear()
    assert "Resuming at 25 of 60" in run(f"train --resume {RUN}")


def test_a_baseline_is_saved_too(script):
    script[26] = send(signal.SIGTERM)
    status, output = forked("train --env Scripted-v0 --algo sac -n 60")
    assert (status, "train -i logs/sac" in output) == (143, True)
    assert SavedAgent.at(Path("logs/sac/Scripted-v0_1/Scripted-v0.zip")).steps == 25


@pytest.mark.parametrize("close", [lambda: time.sleep(1000), deaf, sys.exit], ids=["blocks", "deaf", "sys.exit"])
def test_a_close_that_goes_wrong_cannot_hold_or_fail_a_finished_run(close, script):
    script["close"] = close
    assert (forked(TRAIN)[0], steps()) == (0, 60)


def test_a_signal_after_one_seeds_last_step_still_stops_the_others(script):
    script["close"] = send(signal.SIGTERM)
    assert (forked(f"{TRAIN} -n 4 --seed 1 2")[0], steps(), os.listdir(RUN.parent)) == (143, 4, [RUN.name])


@pytest.mark.parametrize("command", ["evaluate", "enjoy --no-render", "record"])
def test_an_env_that_exits_fails_the_other_commands_too(command, script):
    run(f"{TRAIN} -n 1")
    script[0] = script[1] = lambda: sys.exit(0)
    assert "called sys.exit(0)" in refusal(f"{command} --env Scripted-v0 {'-o here.gif' * (command == 'record')}")


def limit_files(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.parametrize("room", [0, 130], ids=["no room", "torn writes"])
def test_on_a_full_disk_training_goes_on_and_every_file_catches_up(room, script):
    script.update({5: limit_files(room), 45: limit_files(resource.RLIM_INFINITY)})
    assert forked(f"{TRAIN} --save-freq 25 --eval-freq 10 -tb tb --video-freq -1")[0] == 0
    assert (steps(), steps("best_model.zip"), steps("rl_model_50_steps.zip")) == (60, 10, 50)
    evaluated = list(range(10, 61, 10))
    assert np.load(RUN / "evaluations.npz")["timesteps"].tolist() == evaluated
    assert np.loadtxt(RUN / "evaluation_times.csv", delimiter=",")[:, 0].tolist() == evaluated
    assert np.loadtxt(RUN / "0.monitor.csv", delimiter=",", skiprows=2)[:, 1].tolist() == [10] * 6
    board = EventAccumulator("tb/Scripted-v0/Dreamer_1").Reload()
    assert [event.step for event in board.Scalars("eval/mean_reward")] == evaluated


def test_a_run_whose_last_agent_cannot_be_written_does_not_end_with_status_0(script):
    script[30] = limit_files(20_000)
    status, output = forked(TRAIN, lambda: os.environ.update(TMPDIR=os.getcwd()))
    assert (status, "Not all could be written" in output) == (1, True)


def test_the_best_agent_and_a_raised_budget_outlast_a_kill(script):
    run(f"{TRAIN} -n 20 --eval-freq 10")
    script.update({"pay": 9, 15: send(signal.SIGKILL)})
    assert forked(f"train --resume {RUN} -n 50")[0] == -9
    script.clear()
    script["pay"] = 1
    assert "Resuming at 20 of 50" in run(f"train --resume {RUN}")
    assert (steps(), steps("best_model.zip"), SavedAgent.at(RUN / "best_model.zip").notes["score"]) == (50, 30, b"90.0")


@pytest.mark.parametrize("name", ["checkpoints/replay/rows-*", "*/config.yml", "*/run.yml", "best_model.zip", "*.npz"])
def test_a_run_resumes_whichever_file_is_damaged(name):
    run(f"{TRAIN} -n 30 --eval-freq 10 --save-freq 10")
    next(RUN.glob(name)).write_bytes(b"\0" * 50)
    assert forked(f"train --resume {RUN} -n 40")[0] == 0
    assert (steps(), np.load(RUN / "evaluations.npz")["timesteps"].tolist()) == (40, [10, 20, 30, 40])


@pytest.mark.parametrize("name", ["config.yml", "args.yml", "run.yml", "observation_statistics.json"])
def test_a_file_cut_short_after_a_whole_line_changes_nothing_of_the_env(name):
    run(f"{TRAIN} -n 10 --eval-freq 10 --env-kwargs time_limit:4 normalize_steps:5")
    whole = (file := RUN / "Scripted-v0" / name).read_bytes()
    file.write_bytes(b"".join(whole.splitlines(keepends=True)[:2]).removesuffix(b"}"))
    run(f"train --resume {RUN} -n 20")
    assert np.load(RUN / "evaluations.npz")["ep_lengths"].tolist() == [[4], [4]]
    assert file.read_bytes().replace(b": 20\n", b": 10\n") == whole.replace(b": 20\n", b": 10\n")


@pytest.mark.parametrize(("cut", "episodes"), [(b",10,", 2), (b"l,t", 1)], ids=["last line", "header"])
def test_a_torn_log_loses_only_what_was_cut_off(cut, episodes):
    run(f"{TRAIN} -n 20 --eval-freq 10")
    monitor, times = RUN / "0.monitor.csv", RUN / "evaluation_times.csv"
    monitor.write_bytes(monitor.read_bytes()[: monitor.read_bytes().rindex(cut)])
    times.write_bytes(times.read_bytes()[:-3])
    run(f"train --resume {RUN} -n 30")
    assert load_results(RUN)["l"].tolist() == [10] * episodes
    assert np.loadtxt(times, delimiter=",")[:, 0].tolist() == [10, 30]
    assert "dreamer (1 run)" in run("plot -x time")


@pytest.mark.parametrize(("job", "fault"), [(kills.RunJob, "kill"), (kills.StudyJob, "failing write")])
def test_the_benchmark_finds_nothing_wrong_after_a_drawn_fault(job, fault, tmp_path):
    assert kills.try_fault(job(tmp_path), fault, seed=0) < kills.LONGEST_WAIT
