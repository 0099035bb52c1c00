"""The one check that an array holds values of a space: from an env, a dataset, or a call of the user's."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.spaces.discrete import DISCRETE_SPACES, classes_and_starts
from sb3_dreamer.spaces.images import shape_before_transposing

_LARGEST = np.finfo(np.float32).max  # the networks compute in float32
_WIDEST_ACTION = 1e9
_LEADING_AXES = "", ", alone or after one leading axis", ", alone, after a time axis, or after a batch and a time axis"


class BadValueError(DreamerError):
    """A value that does not suit its space."""


def entry_name(name: str, key: Hashable) -> str:
    """Name an entry of a Dict, or the whole if ``key`` is ``None``."""
    return name if key is None else f"{name}[{key!r}]"


def checked_array(name: str, value: Any, space: Any, most_axes: int = 0) -> np.ndarray:
    """Give ``value`` as an array of the space's shape, after up to ``most_axes`` leading axes. Its dtype is kept.

    An image may come with its channels last where the space has them first, since SB3 transposes training envs only.
    """
    array, shape = as_numbers(name, value), space.shape
    axes = array.ndim - len(shape)
    if axes >= 0 and shape != array.shape[axes:] == shape_before_transposing(space):
        array = np.moveaxis(array, -1, -3)
    if not 0 <= axes <= most_axes or array.shape[axes:] != shape:
        raise BadValueError(f"{name} has shape {array.shape}. Expected {shape}{_LEADING_AXES[most_axes]}.")
    check_values(name, array, space)
    return array


def checked_observation(value: Any, space: Any, name: str = "observation") -> Any:
    """Copy what one env returned, in its space's shapes and types. As in SB3, leading axes of length 1 do not count."""
    if isinstance(value, np.ndarray | np.generic) and value.shape == space.shape and value.dtype == space.dtype:
        return value.copy()  # nothing can be lost on its way into a batch, which is checked as a whole
    if isinstance(space, (spaces.Box, *DISCRETE_SPACES)):
        array = as_numbers(name, value)
        if _trimmed(array.shape) != _trimmed(space.shape):
            raise BadValueError(f"{name} has shape {array.shape}. Make it match its space's, {space.shape}.")
        check_values(name, array, space)
        array = array.reshape(space.shape).astype(space.dtype)
        return array[()] if isinstance(space, spaces.Discrete) else array
    if isinstance(space, spaces.Dict):
        if missing := [key for key in space if not (isinstance(value, Mapping) and key in value)]:
            raise BadValueError(f"{name} lacks the entry {missing[0]!r}. Make it a dict that matches its space.")
        return {**value, **{key: checked_observation(value[key], space[key], entry_name(name, key)) for key in space}}
    if isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
            raise BadValueError(f"{name} must be a tuple of {len(space)} values, not {value!r:.80}.")
        return tuple(checked_observation(value[i], part, entry_name(name, i)) for i, part in enumerate(space))
    return value


def as_numbers(name: str, value: Any) -> np.ndarray:
    """Make an array of ``value``, or say why it is none."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise BadValueError(f"{name} makes no array ({error}). Give numbers, in lists of equal lengths.") from error
    if array.dtype.kind not in "biuf":
        raise BadValueError(f"{name} must be an array of numbers, not {value!r:.80}.")
    return array


def check_finite(name: str, array: np.ndarray, largest: Any = _LARGEST) -> None:
    """Refuse a NaN, an infinity, and a number that would become one."""
    if array.dtype.kind == "f" and not np.abs(array).max(initial=0) <= largest:
        refuse_any(name, array, ~(np.abs(array) <= largest), f"Give no NaN, and no number beyond {largest:.2g}.")


def check_values(name: str, array: np.ndarray, space: Any) -> None:
    """Refuse values that ``space`` cannot hold. The bounds of a Box do not count, since envs state them loosely."""
    dtype = space.dtype
    check_finite(name, array, np.finfo(dtype).max if dtype == np.float16 else _LARGEST)
    if not isinstance(space, spaces.Box):
        classes, starts = classes_and_starts(space)
        index = array.reshape(-1, len(classes)) - starts
        refuse_any(name, array, (index < 0) | (index >= classes), f"That is outside {space}. Fix it, or the space.")
    if dtype.kind != "f" and array.dtype != dtype:
        with np.errstate(invalid="ignore"):
            changed = array.astype(dtype) != array
        refuse_any(name, array, changed, f"Its space is of {dtype}, which cannot hold that. Fix it, or the space.")


def refuse_any(name: str, array: np.ndarray, faulty: np.ndarray, fix: str) -> None:
    """Raise for the first element of ``array`` that is ``faulty``."""
    if faulty.any():
        place = np.unravel_index(faulty.argmax(), array.shape)
        at = f" at index {', '.join(map(str, place))}" if place else ""
        raise BadValueError(f"{name} holds {array[place]}{at}. {fix}")


def require_real_bounds(space: spaces.Box) -> None:
    """Refuse actions whose bounds are infinite, or so wide that they can only mean "no limit"."""
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    at_limit = space.dtype == np.float16 and max(high.max(), -low.min()) == np.finfo(np.float16).max
    if at_limit or not (space.is_bounded() and (high / 2 - low / 2 < _WIDEST_ACTION / 2).all()):
        raise DreamerError(
            f"The action space {space} is unbounded or as good as that, and Dreamer maps [-1, 1] onto the bounds. Give "
            f"the Box a finite low and high, less than {_WIDEST_ACTION:.0e} apart, in the env or with "
            "gymnasium.wrappers.TransformAction."
        )


def _trimmed(shape: Any) -> tuple[int, ...]:
    return _trimmed(shape[1:]) if shape[:1] == (1,) else shape
