"""Spending more of training on the sequences that matter most.

A sequence is judged by the reward just before it. None within it has a say, so the model's averages stay true.
"""

from collections.abc import Callable

import numpy as np

from sb3_dreamer.replay.buffer import SequenceReplayBuffer, Windows
from sb3_dreamer.replay.samplers import uniform

_CANDIDATES_PER_WINDOW = 16
_NEAR = 5.0  # a cost in the networks' units


def rewarding_windows(replay: SequenceReplayBuffer, count: int, fraction: float) -> Windows:
    """Choose windows, a ``fraction`` of them for following the highest rewards, but drop none of the online queue's.

    An agent with a poor habit fills replay with it. What it did better, by chance, would be too rare to learn from.
    """
    first_new = replay.first_new_rows()
    streams, rows = replay.choose(count)
    is_queued = (first_new[streams] <= rows[0]) & (rows[0] < replay.first_new_rows()[streams])
    replaced = np.flatnonzero(~is_queued)[::-1][: round(fraction * count)]
    if len(replaced):
        candidates = replay.choose(_CANDIDATES_PER_WINDOW * len(replaced), uniform)
        reward, is_start = _before(replay, candidates)
        best = np.argsort(np.where(is_start, np.inf, -reward), kind="stable")[: len(replaced)]
        streams[replaced], rows[:, replaced] = candidates.streams[best], candidates.rows[:, best]
    return Windows(streams, rows)


def near_windows(replay: SequenceReplayBuffer, count: int, scaled: Callable[[np.ndarray], np.ndarray]) -> Windows:
    """Choose windows, with a weight that falls as the square of the cost before them once that is large.

    Where costs run away (see runaway.py), the networks would otherwise spend themselves on the far states.

    :param scaled: Turns replay's rewards into the networks' units
    """
    streams, rows = candidates = replay.choose(_CANDIDATES_PER_WINDOW * count)
    reward, is_start = _before(replay, candidates)
    distance = np.where(is_start, 1, np.maximum(1, -scaled(reward) / _NEAR))
    # The winners of a race of exponential times are a weighted sample without replacement.
    chosen = np.argsort(np.sqrt(replay.rng.exponential(size=len(distance))) * distance)[:count]
    return Windows(streams[chosen], rows[:, chosen])


def _before(replay: SequenceReplayBuffer, windows: Windows) -> tuple[np.ndarray, np.ndarray]:
    """Give the reward (B,) before each window, and whether an episode starts there, so that it says nothing."""
    streams, first = windows.streams, windows.rows[0]
    before = np.maximum(first - 1, replay.streams.oldest[streams])
    is_start = replay.streams.read("is_first", streams, np.stack([before, first])).any(0)
    return replay.streams.read("reward", streams, before), is_start
