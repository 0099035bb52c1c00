"""What a checkpoint keeps of a run beside its agent, so that the run's logs read as if it had never stopped."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.logger import TensorBoardOutputFormat
from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[attr-defined]

from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.files.atomic import replacing
from sb3_dreamer.runtime.interruptions import interruptible

_MONITORS, _TIMES = "*.monitor.csv", "evaluation_times.csv"
# The arrays of evaluations.npz, and the attributes in which EvalCallback keeps them.
_EVALUATIONS = {
    "timesteps": "evaluations_timesteps",
    "results": "evaluations_results",
    "ep_lengths": "evaluations_length",
    "successes": "evaluations_successes",
}


@dataclass(frozen=True)
class RunState:
    """Plain JSON."""

    first_step: int
    last_step: int  # where the budget ends
    seconds: float = 0.0
    log_sizes: dict[str, int] = field(default_factory=dict)  # of the files that only grow, in bytes
    evaluations: dict[str, list[Any]] = field(default_factory=dict)

    def advanced(self, model: BaseAlgorithm, callbacks: list[BaseCallback], folder: Path) -> Self:
        """Give the present state of the run that began at this one."""
        evaluations = {}
        if (evaluation := _evaluation(callbacks)) is not None:
            lists = {name: values for name, held in _EVALUATIONS.items() if (values := getattr(evaluation, held))}
            whole = min(map(len, lists.values()), default=0)  # a signal may have come between two appends
            evaluations = {name: np.array(values[:whole]).tolist() for name, values in lists.items() if whole}
        sizes = {path.name: path.stat().st_size for path in (*folder.glob(_MONITORS), *folder.glob(_TIMES))}
        seconds = (time.time_ns() - model.start_time) / 1e9
        return replace(self, seconds=seconds, log_sizes=sizes, evaluations=evaluations)

    def rewind_monitors(self, folder: Path) -> None:
        """Drop the episodes that a killed run logged after this state."""
        self._truncate(folder.glob(_MONITORS))

    def rewind_evaluations(self, folder: Path) -> None:
        """Drop the evaluations that a killed run logged after this state."""
        self._truncate(folder.glob(_TIMES))
        if self.evaluations:
            with replacing(folder / "evaluations.npz") as file:
                np.savez(file, **self.evaluations)  # type: ignore[arg-type]
        else:
            (folder / "evaluations.npz").unlink(missing_ok=True)

    def restore(self, model: Dreamer, callbacks: list[BaseCallback]) -> None:
        """Set the clocks and the callbacks of a ``learn()`` that has just begun."""
        assert model.env is not None
        model.start_time, model._num_timesteps_at_start = time.time_ns() - int(self.seconds * 1e9), self.first_step
        model.env.env_method("set_wrapper_attr", "t_start", time.time() - self.seconds, force=False)  # Monitor's
        for output in model.logger.output_formats:
            if isinstance(output, TensorBoardOutputFormat):  # it hides what was logged from this step on
                start = Event(session_log=SessionLog(status=SessionLog.START))
                output.writer._get_file_writer().add_event(start, model.num_timesteps + 1)
        for callback in callbacks:
            callback.n_calls = (model.num_timesteps - self.first_step) // model._all_envs
        if (evaluation := _evaluation(callbacks)) is not None:
            for name, values in self.evaluations.items():
                setattr(evaluation, _EVALUATIONS[name], list(values))
            evaluation.best_mean_reward = float(max(map(np.mean, evaluation.evaluations_results), default=-np.inf))
            is_due = evaluation.n_calls and evaluation.n_calls % evaluation.eval_freq == 0
            if is_due and model.num_timesteps not in evaluation.evaluations_timesteps:  # the stop cut it short
                evaluation.n_calls -= 1
                with interruptible():
                    evaluation.on_step()

    def _truncate(self, paths: Iterable[Path]) -> None:
        for path in paths:
            os.truncate(path, min(self.log_sizes.get(path.name, 0), path.stat().st_size))


def _evaluation(callbacks: list[BaseCallback]) -> EvalCallback | None:
    """Find the zoo's, which comes after any of the user's."""
    return next((callback for callback in reversed(callbacks) if isinstance(callback, EvalCallback)), None)
