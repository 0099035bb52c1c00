"""Adding recorded episodes to replay: all of them, or none."""

import math
import warnings
from typing import Any

import numpy as np

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.replay.recorded.episodes import Episode
from sb3_dreamer.replay.recorded.sources import episodes_in
from sb3_dreamer.replay.storage import Contents

_FEWEST_SEQUENCES_DEALT = 16  # to a stream at a time: rows in a stream shorter than one sequence are never sampled


def read_episodes(source: Any, buffer: SequenceReplayBuffer, shares: int) -> list[Episode]:
    """Read all episodes of ``source``, and check that they suit ``buffer`` and fit into it. Nothing is changed.

    :param shares: Ranks that share the agent's ``buffer_size``
    """
    episodes = list(episodes_in(source, buffer))
    if not episodes:
        raise DreamerError("There are no episodes to add. Give at least one, of at least one step.")
    streams, lengths = buffer.streams, _lengths(episodes)
    held = streams.written - streams.oldest
    added = np.bincount(_deal(lengths, buffer, streams.capacity), lengths, buffer.n_envs)
    if (held + added).max() > streams.capacity:
        enough = int((held + np.bincount(_deal(lengths, buffer, math.inf), lengths, buffer.n_envs)).max())
        fix = f"Make or load the agent with buffer_size={enough * buffer.n_envs * shares} to keep everything."
        if added.max() > streams.capacity:
            raise DreamerError(
                f"The episodes take {sum(lengths):,} rows and do not fit, so none was added: replay has "
                f"{streams.capacity:,} rows for each of {buffer.n_envs} env(s), and an episode is not split. {fix}"
            )
        evicted = int(np.maximum(held + added - streams.capacity, 0).sum())
        warnings.warn(f"Replay is full, so the episodes replace its {evicted:,} oldest rows. {fix}", stacklevel=3)
    return episodes


def write_episodes(episodes: list[Episode], buffer: SequenceReplayBuffer) -> None:
    """Append what :func:`read_episodes` gave to a buffer that has no episode under way."""
    streams, lengths = buffer.streams, _lengths(episodes)
    targets = _deal(lengths, buffer, streams.capacity)
    # A full disk must not leave half of them.
    streams.claim(int((streams.written + np.bincount(targets, lengths, buffer.n_envs)).max()))
    for stream, episode in zip(targets, episodes, strict=True):
        streams.extend(stream, episode)
    # The online queue is for fresh experience. It would serve a dataset in order, ahead of all that follows.
    buffer.contents = Contents(streams, streams.written.copy(), None)


def _lengths(episodes: list[Episode]) -> list[int]:
    return [len(episode["reward"]) for episode in episodes]


def _deal(lengths: list[int], buffer: SequenceReplayBuffer, capacity: float) -> list[int]:
    """Choose each episode's stream: stretches of whole episodes go to whichever holds the fewest rows."""
    held = buffer.streams.written - buffer.streams.oldest
    fewest, remaining = _FEWEST_SEQUENCES_DEALT * buffer.batch_length, sum(lengths)
    stream, stretch, targets = int(held.argmin()), 0, []
    for length in lengths:
        if min(stretch, remaining) >= fewest or held[stream] + length > capacity:
            stream, stretch = int(held.argmin()), 0
        targets.append(stream)
        held[stream] += length
        stretch, remaining = stretch + length, remaining - length
    return targets
