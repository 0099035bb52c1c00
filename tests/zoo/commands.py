"""Ways to run the commands, and envs for them to run on: `--gym-packages tests.zoo.commands`."""

import io
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch
import yaml
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.kills import survivors
from sb3_dreamer.zoo.cli import main
from sb3_dreamer.zoo.tuning import trial
from sb3_dreamer.zoo.tuning.storage import open_storage

ROOT = Path(__file__).parents[2]
TINY = "-params size:tiny learning_starts:20 batch_length:6 batch_size:4 train_ratio:6"
CLOCK = "--gym-packages tests.zoo.commands --env Clock-v0"


def run(command):
    """Run `sb3-dreamer COMMAND` in this process, and give what it printed."""
    with redirect_stdout(output := io.StringIO()):
        main(shlex.split(command))
    return output.getvalue()


def start(command, program=("-c", "from sb3_dreamer.zoo.cli import main; main()"), **variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, *program, *shlex.split(command)],
        env={**os.environ, "PYTHONPATH": path, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore Ctrl-C
    )


def forked(command, prepare=lambda: None):
    """Run a command in a copy of this process, which need not import anything. Give its status and all it printed."""

    def work():
        os.setsid()
        with open("printed", "w") as file:
            for number in (1, 2):
                os.dup2(file.fileno(), number)
        sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1) for number in (1, 2))
        trial.START_METHOD = "fork"  # the fork server belongs to the original
        prepare()
        main(shlex.split(command))

    (process := multiprocessing.get_context("fork").Process(target=work)).start()
    process.join(120)
    status, left = process.exitcode, survivors(process.pid)
    for each in left:
        each.kill()
    assert left == []
    printed = Path("printed").read_text()
    os.remove("printed")
    return status, printed


def finish(process):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return output


def refusal(command):
    """Give the one line with which a command refuses, having left nothing behind."""
    before = sorted(Path().rglob("*"))
    with pytest.raises(SystemExit) as stop:
        run(command)
    assert "\n" not in stop.value.code
    assert sorted(Path().rglob("*")) == before
    return stop.value.code


def dry_run(flags):
    return next(iter(yaml.safe_load(run(f"train --dry-run {flags}")).values()))


class Clock(gym.Env):
    """Pays `pay` times the action at each of `length` steps, and draws the step's number as its brightness."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    dt = 0.05

    def __init__(self, length=10, pay=1.0, render_mode=None, api_key=None):
        if api_key not in (None, "hunter2"):
            raise ValueError(f"The server refuses {api_key}.")
        self.observation_space = gym.spaces.Box(0, 1000, (1,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (1,), np.float32)
        self.length, self.pay, self.render_mode = length, pay, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, self.steps, np.float32), self.pay * float(action[0]), False, self.steps == self.length, {}

    def render(self):
        return np.full((31, 45, 3), self.steps * 5 % 256, np.uint8)


class Mishap(BaseCallback):
    """Ends a trial in the way that its horizon selects."""

    def _on_step(self):
        if self.model.horizon == 101:
            torch.empty(2**60, dtype=torch.uint8)
        if self.model.horizon == 102:
            os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does when memory runs out
        if self.model.horizon == 103:
            raise ValueError("a bug")
        if self.model.horizon == 105:
            os.kill(os.getppid(), int(os.environ["SIGNAL"]))  # to the study alone
            time.sleep(1000)
        if self.model.horizon == 106 and self.n_calls == 1:  # as the dashboard's button does
            storage = open_storage("logs/dreamer/study_Clock-v0/journal.log")
            optuna.load_study(study_name="Clock-v0", storage=storage).tell(0, state=optuna.trial.TrialState.FAIL)
        if self.model.horizon == 104:
            os.killpg(0, signal.SIGINT)  # Ctrl-C; only for a command from forked(), which has its own process group
        return True


gym.register("Clock-v0", Clock)
