"""From one recorded episode, in the env's own units, to checked replay rows."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.replay.schema import observation_columns
from sb3_dreamer.spaces.actions import action_codec
from sb3_dreamer.spaces.checks import as_numbers, check_finite, checked_array, entry_name, refuse_any
from sb3_dreamer.spaces.composite import flattened
from sb3_dreamer.spaces.masks import MASKS, checked_masks
from sb3_dreamer.spaces.observations import subspaces

Episode = dict[str, np.ndarray]
"""Replay's columns for one episode of T steps, each (T + 1, ...)."""

KEYS = ("observations", "actions", "rewards", "terminations", "truncations")
_ROUNDING = 1e-6  # relative; a float64 action at its bound may lie just past the float32 one


def episode_rows(
    observations: Mapping[str, np.ndarray], actions: np.ndarray, rewards: np.ndarray, terminated: bool
) -> Episode:
    """Lay out T + 1 observations, by column, and T stored actions and rewards as arrivals."""
    row = np.arange(len(rewards) + 1)
    return {
        **observations,
        "action": np.insert(actions, 0, 0, axis=0),
        "reward": np.insert(rewards, 0, 0),
        "is_first": row == 0,
        "is_last": row == row[-1],
        "is_terminal": (row == row[-1]) & terminated,
    }


def checked_episode(episode: Mapping[str, Any], buffer: SequenceReplayBuffer) -> Episode:
    """Convert a dict that has :data:`KEYS`, or say what is wrong with it."""
    if missing := [key for key in KEYS if key not in episode]:
        raise DreamerError(f"It lacks the keys {missing}. Expected {list(KEYS)}, but found {list(episode)[:20]}.")
    rewards = as_numbers("rewards", episode["rewards"])
    if rewards.ndim != 1 or not (steps := len(rewards)):
        raise DreamerError(f"rewards has shape {rewards.shape}. Expected one number a step, and a step or more.")
    check_finite("rewards", rewards)
    terminated, _ = (_ends_with(key, episode[key], steps) for key in ("terminations", "truncations"))
    rows = episode_rows(
        _observations(episode["observations"], steps, buffer.observation_space),
        _stored_actions(episode["actions"], steps, buffer.action_space),
        rewards.astype(np.float32),
        terminated,
    )
    if MASKS in episode and MASKS in buffer.streams.layout:
        masks = checked_masks(MASKS, episode[MASKS], action_codec(buffer.action_space).classes, steps)
        rows[MASKS] = np.insert(masks, steps, False, axis=0)
    return rows


def is_flat(dataset: Mapping[str, Any]) -> bool:
    """Tell D4RL's layout, with all steps of all episodes in one array for each key, from a single episode."""
    return "terminals" in dataset or "next_observations" in dataset


def split_flat(dataset: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Cut D4RL's layout into dicts that have :data:`KEYS`."""
    ends = "terminals" if "terminals" in dataset else "terminations"
    if missing := [key for key in ("observations", "actions", "rewards", ends) if key not in dataset]:
        raise DreamerError(f"The flat dataset lacks the keys {missing}, and has {list(dataset)[:20]}.")
    rewards, actions = as_numbers("rewards", dataset["rewards"]).ravel(), as_numbers("actions", dataset["actions"])
    terminal = as_numbers(ends, dataset[ends]).ravel() != 0
    timeouts = dataset.get("timeouts", dataset.get("truncations", np.zeros(len(rewards))))
    cut = as_numbers("timeouts", timeouts).ravel() != 0
    before = _entries("observations", dataset["observations"])
    after = _entries("next_observations", dataset["next_observations"]) if "next_observations" in dataset else None
    arrays = [rewards, actions, terminal, cut, *before.values(), *(after or {}).values()]
    if len({array.shape[:1] for array in arrays}) > 1 or (after and after.keys() != before.keys()):
        raise DreamerError(f"A flat dataset needs one row a step in each array, not {[a.shape for a in arrays]}.")
    for key in after or ():  # D4RL's qlearning_dataset() leaves the timeouts out
        cut[:-1] |= (after[key][:-1] != before[key][1:]).any(tuple(range(1, before[key].ndim)))  # type: ignore[index]
    for start, stop in pairwise(np.unique([0, *np.flatnonzero(terminal | cut) + 1, len(rewards)])):
        # With no record of where the last step led, it is dropped. A termination is too telling for that.
        if (end := stop if after or terminal[stop - 1] else stop - 1) > start:
            final = after or before
            entries = {key: np.concatenate([before[key][start:end], final[key][stop - 1 : stop]]) for key in before}
            steps = [array[start:end] for array in (actions, rewards, terminal, cut)]
            yield dict(zip(KEYS, [entries.get(None, entries), *steps], strict=True))


def _entries(name: str, given: Any) -> dict[Any, np.ndarray]:
    named = given if isinstance(given, Mapping) else {None: given}
    return {key: as_numbers(entry_name(name, key), values) for key, values in named.items()}


def _observations(given: Any, steps: int, space: spaces.Space) -> dict[str, np.ndarray]:
    entries, columns = subspaces(space), {}
    if not isinstance(space, spaces.Dict):
        given = {None: given}
    elif not isinstance(given, Mapping) or set(given) != set(entries):
        found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"a {type(given).__name__}"
        raise DreamerError(f"observations must be one dict of arrays with the keys {list(entries)}, not {found}.")
    for key, column in observation_columns(space).items():
        name = entry_name("observations", key)
        values = checked_array(name, given[key], entries[key], most_axes=1)
        _require_shape(name, values, (steps + 1, *entries[key].shape), "the reset's, and one for each reward")
        columns[column] = values.astype(entries[key].dtype, copy=False)
    return columns


def _stored_actions(given: Any, steps: int, action_space: Any) -> np.ndarray:
    codec = action_codec(action_space)
    actions = checked_array("actions", flattened("actions", given, action_space), space := codec.space, most_axes=1)
    _require_shape("actions", actions, (steps, *space.shape), "one for each reward")
    if not isinstance(space, spaces.Box):
        return actions.astype(space.dtype)
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    slack = _ROUNDING * np.maximum(np.abs(low), np.abs(high))
    fix = f"That is outside {action_space}. Give them in the env's units, clipped as the env clips them."
    refuse_any("actions", actions, (actions < low - slack) | (actions > high + slack), fix)
    return codec.clipped(codec.from_env(actions))


def _ends_with(name: str, given: Any, steps: int) -> bool:
    flags = as_numbers(name, given)
    _require_shape(name, flags, (steps,), "one for each reward")
    fix = "That is before the last step. Give each episode a dict of its own, or add next_observations."
    refuse_any(name, flags[:-1], flags[:-1] != 0, fix)
    return bool(flags[-1])


def _require_shape(name: str, values: np.ndarray, shape: tuple[int, ...], why: str) -> None:
    if values.shape != shape:
        raise DreamerError(f"{name} has shape {values.shape}. Expected {shape}: {why}.")
