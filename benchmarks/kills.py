"""Draw faults and their moments from a seed, for tiny runs and studies, and check what docs/checkpoints.md promises.

Each command is forked from this process, so that none spends time on imports. Runs checkpoint almost without a pause,
so that many faults land inside a save. It needs Linux.
"""

import gc
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import optuna
import psutil
import torch
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.tables import command_line, markdown, publish
from sb3_dreamer.zoo import cli
from sb3_dreamer.zoo.runs.agents import SavedAgent
from sb3_dreamer.zoo.runs.checkpoints import Checkpoints
from sb3_dreamer.zoo.tuning import trial
from sb3_dreamer.zoo.tuning.storage import open_storage

FAULTS = ("kill", "signal", "failing write", "torn write", "env crash")
LONGEST_WAIT = 60  # seconds, after which a command counts as hanging
STEPS, TRIALS = 48, 2  # a study's trials share the steps
_TINY = "size:tiny batch_size:2 batch_length:4 horizon:2 learning_starts:8 train_ratio:1 compile:False"
_FORK = multiprocessing.get_context("fork")
_steps, _crash = _FORK.RawValue("i"), _FORK.RawValue("i")  # shared with all forks


class Circle(gym.Env):
    """Observes a cosine and a sine, so that a wrong row shows. In training it counts its steps, and crashes on cue."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, trains: bool = True) -> None:
        self._trains, self._angle = trains, 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._angle = self.np_random.uniform(0, 7)
        return np.float32([np.cos(self._angle), np.sin(self._angle)]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self._trains and (kind := _crash.value):
            _crash.value = 0
            [lambda: 1 / 0, sys.exit, lambda: os._exit(70)][kind - 1]()
        _steps.value += self._trains
        self._angle += action[0]
        return np.float32([np.cos(self._angle), np.sin(self._angle)]), float(action[0]), False, False, {}


gym.register("Circle-v0", Circle, max_episode_steps=4, disable_env_checker=True)


class RunJob:
    """One run, with what it had saved before the fault."""

    def __init__(self, logs: Path) -> None:
        self.folder = logs / "dreamer" / "Circle-v0_1"
        flags = f"--env Circle-v0 -n {STEPS} --checkpoint-seconds 0.03 --eval-freq 8 --eval-episodes 1 --save-freq 20"
        self.first = ["-f", str(logs), *f"{flags} --eval-env-kwargs trains:False -params {_TINY}".split()]
        self.again = ["--resume", str(self.folder)]
        self._checkpoints = Checkpoints(self.folder / "checkpoints")
        self._saved_step, self._best, self._lost_rows = 0, -np.inf, 0

    def note_what_is_saved(self) -> None:
        """Look at the folder while the command is frozen."""
        self._saved_step, self._best = self._newest_step(), self._best_score()

    def tear(self, rng: random.Random) -> None:
        """Cut short one of the newest files, as a power cut might."""
        newest, *older = self._checkpoints.all()
        chunks = json.loads((newest / "state.json").read_text())["replay"]["rows"]
        logs = [*self.folder.glob("*.csv"), *self.folder.glob("*.npz"), *self.folder.glob("*/*.yml")]
        replay = [self._checkpoints.folder / "replay" / each["file"] for each in chunks]
        kinds = [logs, replay, older and [*newest.iterdir()]]
        file = rng.choice(sorted(rng.choice([kind for kind in kinds if kind])))
        os.truncate(file, rng.randrange(file.stat().st_size + 1))
        self._lost_rows = sum(each["stops"][0] - each["starts"][0] + 1 for each in chunks if each["file"] == file.name)
        if file.parent == newest:
            self._saved_step = SavedAgent.at(older[0] / "agent.zip").steps

    def check_ending(self, status: int, has_saved: bool) -> None:
        """Status 0 means that the run has finished. A run that could save has lost at most the step under way."""
        assert self._newest_step() >= self._saved_step, "a checkpoint is lost"
        if status == 0 or has_saved:
            reached = SavedAgent.at(self.folder / "Circle-v0.zip").steps
            assert self._newest_step() == reached >= (_steps.value - 1 if status else STEPS)

    def check_result(self, output: str) -> None:
        """The resumed run must look like one that never stopped."""
        resumed_at = int(output.partition("Resuming at ")[2].partition(" ")[0] or 0)
        assert resumed_at >= self._saved_step
        model, _ = self._checkpoints.load(make_vec_env("Circle-v0"))
        streams = model.replay_buffer.streams
        observations, is_first = (
            streams.read(name, 0, np.arange(streams.written[0])) for name in ("observation0", "is_first")
        )
        assert np.allclose(np.square(observations).sum(-1), 1, atol=1e-5), "a row is not a cosine and a sine"
        assert STEPS - self._lost_rows <= (~is_first).sum() <= STEPS
        assert SavedAgent.at(self.folder / "Circle-v0.zip").steps == model.num_timesteps == STEPS
        with np.load(self.folder / "evaluations.npz") as evaluations:
            assert evaluations["timesteps"].tolist() == list(range(8, STEPS + 1, 8))
            assert self._best_score() >= self._best, "the best agent is lost"
        for name, header in (("0.monitor.csv", 2), ("evaluation_times.csv", 0)):
            assert np.isfinite(np.loadtxt(self.folder / name, delimiter=",", skiprows=header)).all()

    def _newest_step(self) -> int:
        return next((SavedAgent.at(path / "agent.zip").steps for path in self._checkpoints.all()), 0)

    def _best_score(self) -> float:
        best = self.folder / "best_model.zip"
        return float(SavedAgent.at(best).notes["score"]) if best.exists() else -np.inf


class StudyJob:
    """One study, with the trials that it had finished before the fault."""

    def __init__(self, logs: Path) -> None:
        self.folder = logs / "dreamer" / "study_Circle-v0"
        flags = f"--env Circle-v0 -optimize -n {STEPS // TRIALS} --max-total-trials {TRIALS} --n-evaluations 3"
        flags += f" --eval-episodes 1 --eval-env-kwargs trains:False -params {_TINY}"
        self.first = self.again = ["-f", str(logs), *flags.split()]
        self._finished: dict[int, float] = {}

    def note_what_is_saved(self) -> None:
        """Look at the study while the command is frozen."""
        self._finished = {each.number: each.value for each in self._trials() if each.state.name == "COMPLETE"}

    def tear(self, rng: random.Random) -> None:
        """Leave part of a record at the journal's end, as a power cut might."""
        with (self.folder / "journal.log").open("r+b") as journal:
            record = rng.choice(journal.readlines())
            journal.write(record[: rng.randrange(len(record))])

    def check_ending(self, status: int, has_saved: bool) -> None:
        """A study that could save has left no trial marked as running."""
        states = [each.state.name for each in self._trials()]
        assert not (has_saved and "RUNNING" in states)
        assert status != 0 or states.count("COMPLETE") + states.count("PRUNED") == TRIALS

    def check_result(self, output: str) -> None:
        """The resumed study has all its trials, and the earlier scores."""
        self.check_ending(0, has_saved=True)
        assert all(self._trials()[number].value == value for number, value in self._finished.items())
        assert (self.folder / "trials.csv").read_text().count("COMPLETE") >= len(self._finished)
        assert (self.folder / "best.yml").exists()

    def _trials(self) -> list[optuna.trial.FrozenTrial]:
        """Read a copy, so that only the command ever mends the journal."""
        copy = shutil.copy(self.folder / "journal.log", self.folder.parent / "copy.log")
        return optuna.load_study(study_name="Circle-v0", storage=open_storage(str(copy))).trials


