"""One trial in a process of its own, so that it takes its memory with it and the kernel can kill it alone."""

import argparse
import io
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from contextlib import redirect_stdout, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.backlog import Backlog
from sb3_dreamer.runtime.exits import close_promptly, guarded_console, leave
from sb3_dreamer.runtime.interruptions import deferred_signals, interruptible
from sb3_dreamer.zoo.config.experiment import Experiment
from sb3_dreamer.zoo.config.files import is_game
from sb3_dreamer.zoo.config.secrets import scrubbed
from sb3_dreamer.zoo.registration import register
from sb3_dreamer.zoo.reporting import one_line
from sb3_dreamer.zoo.runs import agents
from sb3_dreamer.zoo.runs.envs import build_envs
from sb3_dreamer.zoo.runs.evaluation import Evaluator, History, metric, metrics
from sb3_dreamer.zoo.runs.logs import open_log
from sb3_dreamer.zoo.runs.record import Record

START_METHOD = "spawn" if sys.platform == "win32" else "forkserver"


def start_trial(args: argparse.Namespace, experiment: Experiment, number: int) -> tuple[Connection, Any]:
    """Start the process, and give the connection to it.

    It sends ``("evaluated", count, value, figures)`` and waits to hear whether to go on. It ends with one of
    ``"finished"``, ``"pruned"``, ``"failed"`` and ``"stopped"``, and a text that says why.
    """
    context: Any = multiprocessing.get_context(START_METHOD)
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])  # so that only the first trial waits for them
    ours, theirs = context.Pipe()
    threads = args.num_threads if args.num_threads > 0 else max(torch.get_num_threads() // args.n_jobs, 1)
    job = CloudpickleWrapper((args, experiment, number, threads, dict(os.environ)))
    (process := context.Process(target=_work, args=(job, theirs))).start()
    theirs.close()
    return ours, process


def _work(job: CloudpickleWrapper, study: Connection) -> None:
    args, experiment, number, threads, variables = job.var
    os.environ.update(variables)  # the fork server has those of the day that it started
    torch.set_num_threads(threads)
    threading.Thread(target=_stop_with_the_study, daemon=True).start()
    trial = _Trial(args, experiment, number, study)
    with deferred_signals(lambda _: leave(1)), guarded_console(scrubbed):
        try:
            with redirect_stdout(sys.stdout if args.verbose > 1 else io.StringIO()):
                outcome = trial.train(), ""
        except KeyboardInterrupt:
            outcome = "stopped", "A signal stopped it."
        except BaseException as error:
            outcome = ("pruned", one_line(error)) if trial.is_to_blame(error) else ("failed", traceback.format_exc())
        with suppress(OSError):  # the study was killed
            study.send((outcome[0], scrubbed(outcome[1])))
        close_promptly(trial.envs, 0)
    leave(0)  # whatever threads the env has left


def _stop_with_the_study() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


class _Trial(BaseCallback):
    """Trains, and as its own last callback evaluates at even intervals."""

    def __init__(self, args: argparse.Namespace, experiment: Experiment, number: int, study: Connection) -> None:
        super().__init__()
        self._args, self._experiment, self._number, self._study = args, experiment, number, study
        self._history, self._best, self._count, self._goes_on = History({}), -math.inf, 0, True
        self.envs: list[VecEnv] = []

    def train(self) -> str:
        """Give ``"finished"`` or ``"pruned"``. A trial that the entry's callback stops is scored where it stopped."""
        args, experiment, seed = self._args, self._experiment, (self._args.seed + self._number) % 2**31
        register()
        set_random_seed(seed)
        with tempfile.TemporaryDirectory() as folder, interruptible():
            options: dict[str, Any] = {"vec_env": args.vec_env, "statistics_file": Path(folder, "statistics.json")}
            self.envs.append(build_envs(experiment, seed, agents.training_indices(experiment), trains=True, **options))
            self.envs.append(build_envs(experiment.in_evaluation(), seed, range(args.n_eval_envs), **options))
            self.model = model = agents.make_agent(experiment, self.envs[0], seed=seed, device=args.device)
        model.set_logger(open_log(Path(), None, args.verbose > 1, {}, 0))
        build = partial(build_envs, experiment, seed, trains=True)
        callbacks = [*agents.users_callbacks(experiment), self]
        agents.learn(model, experiment, experiment.entry["n_timesteps"], build, callback=callbacks)
        if self._goes_on:
            with interruptible():
                self._evaluate(model, args.n_evaluations)
            return "finished"
        return "pruned"

    def is_to_blame(self, error: BaseException) -> bool:
        """Tell whether the trial's settings caused ``error``, by running out of memory or diverging, and not a bug."""
        cause, text = error.__cause__ or error, str(error)
        # PyTorch's CPU allocator raises a plain RuntimeError.
        if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "allocate memory" in text:
            return True
        has_diverged = ("diverged" if isinstance(error, DreamerError) else "to satisfy the constraint") in text
        return has_diverged or (hasattr(self, "model") and not agents.is_finite(self.model))

    def _on_step(self) -> bool:
        count = self.num_timesteps * self._args.n_evaluations // self._experiment.entry["n_timesteps"]
        if self._count < count < self._args.n_evaluations:  # the last one follows the last update
            self._evaluate(self.model, count)
        return self._goes_on

    def _evaluate(self, model: BaseAlgorithm, count: int) -> None:
        args, deterministic = self._args, not is_game(self._experiment.env_id)
        scores = Evaluator(self.envs[1], args.eval_episodes, args.evaluation_seed, deterministic, False)(model)
        if not math.isfinite(value := float(metric(scores, args.maximize).mean())):
            raise DreamerError(f"Its {args.maximize} is {value}, so it has diverged.")
        if args.optimization_log_path:
            folder = Path(args.optimization_log_path, f"trial_{self._number}")
            self._history.add(model.num_timesteps, scores)
            files = self._history.files(folder)
            if value > self._best:
                notes = Record.of(self._experiment, vars(args)).files()
                self._best, files[folder / "best_model.zip"] = value, agents.agent_file(model, notes)
            Backlog().write("trial's log", files)
        figures = {name: float(values.mean()) for name, values in metrics(scores).items()}
        self._study.send(("evaluated", count, value, figures))
        self._count, self._goes_on = count, self._study.recv()
