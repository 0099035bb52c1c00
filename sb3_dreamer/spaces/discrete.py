"""The three discrete spaces as one kind: a flat list of variables."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

MOST_NUMBERS = 1_000_000  # in an action, or in all of an observation but its images


def encoded_width(space: Any) -> int:
    """Count the numbers that the networks see of a space. Each discrete variable is as wide as the widest."""
    if isinstance(space, spaces.Box):
        return math.prod(space.shape)
    classes = 2 if isinstance(space, spaces.MultiBinary) else np.max(space.n if hasattr(space, "n") else space.nvec)
    return int(classes) * math.prod(space.shape)


def classes_and_starts(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Give each variable's number of classes and the value of its first class, both (V,)."""
    if isinstance(space, spaces.MultiBinary):
        classes, starts = np.full(space.shape, 2), np.zeros(space.shape)
    else:
        classes, starts = space.n if isinstance(space, spaces.Discrete) else space.nvec, space.start
    return np.ravel(classes).astype(np.int64), np.ravel(starts).astype(np.int64)
