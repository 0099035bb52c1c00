"""A run's log: on the console, in TensorBoard and in Weights & Biases."""

import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import stable_baselines3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import HParam, HumanOutputFormat, KVWriter, Logger, TensorBoardOutputFormat
from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[attr-defined]

from sb3_dreamer.files.backlog import GrowingFile
from sb3_dreamer.runtime.stopwatch import Stopwatch
from sb3_dreamer.zoo.config.resolved import flattened, plain
from sb3_dreamer.zoo.config.secrets import scrubbed
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.runs.record import Record

_FIRST_ESTIMATE, _BETWEEN_ESTIMATES = 10, 60  # seconds


def open_log(folder: Path, board: Path | None, verbose: int, settings: Mapping[str, Any], step: int) -> Logger:
    """Begin a log, or go on with one from ``step``. TensorBoard then hides what a killed run logged after that."""
    outputs: list[KVWriter] = [HumanOutputFormat(sys.stdout)] if verbose else []
    if board is None:
        return Logger(str(folder), outputs)
    # TensorBoard reads a run's files in the order of their names. Those of one second are ordered by host and process.
    if any(board.glob(f"events.out.tfevents.{int(time.time()):010d}.*")):
        time.sleep(1)
    is_new, output = not any(board.glob("events.*")), TensorBoardOutputFormat(str(board))
    writer: Any = output.writer._get_file_writer()
    # Its writing thread would die of a full disk, and take training with it.
    events = writer.event_writer
    events._async_writer._writer._writer = GrowingFile(Path(events._file_name))
    if is_new:
        values = flattened(plain(settings))  # the HPARAMS tab takes only numbers, booleans and text
        table = {key: value if isinstance(value, int | float) else str(value) for key, value in values.items()}
        output.write({"hparams": HParam(table, {"eval/mean_reward": 0, "rollout/ep_rew_mean": 0})}, {"hparams": ()})
    else:
        writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step + 1)
    return Logger(str(board), [*outputs, output])


class TimeLeft(BaseCallback):
    """Prints now and then how long the run will take, by its pace since the first update."""

    def _on_training_start(self) -> None:
        self._updates, self._pace, self._due = self.model._n_updates, Stopwatch(), math.inf

    def _on_step(self) -> bool:
        total = self.model._total_timesteps
        if self._due == math.inf and self.model._n_updates > self._updates:
            self._pace.note_training(self.num_timesteps)
            self._due = time.monotonic() + _FIRST_ESTIMATE
        if time.monotonic() >= self._due and (left := self._pace.seconds_left(self.num_timesteps, total)):
            self._due = time.monotonic() + _BETWEEN_ESTIMATES
            print(f"{self.num_timesteps:,} of {total:,} agent steps, about {timedelta(seconds=round(left))} left")
        return True


@contextmanager
def tracked(record: Record) -> Iterator[str]:
    """Send a TensorBoard folder, whose name this gives, to Weights & Biases as RL Zoo does."""
    with blaming("--track needs `pip install wandb`"):
        import wandb

    flags, argv = record.flags, sys.argv
    name = f"{flags['env']}__{flags['algo']}__{flags['seed']}__{int(time.time())}"
    sys.argv = list(map(scrubbed, argv))  # which it uploads
    try:
        with wandb.init(
            name=name,
            project=flags["wandb_project_name"],
            entity=flags["wandb_entity"],
            group=flags["wandb_group"],
            tags=[*flags["wandb_tags"], f"v{stable_baselines3.__version__}"],
            config=plain({**flags, "saved_hyperparams": record.entry}),
            sync_tensorboard=True,
        ):
            yield f"runs/{name}"
    finally:
        sys.argv = argv
