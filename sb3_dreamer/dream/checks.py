"""Checks on the agents, observations and actions that a user hands to the world model."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.spaces.checks import as_numbers, check_values, checked_array, entry_name
from sb3_dreamer.spaces.composite import flat_space, flattened
from sb3_dreamer.spaces.observations import Entries, ObservationCodec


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
        place = entry_name(name, key)
        given = as_numbers(place, value if key is None else _entry(name, value, key, codec))
        entries[key] = array = checked_array(place, given, space, most_axes)
        leading[key] = array.shape[: array.ndim - len(space.shape)]
        if array.shape != given.shape:
            transposed.append(key)
    if len(shared := set(leading.values())) > 1:
        raise DreamerError(f"The entries of {name} must share their leading axes, but have {leading}.")
    if 0 in (axes := shared.pop()):
        raise DreamerError(f"{name} is empty. Give at least one observation.")
    return Given(entries, axes, transposed)


def checked_actions(name: str, value: Any, space: Any, *leading: tuple[int, ...]) -> np.ndarray:
    """Take actions whose leading axes are one of ``leading``, where -1 is any length from 1, and give them flat."""
    array, space = flattened(name, value, space), flat_space(space)
    shapes = [(*axes, *space.shape) for axes in leading]
    if array.size == 0 and 0 in shapes[0]:  # an empty list has lost its other axes
        return array.reshape(shapes[0])
    for shape in shapes:
        if len(shape) == array.ndim and all(n == m or n < 0 < m for n, m in zip(shape, array.shape, strict=True)):
            check_values(name, array, space)
            return array
    expected = " or ".join(str(shape).replace("-1", "n") for shape in shapes)
    raise DreamerError(f"{name} has shape {array.shape}. Expected {expected}, as one action has shape {space.shape}.")


def _entry(name: str, value: Any, key: Hashable, codec: ObservationCodec) -> Any:
    if isinstance(value, list | tuple):
        return [_entry(name, item, key, codec) for item in value]
    if not (isinstance(value, Mapping) and key in value):
        raise DreamerError(f"{name} must be a dict with the keys {list(codec.entries)}, or a list of such dicts.")
    return value[key]
