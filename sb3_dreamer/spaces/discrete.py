"""The three discrete spaces as one kind: a flat list of variables."""

from typing import Any

import numpy as np
from gymnasium import spaces

DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def classes_and_starts(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Give each variable's number of classes and the value of its first class, both (V,)."""
    if isinstance(space, spaces.MultiBinary):
        classes, starts = np.full(space.shape, 2), np.zeros(space.shape)
    else:
        classes, starts = space.n if isinstance(space, spaces.Discrete) else space.nvec, space.start
    return np.ravel(classes).astype(np.int64), np.ravel(starts).astype(np.int64)
