"""The single numbers of an observation, by name."""

import itertools
import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.spaces.images import is_image
from sb3_dreamer.spaces.observations import Entries

Choice = Collection[str] | Mapping[str, str] | None
"""Signals or whole entries by name, with titles for them if it is a mapping. ``None`` leaves the choice to us."""

_MOST_BY_DEFAULT, _MOST_CHOSEN = 11, 100


def signal_names(key: Hashable, space: Any) -> list[str]:
    """Name each number of an entry. A picture, like a Dict's entry of one number, is one signal named by its key."""
    name, size = _entry_name(key), math.prod(space.shape)
    if is_image(space) or not space.shape or (size == 1 and key is not None):
        return [name]
    return [f"{name}[{index}]" for index in range(size)]


def numbers(entries: Entries, spaces: Mapping[Hashable, Any]) -> dict[str, np.ndarray]:
    """Give (N,) for each signal of the entries (N, ...) that are not pictures."""
    return {
        name: column.astype(np.float64)
        for key, space in spaces.items()
        if not is_image(space)
        for name, column in zip(signal_names(key, space), entries[key].reshape(len(entries[key]), -1).T, strict=True)
    }


def titles(choice: Choice, spaces: Mapping[Hashable, Any]) -> dict[str, str]:
    """Give the title of each signal to plot. By default the entries take turns, so that a long one hides no other."""
    groups = {_entry_name(key): signal_names(key, space) for key, space in spaces.items()}
    every = [name for names in groups.values() for name in names]
    if choice is None:
        in_turns = (name for names in itertools.zip_longest(*groups.values()) for name in names if name is not None)
        shown = set(itertools.islice(in_turns, _MOST_BY_DEFAULT))
        return {name: name for name in every if name in shown}
    if isinstance(choice, str) or not isinstance(choice, Collection):
        raise DreamerError(f"signals must be a list of names such as {every[:1]}, or a dict from names to titles.")
    groups = {name: [name] for name in every} | groups
    chosen: dict[str, str] = {}
    for name in choice:
        if not (isinstance(name, str) and name in groups):
            raise DreamerError(unknown_name("signal", name, groups))
        title = str(choice[name]) if isinstance(choice, Mapping) else name
        chosen |= {signal: title + signal[len(name) :] * (len(groups[name]) > 1) for signal in groups[name]}
    if len(chosen) > _MOST_CHOSEN:
        raise DreamerError(f"signals names {len(chosen):,} numbers, and a plot holds {_MOST_CHOSEN}. Choose fewer.")
    return chosen


def _entry_name(key: Hashable) -> str:
    return "observation" if key is None else str(key)
