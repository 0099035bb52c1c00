"""How many updates the collected steps have earned."""

from dataclasses import dataclass
from typing import Any

from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_dreamer.config.settings import RunSettings
from sb3_dreamer.config.validation import Number
from sb3_dreamer.errors import DreamerError


def checked_train_freq(train_freq: Any, n_envs: int) -> TrainFreq:
    """Read a number of steps, or a number and a unit."""
    frequency, unit = (
        train_freq if isinstance(train_freq, tuple | list) and len(train_freq) == 2 else (train_freq, "step")
    )
    try:
        unit = TrainFrequencyUnit(unit)
    except ValueError as error:
        raise DreamerError(f"The unit of train_freq must be 'step' or 'episode', not {unit!r}.") from error
    if unit == TrainFrequencyUnit.EPISODE and n_envs > 1:
        raise DreamerError("A train_freq in episodes needs a single env. Give it in steps.")
    return TrainFreq(Number(1, whole=True).check("train_freq", frequency), unit)


def fewest_updates(settings: RunSettings, train_freq: TrainFreq, n_envs: int, steps: int) -> float:
    """Estimate the updates in a run of ``steps``. The length of episodes is unknown, so those rollouts count as one."""
    if settings.gradient_steps is None:
        return steps * (settings.train_ratio or 0) / (settings.batch_size * settings.batch_length)
    rollouts = steps / (train_freq.frequency * n_envs) if train_freq.unit == TrainFrequencyUnit.STEP else 1
    return steps if settings.gradient_steps < 0 else rollouts * settings.gradient_steps


@dataclass
class Ledger:
    """Counts over an agent's whole life, which a new ``learn()`` does not reset."""

    collected_steps: int = 0
    training_steps: int = 0  # those collected once training could begin
    replayed_rows: int = 0
    owed_rows: float = 0.0

    def record_steps(self, steps: int, learning_starts: int, can_sample: bool, train_ratio: float | None) -> None:
        """Count new steps. Those spent waiting earn no updates, so no burst follows."""
        self.collected_steps += steps
        earning = min(steps, max(self.collected_steps - learning_starts, 0)) if can_sample else 0
        self.training_steps += earning
        self.owed_rows += earning * (train_ratio or 0)

    def take_updates(self, rows_per_update: int) -> int:
        """Give the number of whole updates owed, and carry the rest over."""
        updates, self.owed_rows = divmod(self.owed_rows, rows_per_update)
        return int(updates)
