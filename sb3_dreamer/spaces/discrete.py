"""The three discrete spaces as one kind: a flat list of variables."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

MOST_NUMBERS = 1_000_000  # in an action, or in all of an observation but its images


def encoded_width(space: Any) -> int:
    """Count the numbers in a value of a space, with one for each class of a discrete variable."""
    if isinstance(space, spaces.Box):
        return math.prod(space.shape)
    if isinstance(space, spaces.MultiBinary):
        return 2 * math.prod(space.shape)
    return sum(classes_and_starts(space)[0].tolist())


def classes_and_starts(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Give each variable's number of classes and the value of its first class, both (V,)."""
    if isinstance(space, spaces.MultiBinary):
        classes, starts = np.full(space.shape, 2), np.zeros(space.shape)
    else:
        classes, starts = space.n if isinstance(space, spaces.Discrete) else space.nvec, space.start
    return np.array(classes, np.int64).ravel(), np.array(starts, np.int64).ravel()


def variable_groups(classes: np.ndarray, pad_classes: bool) -> list[np.ndarray]:
    """Sort variables into groups, each of which becomes one (K, V) one-hot as wide as its widest member.

    :param pad_classes: Make one group. Otherwise no variable is padded to twice its own width
    """
    ranks = np.zeros(len(classes)) if pad_classes else np.ceil(np.log2(classes))
    return [np.flatnonzero(ranks == rank) for rank in np.unique(ranks)]
