"""What a run logs beyond the zoo's own."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import HParam, Logger, TensorBoardOutputFormat, configure

from sb3_dreamer.zoo.resolved import flattened, plain


class EvaluationClock(BaseCallback):
    """Appends the agent steps and the seconds of training so far to a file, each time that it is called."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def _on_step(self) -> bool:
        with self._path.open("a") as file:
            file.write(f"{self.num_timesteps},{(time.time_ns() - self.model.start_time) / 1e9:.3f}\n")
        return True


def continued_logger(tensorboard_run: Path, verbose: int) -> Logger:
    """Log to a TensorBoard run that an earlier process began."""
    # TensorBoard reads a run's files in the order of their names. Those of one second are ordered by host and process.
    if any(tensorboard_run.glob(f"events.out.tfevents.{int(time.time()):010d}.*")):
        time.sleep(1)
    return configure(str(tensorboard_run), ["stdout"] * bool(verbose) + ["tensorboard"])


def log_hyperparameters(logger: Logger, settings: Mapping[str, Any]) -> None:
    """Fill TensorBoard's HPARAMS tab, which takes only numbers, booleans and text."""
    values = flattened(plain(settings))
    table = {key: value if isinstance(value, bool | int | float) else str(value) for key, value in values.items()}
    record = HParam(table, {"eval/mean_reward": 0, "rollout/ep_rew_mean": 0})
    for output in logger.output_formats:
        if isinstance(output, TensorBoardOutputFormat):
            output.write({"hparams": record}, {"hparams": ()})
