"""Replay's latest steps, with their places in their episodes."""

from typing import NamedTuple

import numpy as np

from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.runtime.distributed import Ranks

_MOST_ROWS = 200_000  # every one of them counts, since a rare reward may be the whole task
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Steps(NamedTuple):
    """Each stream's steps in order, (n,)."""

    stream: np.ndarray
    row: np.ndarray
    number: np.ndarray  # within its episode, from 1, or 0 in an episode whose start is gone
    reward: np.ndarray
    is_last: np.ndarray
    is_terminal: np.ndarray


def latest_steps(replay: SequenceReplayBuffer) -> Steps:
    """Read them. An episode's first row is no step."""
    streams, found = replay.streams, []
    for stream, (oldest, written) in enumerate(zip(streams.oldest, streams.written, strict=True)):
        rows = np.arange(max(oldest, written - _MOST_ROWS // replay.n_envs), written)
        is_first, *columns = (
            streams.read(name, stream, rows) for name in ("is_first", "reward", "is_last", "is_terminal")
        )
        start = np.maximum.accumulate(np.where(is_first, rows, -1))
        number = np.where(start < 0, 0, rows - start)
        found.append([column[~is_first] for column in (np.full_like(rows, stream), rows, number, *columns)])
    return Steps(*map(np.concatenate, zip(*found, strict=True)))


def of_all(ranks: Ranks, *columns: np.ndarray) -> list[np.ndarray]:
    """Join each column to those of the other ranks."""
    return [np.concatenate(shares) for shares in zip(*ranks.collect_in_update(columns), strict=True)]


def spread(total: int, count: int) -> np.ndarray:
    """Pick at most ``count`` of ``total`` rows, in step with no episode length."""
    return np.arange(total) if total <= count else (np.arange(count) * _GOLDEN_RATIO % 1 * total).astype(np.int64)
