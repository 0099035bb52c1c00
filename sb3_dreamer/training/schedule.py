"""How many updates the collected steps have earned."""

from dataclasses import dataclass


@dataclass
class Ledger:
    """Counts over an agent's whole life, which a new ``learn()`` does not reset."""

    collected_steps: int = 0
    training_steps: int = 0  # those collected once training could begin
    replayed_rows: int = 0
    owed_rows: float = 0.0

    def record_steps(self, steps: int, learning_starts: int, can_sample: bool, train_ratio: float | None) -> int:
        """Count new steps, and give the number that earn updates. Waiting earns none, so no burst follows."""
        self.collected_steps += steps
        earning = min(steps, max(self.collected_steps - learning_starts, 0)) if can_sample else 0
        self.training_steps += earning
        self.owed_rows += earning * (train_ratio or 0)
        return earning

    def take_updates(self, rows_per_update: int) -> int:
        """Give the number of whole updates owed, and carry the rest over."""
        updates, self.owed_rows = divmod(self.owed_rows, rows_per_update)
        return int(updates)
