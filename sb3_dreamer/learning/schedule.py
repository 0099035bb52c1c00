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


@dataclass
class Counters:
    """Counts over an agent's whole life, which a new ``learn()`` does not reset."""

    collected_steps: int = 0
    training_steps: int = 0  # those collected once training could begin
    replayed_rows: int = 0
    offline_rows: int = 0  # those that learn_offline replayed
    owed_rows: float = 0.0
    # The rollout under way. A run that stops inside one finishes it later, and so trains when an unbroken run would.
    rollout_steps: int = 0  # of all envs at once, as train_freq counts them
    rollout_episodes: int = 0
    rollout_training_steps: int = 0
    postponed_updates: int = 0  # due: those of pretraining, and those that a signal cut short

    @property
    def train_ratio(self) -> float:
        """The ratio achieved so far."""
        return (self.replayed_rows - self.offline_rows) / max(self.training_steps, 1)

    def random_steps(self, learning_starts: int) -> int:
        """Give the number of random steps in the agent's life. One that has learned offline needs none."""
        return 0 if self.offline_rows else learning_starts

    def record_step(self, steps: int, episodes: int, settings: RunSettings, can_sample: bool) -> None:
        """Count one step of each env. Those spent waiting earn no updates, so no burst follows."""
        self.collected_steps += steps
        past_random = max(self.collected_steps - self.random_steps(settings.learning_starts), 0)
        earning = min(steps, past_random) if can_sample else 0
        if earning and not self.training_steps and (settings.train_ratio or settings.gradient_steps):
            self.postponed_updates += settings.pretraining_updates
        self.training_steps += earning
        self.owed_rows += earning * (settings.train_ratio or 0)
        self.rollout_steps += 1
        self.rollout_episodes += episodes
        self.rollout_training_steps += earning

    def record_updates(self, rows: int, postponed: int) -> None:
        """Count the rows that updates replayed, and the updates that were cut short."""
        self.replayed_rows += rows
        self.postponed_updates += postponed

    def end_rollout(self, settings: RunSettings, can_sample: bool) -> int:
        """Give the number of whole updates owed, and carry the rest over."""
        earning = self.rollout_training_steps
        self.forget_rollout()
        if settings.gradient_steps is None:
            updates, self.owed_rows = divmod(self.owed_rows, settings.batch_size * settings.batch_length)
        else:
            updates = earning if settings.gradient_steps < 0 or not earning else settings.gradient_steps
        updates, self.postponed_updates = updates + self.postponed_updates, 0
        return int(updates) if can_sample else 0  # or else they were earned by replay that has been left behind

    def forget_rollout(self) -> None:
        """Begin a new rollout."""
        self.rollout_steps = self.rollout_episodes = self.rollout_training_steps = 0