class Command:
    """``sb3-dreamer train`` in a session of its own. It prints to a pipe, which no limit on files touches."""

    def __init__(self, flags: list[str]) -> None:
        reader, writer = os.pipe()
        self._process = _FORK.Process(target=self._work, args=(flags, writer))
        self._process.start()
        os.close(writer)
        self.pid, self._chunks = self._process.pid, []
        self._listener = threading.Thread(target=self._listen, args=[reader], daemon=True)
        self._listener.start()

    def wait(self) -> tuple[int, str]:
        """Give the status and the output, and require that no process is left."""
        self._process.join(LONGEST_WAIT)
        status, left = self._process.exitcode, survivors(self.pid)
        for process in left:
            process.kill()
        self._listener.join()
        assert status is not None, f"it hangs: {self._chunks}"
        assert not left, f"it has left {left}"
        return status, "".join(self._chunks)

    def _listen(self, reader: int) -> None:
        with open(reader) as pipe:
            self._chunks.append(pipe.read())

    @staticmethod
    def _work(flags: list[str], writer: int) -> None:
        os.setsid()
        sys.stdout = sys.stderr = open(writer, "w", buffering=1)  # noqa: SIM115
        trial.START_METHOD = "fork"
        cli.main(["train", *flags])


def survivors(session: int, patience: float = 20) -> list[psutil.Process]:
    """List the processes of a session that have not ended within ``patience`` seconds."""
    deadline = time.monotonic() + patience
    while True:
        left = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                left += [process] * (os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE)
        if not left or time.monotonic() >= deadline:
            return left
        time.sleep(0.05)


