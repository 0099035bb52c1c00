"""One trial in a process of its own, so that it takes its memory with it and the kernel can kill it alone."""

import io
import multiprocessing
import sys
import traceback
from contextlib import redirect_stdout, suppress
from multiprocessing.connection import Connection
from typing import Any

import optuna
import torch
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper

from sb3_dreamer.envs.make import register_env
from sb3_dreamer.zoo.env_building import import_packages
from sb3_dreamer.zoo.manager import DreamerManager
from sb3_dreamer.zoo.registration import register
from sb3_dreamer.zoo.reporting import one_line


def run_trial(manager: DreamerManager, trial: optuna.Trial, threads: int, untrained: int) -> float:
    """Train the manager's experiment and give its last evaluation. A trial that cannot go on is pruned.

    :param untrained: Evaluations to leave unreported. A pruner judges by the best so far, which a lucky one would be
    """
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])  # so that only the first trial waits for imports
    ours, theirs = context.Pipe()
    process = context.Process(target=_work, args=(CloudpickleWrapper(manager), trial.number, threads, theirs))
    process.start()
    theirs.close()
    try:
        while (message := ours.recv())[0] == "evaluated":
            _, value, step = message
            if step > untrained:
                trial.report(value, step)
            ours.send(step > untrained and trial.should_prune())
    except (EOFError, ConnectionError):
        process.join()
        message = "ended", f"Its process died with exit code {process.exitcode}; -9 usually means out of memory."
    except BaseException:
        process.terminate()
        raise
    finally:
        process.join()
        ours.close()
    outcome, detail = message
    if outcome == "finished":
        return detail
    if outcome == "interrupted":
        raise KeyboardInterrupt
    if outcome == "failed":
        raise RuntimeError(f"Trial {trial.number} failed:\n{detail}")
    if detail:
        trial.set_user_attr("ended_by", detail)
    raise optuna.TrialPruned(detail)


class _RemoteTrial:
    """What the zoo's objective uses of a trial, answered by the study's process."""

    def __init__(self, number: int, study: Connection) -> None:
        self.number, self._study = number, study

    def report(self, value: float, step: int) -> None:
        self._study.send(("evaluated", value, step))

    def should_prune(self) -> bool:
        return self._study.recv()


def _work(wrapped: CloudpickleWrapper, number: int, threads: int, study: Connection) -> None:
    message: tuple[str, Any]
    try:
        message = "finished", _train(wrapped.var, _RemoteTrial(number, study), threads)
    except optuna.TrialPruned as pruned:  # the zoo also prunes for a ValueError, which is how agents diverge
        message = "ended", one_line(pruned.__cause__) if pruned.__cause__ else ""
    except KeyboardInterrupt:
        message = "interrupted", None
    except Exception as error:
        message = ("ended", one_line(error)) if _is_out_of_memory(error) else ("failed", traceback.format_exc())
    with suppress(ConnectionError):  # the study was killed
        study.send(message)


def _train(manager: DreamerManager, trial: Any, threads: int) -> float:
    register()
    HYPERPARAMS_SAMPLER[manager.algo] = lambda *_: {}  # the sampled settings are in the experiment already
    import_packages(manager.args.gym_packages)
    register_env(manager.experiment.env_id)
    torch.set_num_threads(threads)
    set_random_seed((manager.seed + trial.number) % 2**32)
    with redirect_stdout(sys.stdout if manager.verbose > 1 else io.StringIO()):
        manager.prepare_arguments().close()
        return manager.objective(trial)


def _is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
