"""Which windows of replay make the next batch."""

from collections.abc import Callable

import numpy as np

from sb3_dreamer.replay.storage import Contents

Sampler = Callable[[Contents, int, int, np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""Given a window's length and a count, gives that many streams and the number of each window's first row.

At least one stream holds a whole window. A sampler keeps no state of its own: what it needs is a column.
"""


def uniform(contents: Contents, length: int, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw from all windows alike, with replacement."""
    oldest = contents.streams.oldest
    windows = np.maximum(contents.streams.written - oldest - (length - 1), 0)
    ends = windows.cumsum()
    picks = rng.integers(ends[-1], size=count)
    streams = ends.searchsorted(picks, side="right")
    return streams, picks + (oldest - ends + windows)[streams]


def new_rows_first(
    contents: Contents, length: int, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Serve each stretch of new rows once, those that have waited longest first, and fill up uniformly."""
    streams, starts = uniform(contents, length, count, rng)
    queue_start = np.maximum(contents.queue_start, contents.streams.oldest, out=contents.queue_start)
    for index in range(count):
        waiting = contents.streams.written - queue_start
        if waiting[stream := waiting.argmax()] < length:
            break
        streams[index], starts[index] = stream, queue_start[stream]
        queue_start[stream] += length
    return streams, starts
