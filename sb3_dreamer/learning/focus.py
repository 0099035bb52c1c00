"""Spending more of training on the sequences that matter most.

A sequence is judged by what came just before it. If its own outcomes had a say, the model would learn false averages.
"""

from collections.abc import Callable

import numpy as np

from sb3_dreamer.replay.buffer import SequenceReplayBuffer, Windows
from sb3_dreamer.replay.samplers import new_rows_first, uniform
from sb3_dreamer.replay.schema import LATENT

_CANDIDATES_PER_WINDOW = 16
_NEAR = 5.0  # a cost in the networks' units


def promising_windows(
    replay: SequenceReplayBuffer, count: int, fraction: float, promise: Callable[[np.ndarray], np.ndarray]
) -> Windows:
    """Choose windows, a ``fraction`` of them for the promise of the state that they start from.

    An agent with a poor habit fills replay with it. What it did better, by chance, would be too rare to learn from.
    A received reward would be a cheaper guide, but may show luck that lasts and that the model cannot see.

    :param promise: Judges replay's latents (N, latent_size), giving (N,)
    """
    was_new = replay.first_new_rows()
    streams, rows = replay.choose(count)
    first_new = replay.first_new_rows()
    is_queued = (was_new[streams] <= rows[0]) & (rows[0] < first_new[streams])
    if not len(replaced := np.flatnonzero(~is_queued)[::-1][: round(fraction * count)]):
        return Windows(streams, rows)
    has_queue = replay.sampler is new_rows_first
    found = replay.choose(_CANDIDATES_PER_WINDOW * len(replaced), uniform if has_queue else None)
    # Rows that still wait in the queue are the only fair test of the model's heads.
    waits = has_queue & (found.rows[-1] >= first_new[found.streams])
    best = np.lexsort([-promise(replay.streams.read(LATENT, found.streams, found.rows[0] - 1)), waits])[: len(replaced)]
    streams[replaced], rows[:, replaced] = found.streams[best], found.rows[:, best]
    return Windows(streams, rows)


def near_windows(replay: SequenceReplayBuffer, count: int, scaled: Callable[[np.ndarray], np.ndarray]) -> Windows:
    """Choose windows, with a weight that falls as the square of the cost before them once that is large.

    Where costs run away (see runaway.py), the networks would otherwise spend themselves on the far states.

    :param scaled: Turns replay's rewards into the networks' units
    """
    streams, rows = replay.choose(_CANDIDATES_PER_WINDOW * count)
    before = np.maximum(rows[0] - 1, replay.streams.oldest[streams])
    cost = -scaled(replay.streams.read("reward", streams, before))
    is_start = replay.streams.read("is_first", streams, np.stack([before, rows[0]])).any(0)
    distance = np.where(is_start, 1, np.maximum(1, cost / _NEAR))
    # The winners of a race of exponential times are a weighted sample without replacement.
    chosen = np.argsort(np.sqrt(replay.rng.exponential(size=len(distance))) * distance)[:count]
    return Windows(streams[chosen], rows[:, chosen])
