"""What a run keeps as it goes: evaluations, agents and checkpoints. Its logs read as if it had never stopped."""

import argparse
import io
import os
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.backlog import RETRY_SECONDS, Backlog, GrowingFile
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.runtime.interruptions import interruptible, uninterruptible
from sb3_dreamer.zoo.reporting import one_line
from sb3_dreamer.zoo.runs.agents import SavedAgent, agent_file, statistics_of, with_notes
from sb3_dreamer.zoo.runs.checkpoints import Checkpoints
from sb3_dreamer.zoo.runs.evaluation import Evaluator, History
from sb3_dreamer.zoo.runs.folder import RunFolder


@dataclass(frozen=True)
class Progress:
    """What a checkpoint keeps of a run beside its agent, as plain JSON."""

    first_step: int
    last_step: int  # where the budget ends
    seconds: float = 0.0
    log_sizes: dict[str, int] = field(default_factory=dict)  # of the files that only grow, in bytes
    evaluations: dict[str, list[Any]] = field(default_factory=dict)


class Keeper(BaseCallback):
    """The last of a run's callbacks. No fault of the disk stops it.

    :param start: Where the run stands. Whatever a killed run logged after that is dropped
    :param notes: The record, which goes into each saved agent
    :param evaluate: ``None`` for no evaluations
    """

    def __init__(
        self,
        args: argparse.Namespace,
        run: RunFolder,
        start: Progress,
        notes: Mapping[str, bytes],
        checkpoints: Checkpoints,
        evaluate: Evaluator | None,
    ) -> None:
        super().__init__()
        self._args, self._run, self.start, self._notes = args, run, start, notes
        self._checkpoints, self._evaluate, self._ranks = checkpoints, evaluate, Ranks.current()
        self._history, self._times = History(start.evaluations), GrowingFile(run.evaluation_times)
        self.backlog, self.has_begun = Backlog(), False
        self.start_time = time.time_ns() - int(start.seconds * 1e9)  # as if the run had never stopped
        self._best, self._next_checkpoint = -np.inf, np.inf
        if self._ranks.leads and args.resume:
            self._best = self._best_score()
            self._rewind_logs()

    def save_checkpoint(self, keep_previous: bool = True) -> None:
        """Add a checkpoint, if this is a run that has them. All ranks call this together."""
        if (seconds := self._args.checkpoint_seconds) < 0 or not isinstance(self.model, Dreamer):
            return
        self.backlog.retry(at_once=True)
        self._times.flush()
        try:
            sizes = {path.name: path.stat().st_size for path in self._growing_files()}
            now = replace(self.start, seconds=self._seconds(), log_sizes=sizes, evaluations=self._history.arrays)
            with uninterruptible():
                self._checkpoints.save(self.model, asdict(now), self._notes, keep_previous)
        except OSError as error:
            seconds = min(seconds, 3 * RETRY_SECONDS)
            warnings.warn(f"No checkpoint could be written, so the last one stands. {one_line(error)}", stacklevel=1)
        self._next_checkpoint = time.monotonic() + seconds

    def save_agent(self, kind: str, path: Path, **notes: bytes) -> None:
        """Save the agent as it is now. The zoo's own scripts look for its statistics in the run's folder."""
        if self._ranks.leads:
            statistics = {self._run.details / name: content for name, content in statistics_of(self.model).items()}
            self.backlog.write(kind, {path: agent_file(self.model, {**self._notes, **notes}), **statistics})

    def _on_training_start(self) -> None:
        model, start = self.model, self.start
        model.start_time, model._num_timesteps_at_start = self.start_time, start.first_step
        self.has_begun, self._step = True, model.num_timesteps
        self.save_checkpoint()  # so that no agent is ever saved in a folder that cannot be resumed
        is_due = self._step > start.first_step and self._has_passed(self._args.eval_freq, self._step - 1)
        if is_due and self._step not in self._history.arrays["timesteps"]:  # the stop cut it short
            with interruptible():
                self._keep_evaluation()

    def _on_step(self) -> bool:
        before, self._step = self._step, self.model.num_timesteps
        with interruptible():  # also notices a signal whose exception an env has swallowed
            if self._has_passed(self._args.eval_freq, before):
                self._keep_evaluation()
        if is_due := self._has_passed(self._args.save_freq, before):
            self.save_agent("agent of --save-freq", self._run.model(checkpoint=self._step))
        if self._ranks.anyone(is_due or time.monotonic() >= self._next_checkpoint):
            self.save_checkpoint()
        self.backlog.retry()
        return True

    def _has_passed(self, interval: int, before: int) -> bool:
        """Tell whether a multiple of ``interval`` lies after ``before``. As in the zoo, it is rounded to all envs."""
        at_once = self.model.n_envs * self._ranks.size
        steps, first = max(interval // at_once, 1) * at_once, self.start.first_step
        return interval > 0 and (self._step - first) // steps > (before - first) // steps

    def _keep_evaluation(self) -> None:
        if self._evaluate is None:
            return
        scores = self._evaluate(self.model)
        mean = float(scores["results"].mean())
        with uninterruptible():
            if is_best := mean > self._best:
                self._best = mean
                self.save_agent("best agent", self._run.model(best=True), score=repr(mean).encode())
            self._history.add(self._step, scores)
            self.backlog.write("evaluations", self._history.files(self._run.path))
            self._times.write(f"{self._step},{self._seconds():.3f}\n".encode())
        if self._args.verbose:
            spread = f"{mean:.2f} +/- {scores['results'].std():.2f}"
            print(f"Eval num_timesteps={self._step}, episode_reward={spread}{', the best so far' * is_best}")

    def _best_score(self) -> float:
        """Read it from the best agent, which may be later than the checkpoint."""
        with suppress(DreamerError, OSError, ValueError):
            best = SavedAgent.at(self._run.model(best=True))
            if "score" in best.notes:
                return float(best.notes["score"])
            with np.load(self._run.path / "evaluations.npz") as saved:  # format 1 has it only there
                score = float(saved["results"].mean(1).max())
            noted = with_notes(io.BytesIO(best.file.read_bytes()), {"score": repr(score).encode()})
            self.backlog.write("best agent", {best.file: noted})
            return score
        return -np.inf

    def _rewind_logs(self) -> None:
        for path in self._growing_files():
            kept = path.read_bytes()[: self.start.log_sizes.get(path.name, 0)]
            has_torn_header = path != self._run.evaluation_times and kept.count(b"\n") < 2
            os.truncate(path, 0 if has_torn_header else kept.rfind(b"\n") + 1)  # nothing may follow half a line
        if self._history.arrays["timesteps"]:
            self.backlog.write("evaluations", self._history.files(self._run.path))
        else:
            (self._run.path / "evaluations.npz").unlink(missing_ok=True)

    def _growing_files(self) -> list[Path]:
        return [*self._run.path.glob("*.monitor.csv"), *self._run.path.glob(self._run.evaluation_times.name)]

    def _seconds(self) -> float:
        return (time.time_ns() - self.model.start_time) / 1e9
