"""Hindsight goals: replaying a sequence as if a goal that was achieved later had been the desired one."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sb3_dreamer.maths.records import Batch
from sb3_dreamer.replay.buffer import SequenceReplayBuffer, Windows
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.replay.schema import ACHIEVED, DESIRED, observation_columns

GoalReward = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps N achieved goals and N desired ones to their rewards (N,)."""

_SHARE_RELABELED = 0.8  # as in HER
_FARTHEST_GOAL = 256  # rows past the end of a sequence


@dataclass
class GoalEndings:
    """Whether reaching a goal ends an episode, which envs do not state. Real steps show it by their goal's reward.

    The best rewards count as terminal once one has been seen to be, and for as long as none that good has gone on.
    """

    best_ongoing: float = -math.inf
    least_terminal: float = math.inf

    def observe(self, rewards: np.ndarray, is_terminal: np.ndarray) -> None:
        """Take in real steps."""
        self.best_ongoing = float(rewards[~is_terminal].max(initial=self.best_ongoing))
        candidates = np.append(rewards[is_terminal], self.least_terminal)
        self.least_terminal = float(candidates[candidates > self.best_ongoing].min(initial=math.inf))


@dataclass(frozen=True)
class Hindsight:
    """Reads batches in which most sequences have other goals, with the rewards and the endings that follow."""

    reward: GoalReward
    endings: GoalEndings

    def read(
        self, replay: SequenceReplayBuffer, windows: Windows, normalization: Normalization
    ) -> tuple[Batch, Windows]:
        """Give the batch, and its windows with -1 for the rows whose latents must not be written back."""
        rows, columns = replay.read_rows(windows), observation_columns(replay.observation_space)
        achieved, desired = rows[columns[ACHIEVED]], rows[columns[DESIRED]]
        earned = self._rewards(achieved, desired)
        # Where the env has just set another goal, nobody knows which of the two it paid for.
        is_known = ~rows["is_first"]
        is_known[0] = False
        is_known[1:] &= (desired[1:] == desired[:-1]).all(tuple(range(2, desired.ndim)))
        self.endings.observe(earned[is_known], rows["is_terminal"][is_known])

        chosen = replay.rng.random(len(windows.streams)) < _SHARE_RELABELED
        if chosen.any():
            part = {name: rows[name][:, chosen] for name in ("reward", "is_first", "is_last", "is_terminal")}
            streams = windows.streams[chosen]
            goals = replay.streams.read(
                columns[ACHIEVED], streams, _later_rows(replay, streams, windows.rows[:, chosen])
            )
            part[columns[DESIRED]] = goals = goals.astype(desired.dtype)
            self._pay(part, earned[:, chosen], self._rewards(achieved[:, chosen], goals), is_known[:, chosen])
            for name, values in part.items():
                rows[name][:, chosen] = values
        return replay.as_batch(rows, normalization), windows._replace(rows=np.where(chosen, -1, windows.rows))

    def _rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        flat = (goals.reshape(-1, *goals.shape[2:]) for goals in (achieved, desired))
        return self.reward(*flat).reshape(achieved.shape[:2])

    def _pay(self, rows: dict[str, np.ndarray], before: np.ndarray, after: np.ndarray, is_known: np.ndarray) -> None:
        """Change the rewards and the flags (T, B) of rows whose goal's reward goes from ``before`` to ``after``."""
        is_first, is_last, is_terminal = rows["is_first"], rows["is_last"], rows["is_terminal"]
        # An episode that its old goal ended is merely cut short. One that ended otherwise still does.
        is_terminal &= before < self.endings.least_terminal
        is_first[0], is_terminal[0] = True, False  # the stored latent before it holds the old goal
        for row in range(1, len(is_first)):
            is_first[row] |= is_last[row - 1]  # what follows a success is an episode that begins there
            is_terminal[row] = ~is_first[row] & (is_terminal[row] | (after[row] >= self.endings.least_terminal))
            is_last[row] |= is_terminal[row]
        # What the env paid beside the goal's reward, such as the cost of an action, stays.
        rows["reward"] = ~is_first * (after + is_known * (rows["reward"] - before))


def _later_rows(replay: SequenceReplayBuffer, streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Pick a later row of each episode that the sequences (T, B) meet, and give it at all of that episode's rows."""
    length, written = len(rows), replay.streams.written[streams]
    steps = np.arange(length + _FARTHEST_GOAL)[:, None]
    ahead = np.minimum(rows[0] + steps, written - 1)
    is_end = replay.streams.read("is_last", streams, ahead) | (ahead == written - 1) | (steps == steps[-1])
    ends = np.minimum.accumulate(np.where(is_end, steps, len(steps))[::-1])[::-1][:length]
    starts = np.maximum.accumulate(np.where(np.roll(is_end, 1, 0), steps, 0))[:length]
    # A goal within the sequence shows what success looks like. One beyond it is more like the env's own.
    is_near, share = replay.rng.random(rows.shape) < 0.5, replay.rng.random(rows.shape)
    steps_left = np.where(is_near, np.minimum(ends, length - 1), ends) - steps[:length]
    return np.take_along_axis(rows + np.ceil(share * steps_left).astype(np.int64), starts, 0)