def limit_files(session: int, size: int) -> None:
    """Have every write fail beyond ``size`` bytes of a file. One that crosses that limit is torn."""
    for process in survivors(session, 0):
        with suppress(psutil.Error):
            process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def try_fault(job: RunJob | StudyJob, fault: str, seed: int) -> float:
    """Start the job, let the fault happen, and finish the job. Give the seconds from the fault to the first ending."""
    rng = random.Random(seed)
    _steps.value = _crash.value = 0
    command = Command([*job.first, "--seed", str(seed)])
    moment, deadline = rng.randint(1, STEPS - 8), time.time() + LONGEST_WAIT
    while _steps.value < moment and time.time() < deadline:
        time.sleep(0.002)
    time.sleep(rng.uniform(0, 0.03))
    os.killpg(command.pid, signal.SIGSTOP)
    job.note_what_is_saved()
    has_saved, statuses = False, {-signal.SIGKILL}
    if fault == "signal":
        number = rng.choice([signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
        rng.choice([os.kill, os.killpg])(command.pid, number)
        has_saved, statuses = True, {128 + number}
    elif fault == "env crash":
        _crash.value = rng.randint(1, 3)
        has_saved, statuses = _crash.value < 3 or isinstance(job, StudyJob), {1, 70}
    elif fault == "failing write":
        limit_files(command.pid, rng.choice([0, 100, 2000, 50_000]))
        statuses = {1} if isinstance(job, RunJob) else set()  # a run may end before there is room for its last agent
    else:
        rng.choice([os.kill, os.killpg])(command.pid, signal.SIGKILL)
    began = time.monotonic()
    with suppress(ProcessLookupError):
        os.killpg(command.pid, signal.SIGCONT)
    if fault == "failing write":
        until, deadline = min(_steps.value + rng.randint(1, 16), STEPS - 2), time.monotonic() + 0.5
        while _steps.value < until and time.monotonic() < deadline:
            time.sleep(0.002)
        limit_files(command.pid, resource.RLIM_INFINITY)
    status, output = command.wait()
    seconds = time.monotonic() - began
    try:
        assert status in {0, *statuses}, f"the status is {status}"
        job.check_ending(status, has_saved)
        if fault == "torn write":
            job.tear(rng)
        _crash.value = 0
        status, output = Command(job.again).wait()
        assert status == 0, f"resuming ends with {status}"
        job.check_result(output)
    except Exception as error:
        error.add_note(f"After {fault} with the seed {seed}, in {job.folder}:\n{output[-3000:]}")
        raise
    return seconds


def main() -> None:
    """Run the command."""
    parser = command_line(__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=0)
    options, waits, failures = parser.parse_args(), defaultdict(list), Counter()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    optuna.logging.disable_default_handler()
    with tempfile.TemporaryDirectory() as logs:  # imports all that a run needs
        cli.main(["train", *RunJob(Path(logs)).first, "--verbose", "0"])
    gc.freeze()  # or each fork would copy the pages that a collection touches
    for seed in range(options.first_seed, options.first_seed + options.faults):
        rng, logs = random.Random(f"what {seed}"), tempfile.mkdtemp()
        job, fault, seconds = rng.choice([RunJob, RunJob, StudyJob]), rng.choice(FAULTS), 0.0
        try:
            seconds = try_fault(job(Path(logs)), fault, seed)
            shutil.rmtree(logs)
        except Exception:  # its folder stays
            traceback.print_exc()
            failures[fault] += 1
        waits[job, fault].append(seconds)
        print(f"{seed}: {job.__name__}, {fault}, {seconds:.1f} s", flush=True)
    rows = []
    for fault in FAULTS:
        runs, studies = waits[RunJob, fault], waits[StudyJob, fault]
        rows.append([fault, len(runs), len(studies), failures[fault], f"{max(runs + studies, default=0):.1f} s"])
    header = ["Fault", "Runs", "Studies", "Failed checks", "Longest time until the command ended"]
    publish("kills", markdown(header, rows), options.keep)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
