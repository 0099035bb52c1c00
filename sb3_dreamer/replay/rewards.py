"""Giving the steps in replay the rewards of another task."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.replay.schema import observation_columns
from sb3_dreamer.spaces.actions import action_codec
from sb3_dreamer.spaces.checks import as_numbers, check_finite
from sb3_dreamer.spaces.composite import nested
from sb3_dreamer.spaces.observations import Entries


def relabel(replay: SequenceReplayBuffer, function: Callable[[Entries, Any, Entries], Any]) -> None:
    """Replace every reward by ``function(before, actions, after)``, of N steps at a time. If that fails, none."""
    streams, columns = replay.streams, observation_columns(replay.observation_space)
    actions, found = action_codec(replay.action_space), []
    for stream, rows in streams.chunks(streams.oldest + 1, streams.written):
        if len(rows := rows[~streams.read("is_first", stream, rows)]):
            before, after = (
                {key: streams.read(name, stream, at) for key, name in columns.items()} for at in (rows - 1, rows)
            )
            taken = nested(actions.to_env(streams.read("action", stream, rows)), replay.action_space)
            rewards = function(before, taken, after)
            found.append((stream, rows, _checked(rewards, len(rows))))
    if not found:
        raise DreamerError("Replay holds no steps to relabel. Call load_replay_buffer or add_episodes first.")
    for stream, rows, rewards in found:
        streams.write("reward", stream, rows, rewards)
    # The step that led to a stream's oldest row has lost its start. The next step's reward is the nearest there is.
    for stream in np.flatnonzero(streams.written - streams.oldest > 1).tolist():
        if not streams.read("is_first", stream, oldest := streams.oldest[stream]):
            streams.write("reward", stream, oldest, streams.read("reward", stream, oldest + 1))


def _checked(result: Any, count: int) -> np.ndarray:
    name = "What the reward function gave"
    rewards = as_numbers(name, result)
    if rewards.shape not in ((count,), (count, 1)):
        raise DreamerError(f"{name} has shape {rewards.shape}. Return one reward for each of the {count} steps.")
    check_finite(name, rewards)
    return rewards.reshape(count).astype(np.float32)
