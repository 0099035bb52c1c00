"""Checks on the agents, observations and actions that a user hands to the world model."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.spaces.discrete import classes_and_starts
from sb3_dreamer.spaces.observations import Entries, ObservationCodec, is_image


class Given(NamedTuple):
    """A user's observations."""

    entries: Entries  # laid out as the agent sees them
    leading: tuple[int, ...]  # the axes before one observation's
    transposed: list[Hashable]  # images that came with their channels last, where the agent has them first


def require_dreamer(model: Any) -> None:
    """Refuse anything but an agent with a world model."""
    if not isinstance(getattr(model, "policy", None), DreamerPolicy):
        raise DreamerError(f"model must be a Dreamer, not a {type(model).__name__}. For a file, use Dreamer.load.")


def checked_observations(name: str, value: Any, codec: ObservationCodec, most_axes: int) -> Given:
    """Take observations with up to ``most_axes`` leading axes. Those of a Dict space may come as lists of dicts."""
    entries, leading, transposed = {}, {}, []
    for key, space in codec.entries.items():
        place = name if key is None else f"{name}[{key!r}]"
        array, shape = _numbers(place, value if key is None else _entry(name, value, key, codec)), space.shape
        if len(shape) == 3 and array.shape[-3:] == (*shape[1:], shape[0]) != shape:
            array = np.moveaxis(array, -1, -3)
            transposed.append(key)
        entries[key], leading[key] = array, _leading_axes(place, array, space, most_axes)
        _refuse_foreign_values(place, array, space)
    if len(shared := set(leading.values())) > 1:
        raise DreamerError(f"The entries of {name} must share their leading axes, but have {leading}.")
    if 0 in (axes := shared.pop()):
        raise DreamerError(f"{name} is empty. Give at least one observation.")
    return Given(entries, axes, transposed)


def checked_actions(name: str, value: Any, space: Any, *leading: tuple[int, ...]) -> np.ndarray:
    """Take actions whose leading axes are one of ``leading``, where -1 is any length from 1."""
    array = _numbers(name, value)
    shapes = [(*axes, *space.shape) for axes in leading]
    if array.size == 0 and 0 in shapes[0]:  # an empty list has lost its other axes
        return array.reshape(shapes[0])
    for shape in shapes:
        if len(shape) == array.ndim and all(n == m or n < 0 < m for n, m in zip(shape, array.shape, strict=True)):
            _refuse_foreign_values(name, array, space)
            return array
    expected = " or ".join(str(shape).replace("-1", "n") for shape in shapes)
    raise DreamerError(f"{name} has shape {array.shape}. Expected {expected}, as one action has shape {space.shape}.")


def _entry(name: str, value: Any, key: Hashable, codec: ObservationCodec) -> Any:
    if isinstance(value, list | tuple):
        return [_entry(name, item, key, codec) for item in value]
    if not (isinstance(value, Mapping) and key in value):
        raise DreamerError(f"{name} must be a dict with the keys {list(codec.entries)}, or a list of such dicts.")
    return value[key]


def _numbers(name: str, value: Any) -> np.ndarray:
    problem = DreamerError(f"{name} must be an array of numbers, or lists of equal lengths, not {value!r:.80}.")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise problem from error
    if array.dtype.kind not in "biuf":
        raise problem
    if not np.isfinite(array).all():
        raise DreamerError(f"{name} holds a NaN or an infinity. Give finite numbers.")
    return array


def _leading_axes(name: str, array: np.ndarray, space: Any, most: int) -> tuple[int, ...]:
    count = array.ndim - len(space.shape)
    if not 0 <= count <= most or array.shape[count:] != space.shape:
        axes = "a batch axis" if most == 1 else "a time axis, or after a batch axis and a time axis"
        raise DreamerError(f"{name} has shape {array.shape}. Expected {space.shape}, alone or after {axes}.")
    return array.shape[:count]


def _refuse_foreign_values(name: str, array: np.ndarray, space: Any) -> None:
    """Refuse what would otherwise become a black picture, or a one-hot with no 1."""
    if is_image(space) and (array.dtype.kind == "f" or ((array < 0) | (array > 255)).any()):
        raise DreamerError(f"{name} must hold pictures as the env gives them: integers from 0 to 255.")
    if not isinstance(space, spaces.Box):
        classes, starts = classes_and_starts(space)
        index = array.reshape(-1, len(classes)) - starts
        if ((index < 0) | (index >= classes) | (index % 1 != 0)).any():
            raise DreamerError(f"{name} holds values that are not in {space}. Give them as the env has them.")
