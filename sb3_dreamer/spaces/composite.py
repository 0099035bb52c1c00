"""Dict and Tuple actions as one flat float64 array, in the env's own units: the discrete parts first, then the rest.

For any other space, these functions leave values as they are.
"""

import math
from collections.abc import Hashable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_dreamer.spaces.checks import BadValueError, as_numbers, check_values, entry_name
from sb3_dreamer.spaces.discrete import classes_and_starts
from sb3_dreamer.spaces.observations import subspaces

COMPOSITE_SPACES = (spaces.Dict, spaces.Tuple)


class Part(NamedTuple):
    """A space within a Dict or a Tuple that is neither itself."""

    path: tuple[Hashable, ...]
    space: Any

    @property
    def size(self) -> int:
        """Its numbers in the flat array."""
        return math.prod(self.space.shape)


def parts_of(space: spaces.Space) -> list[Part]:
    """List the parts in their flat order. A Dict's keys are sorted, since equal Dicts may differ in their order."""
    return sorted(_walk(space, ()), key=lambda part: isinstance(part.space, spaces.Box))


def flat_space(space: Any) -> Any:
    """Give the space that flat values lie in."""
    if not isinstance(space, COMPOSITE_SPACES):
        return space
    bounds = []
    for _, part in parts_of(space):
        if isinstance(part, spaces.Box):
            bounds.append((part.low.ravel(), part.high.ravel()))
        else:
            classes, starts = classes_and_starts(part)
            bounds.append((starts, starts + classes - 1))
    low, high = (np.concatenate(side, dtype=np.float64) for side in zip(*bounds, strict=True))
    return spaces.Box(low, high, dtype=np.float64)


def flattened(name: str, value: Any, space: Any) -> np.ndarray:
    """Check a value and give it flat. Leading axes may lie within its parts, or be lists or object arrays round it."""
    if not isinstance(space, COMPOSITE_SPACES):
        return as_numbers(name, value)
    columns, leading = [], set()
    for part in parts_of(space):
        place, shape = reduce(entry_name, part.path, name), part.space.shape
        array = as_numbers(place, _picked(name, value, space, part.path))
        axes = array.shape[: max(array.ndim - len(shape), 0)] if array.size else array.shape[:1]
        if array.size and array.shape[len(axes) :] != shape:
            raise BadValueError(f"{place} has shape {array.shape}. Make it end in its space's, {shape}.")
        check_values(place, array, part.space)
        columns.append(array.reshape(*axes, part.size))
        leading.add(axes)
    if len(leading) > 1:
        raise BadValueError(f"The parts of {name} must share their leading axes, but have {sorted(leading)}.")
    return np.concatenate(columns, -1, dtype=np.float64)


def nested(flat: np.ndarray, space: Any) -> Any:
    """Undo :func:`flattened`, with any leading axes within the parts."""
    if not isinstance(space, COMPOSITE_SPACES):
        return flat
    parts, values = parts_of(space), {}
    for part, columns in zip(parts, np.split(flat, np.cumsum([part.size for part in parts]), -1), strict=False):
        array = columns.reshape((*flat.shape[:-1], *part.space.shape)).astype(part.space.dtype)
        values[part.path] = array[()] if isinstance(part.space, spaces.Discrete) else array
    return _assembled(space, (), values)


def one_for_each_env(flat: np.ndarray, space: Any) -> np.ndarray:
    """Give a batch (B, ...) the form that a VecEnv takes, in which index i is env i's action."""
    if not isinstance(space, COMPOSITE_SPACES):
        return flat
    return np.fromiter((nested(row, space) for row in flat), object, len(flat))


def _walk(space: Any, path: tuple[Hashable, ...]) -> Iterator[Part]:
    if isinstance(space, COMPOSITE_SPACES):
        for key, part in subspaces(space).items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _walk(part, (*path, key))
    else:
        yield Part(path, space)


def _picked(name: str, value: Any, space: Any, path: tuple[Hashable, ...]) -> Any:
    if not path:
        return value
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list):
        return [_picked(name, item, space, path) for item in value]
    if isinstance(space, spaces.Dict) and not (isinstance(value, Mapping) and path[0] in value):
        raise BadValueError(f"{name} must be a dict with the keys {list(space)}, not {value!r:.80}.")
    if isinstance(space, spaces.Tuple) and not (isinstance(value, tuple) and len(value) == len(space)):
        raise BadValueError(f"{name} must be a tuple of {len(space)} parts. A list is read as several actions.")
    return _picked(entry_name(name, path[0]), value[path[0]], space[path[0]], path[1:])


def _assembled(space: Any, path: tuple[Hashable, ...], values: Mapping[tuple[Hashable, ...], Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _assembled(part, (*path, key), values) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assembled(part, (*path, index), values) for index, part in enumerate(space))
    return values[path]
