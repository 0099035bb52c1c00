"""Reading replay in the env's own units, with no effect on what training samples."""

from typing import NamedTuple

import numpy as np

from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.spaces.observations import Entries


class Episode(NamedTuple):
    """The first T steps of a real episode."""

    observations: Entries  # (T + 1, ...)
    actions: np.ndarray  # (T, ...)
    rewards: np.ndarray  # (T,)
    terminated: bool  # by the last of these steps


def rows_where(replay: SequenceReplayBuffer, flag: str, value: bool) -> tuple[np.ndarray, np.ndarray]:
    """Give the stream and the number of each row whose ``flag`` has ``value``, in that order."""
    streams, found = replay.streams, []
    for stream, (oldest, written) in enumerate(zip(streams.oldest, streams.written, strict=True)):
        rows = np.arange(oldest, written)
        found.append(rows[streams.read(flag, stream, rows) == value])
    return np.repeat(np.arange(len(found)), [len(rows) for rows in found]), np.concatenate(found)


def read_rows(replay: SequenceReplayBuffer, streams: np.ndarray | int, rows: np.ndarray) -> tuple[Entries, np.ndarray]:
    """Give the observations of some rows, and the actions that led to them."""
    entries = {key: replay.streams.read(name, streams, rows) for key, name in replay._columns.items()}
    return entries, replay._actions.to_env(replay.streams.read("action", streams, rows))


def episode_starts(replay: SequenceReplayBuffer) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the stream, the first row and the steps so far of each episode whose start replay still holds."""
    streams, starts = rows_where(replay, "is_first", True)
    stops = np.where(np.diff(streams, append=-1) == 0, np.roll(starts, -1), replay.streams.written[streams])
    return streams, starts, stops - starts - 1


def latest_episodes(replay: SequenceReplayBuffer, count: int, most_steps: int) -> list[Episode]:
    """Give the starts of up to ``count`` episodes, newest first. Those still short of ``most_steps`` come last."""
    streams, starts, lengths = episode_starts(replay)
    steps = np.minimum(lengths, most_steps)
    is_partial = (steps < most_steps) & ~replay.streams.read("is_last", streams, starts + steps)
    episodes = []
    for index in np.lexsort((replay.streams.written[streams] - starts, is_partial))[:count]:
        stream, rows = streams[index], starts[index] + np.arange(steps[index] + 1)
        observations, actions = read_rows(replay, stream, rows)
        rewards, terminals = (replay.streams.read(name, stream, rows) for name in ("reward", "is_terminal"))
        episodes.append(Episode(observations, actions[1:], rewards[1:], bool(terminals[-1])))
    return episodes
