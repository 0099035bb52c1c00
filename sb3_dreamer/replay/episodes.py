"""From one recorded episode, in the env's own units, to checked replay rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.spaces.actions import action_codec
from sb3_dreamer.spaces.discrete import classes_and_starts
from sb3_dreamer.spaces.observations import is_image, subspaces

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


def observation_columns(buffer: SequenceReplayBuffer) -> dict[Any, str]:
    """Name the column of each observation entry."""
    return {key: f"observation{index}" for index, key in enumerate(subspaces(buffer.observation_space))}


def shapes_taken(space: Any) -> list[tuple[int, ...]]:
    """List an entry's own shape and, for an image that SB3 may have transposed, the env's."""
    shape = space.shape
    return [shape, (*shape[1:], shape[0])] if is_image(space) and len(shape) == 3 else [shape]


def checked_episode(episode: Mapping[str, Any], buffer: SequenceReplayBuffer) -> Episode:
    """Convert a dict that has :data:`KEYS`, or say what is wrong with it."""
    if missing := [key for key in KEYS if key not in episode]:
        raise DreamerError(f"It lacks the keys {missing}. Expected {list(KEYS)}, but found {list(episode)[:20]}.")
    rewards = _numbers("rewards", episode["rewards"])
    if rewards.ndim != 1 or not (steps := len(rewards)):
        raise DreamerError(f"Its rewards have shape {rewards.shape}. Expected one number a step, and a step or more.")
    terminated, _ = (_ends_with(key, episode[key], steps) for key in ("terminations", "truncations"))
    return episode_rows(
        _observations(episode["observations"], steps, buffer),
        _stored_actions(episode["actions"], steps, buffer.action_space),
        _cast("rewards", rewards, np.dtype(np.float32)),
        terminated,
    )


def _observations(given: Any, steps: int, buffer: SequenceReplayBuffer) -> dict[str, np.ndarray]:
    entries, columns = subspaces(buffer.observation_space), {}
    if not isinstance(buffer.observation_space, spaces.Dict):
        given = {None: given}
    elif not isinstance(given, Mapping) or set(given) != set(entries):
        found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"a {type(given).__name__}"
        raise DreamerError(f"Its observations must be one dict of arrays with the keys {list(entries)}, not {found}.")
    for key, column in observation_columns(buffer).items():
        name, space = "observations" if key is None else f"observations[{key!r}]", entries[key]
        values = _numbers(name, given[key])
        _require_shape(name, values, steps + 1, shapes_taken(space), "the reset's, and one for each reward")
        if values.shape[1:] != space.shape:
            values = np.moveaxis(values, -1, 1)
        if not isinstance(space, spaces.Box):
            _require_within(name, values, space)
        columns[column] = _cast(name, values, buffer.streams.layout[column][1])
    return columns


def _stored_actions(given: Any, steps: int, space: Any) -> np.ndarray:
    actions = _numbers("actions", given)
    _require_shape("actions", actions, steps, [space.shape], "one for each reward")
    _require_within("actions", actions, space)
    if isinstance(space, spaces.Box):
        return action_codec(space).from_env(actions).clip(-1, 1)
    return _cast("actions", actions, space.dtype)


def _ends_with(name: str, given: Any, steps: int) -> bool:
    flags = _numbers(name, given)
    _require_shape(name, flags, steps, [()], "one for each reward")
    if flags[:-1].any():
        raise DreamerError(
            f"Its {name} are true at index {flags.nonzero()[0][0]}, before the last step. Give each episode a dict of "
            "its own, with its final observation."
        )
    return bool(flags[-1])


def _numbers(name: str, given: Any) -> np.ndarray:
    try:
        values = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DreamerError(f"Its {name} make no array ({error}). Give one NumPy array, time first.") from error
    if values.dtype.kind not in "biuf":
        raise DreamerError(
            f"Its {name} are a {type(given).__name__} that holds other things than numbers. Give one NumPy array."
        )
    if values.dtype.kind == "f":
        _refuse_any(name, values, ~np.isfinite(values), "Remove the episode, or repair it.")
    return values


def _require_shape(name: str, values: np.ndarray, count: int, shapes: list[tuple[int, ...]], why: str) -> None:
    expected = list(dict.fromkeys((count, *shape) for shape in shapes))
    if values.shape not in expected:
        raise DreamerError(f"Its {name} have shape {values.shape}. Expected {' or '.join(map(str, expected))}: {why}.")


def _require_within(name: str, values: np.ndarray, space: Any) -> None:
    if isinstance(space, spaces.Box):
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        slack = _ROUNDING * np.maximum(np.abs(low), np.abs(high))
        low, high, fix = low - slack, high + slack, "Give them in the env's units, clipped as the env clips them."
    else:
        classes, low = (part.reshape(space.shape) for part in classes_and_starts(space))
        high, fix = low + classes - 1, "Give them as the env has them."
    _refuse_any(name, values, (values < low) | (values > high), f"That is outside {space}. {fix}")


def _cast(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert to a column's type, which may round floats but must change no whole number."""
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
    lost = ~np.isfinite(cast) if dtype.kind == "f" else cast != values
    _refuse_any(name, values, lost, f"Replay keeps them as {dtype}, which cannot hold that. Use the env's units.")
    return cast


def _refuse_any(name: str, values: np.ndarray, faulty: np.ndarray, fix: str) -> None:
    if faulty.any():
        place = np.unravel_index(faulty.argmax(), faulty.shape)
        raise DreamerError(f"Its {name} hold {values[place]} at index {place[0] if place else 0}. {fix}")
