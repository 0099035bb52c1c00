"""Any supported action space as one flat vector.

An action has three forms. The *env's* lies in its space. The *stored* one follows SB3's buffers: a Box action scaled
to [-1, 1], and a discrete one as the env has it. The *model's* is a flat tensor (..., A), one-hot if discrete.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.maths.categorical import one_hot
from sb3_dreamer.spaces.discrete import DISCRETE_SPACES, MOST_NUMBERS, classes_and_starts, encoded_width
from sb3_dreamer.spaces.transfer import to_device


def _as_in_space(flat: Tensor, space: Any) -> Tensor:
    return flat.reshape(-1, *space.shape).to(getattr(torch, space.dtype.name))


class BoxActions:
    """Continuous actions."""

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self.size = math.prod(space.shape)
        self.stored_dtype = np.dtype(np.float32)
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        self._middle, self._radius = low / 2 + high / 2, high / 2 - low / 2

    def to_stored(self, action: Tensor) -> np.ndarray:
        """Convert the model's form (B, A)."""
        return action.cpu().numpy().reshape(-1, *self.space.shape)

    def to_model(self, stored: np.ndarray, device: torch.device) -> Tensor:
        """Convert the stored form, which may have any leading axes."""
        leading = stored.shape[: stored.ndim - len(self.space.shape)]
        return to_device(stored.reshape(*leading, self.size), device)

    def to_env(self, stored: np.ndarray) -> np.ndarray:
        """Convert the stored form."""
        action = self._middle + self._radius * stored
        if not np.issubdtype(self.space.dtype, np.floating):
            action = action.round()
        return action.clip(self.space.low, self.space.high).astype(self.space.dtype)

    def to_env_tensor(self, action: Tensor) -> Tensor:
        """Do :meth:`to_stored` and :meth:`to_env` in tensors, for an exported graph."""
        middle, radius, low, high = (
            torch.tensor(np.ravel(values), dtype=torch.float64)
            for values in (self._middle, self._radius, self.space.low, self.space.high)
        )
        action = middle + radius * action.double()
        if not np.issubdtype(self.space.dtype, np.floating):
            action = action.round()
        return _as_in_space(action.clamp(low, high), self.space)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        """Undo :meth:`to_env`. An action past the bounds stays past them."""
        return ((action - self._middle) / np.where(self._radius, self._radius, 1)).astype(np.float32)

    def random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw uniformly, in the stored form."""
        return rng.uniform(-1, 1, (count, *self.space.shape)).astype(np.float32)

    def explore(self, stored: np.ndarray, amount: float, rng: np.random.Generator) -> np.ndarray:
        """Add Gaussian noise of standard deviation ``amount``."""
        return self.shift(stored, rng.normal(0, amount, stored.shape))

    def shift(self, stored: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """Add ``offset`` and stay in bounds."""
        # Each env's noise may be shaped like an action, flat, or a single number.
        shifted = stored.reshape(len(stored), -1) + np.reshape(offset, (len(stored), -1))
        return shifted.clip(-1, 1).astype(np.float32).reshape(stored.shape)


class DiscreteActions:
    """Discrete, MultiDiscrete and MultiBinary actions."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.classes, self._starts = classes_and_starts(space)
        self._most_classes = int(self.classes.max())
        self.size = self._most_classes * len(self.classes)
        self.stored_dtype = np.dtype(space.dtype)

    def to_stored(self, action: Tensor) -> np.ndarray:
        """Convert the model's form (B, A)."""
        return self._from_indices(action.unflatten(-1, (self._most_classes, -1)).argmax(-2).cpu().numpy())

    def to_model(self, stored: np.ndarray, device: torch.device) -> Tensor:
        """Convert the stored form, which may have any leading axes."""
        leading = stored.shape[: stored.ndim - len(self.space.shape)]
        index = to_device(stored.reshape(*leading, -1).astype(np.int64) - self._starts, device)
        return one_hot(index, self._most_classes).flatten(-2)

    def to_env(self, stored: np.ndarray) -> np.ndarray:
        """Convert the stored form."""
        return stored.copy()

    def to_env_tensor(self, action: Tensor) -> Tensor:
        """Do :meth:`to_stored` and :meth:`to_env` in tensors, for an exported graph."""
        index = action.unflatten(-1, (self._most_classes, -1)).argmax(-2)
        return _as_in_space(index + torch.tensor(self._starts), self.space)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        """Undo :meth:`to_env`."""
        return action.astype(self.stored_dtype)

    def random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw uniformly, in the stored form."""
        return self._from_indices(rng.integers(self.classes, size=(count, len(self.classes))))

    def explore(self, stored: np.ndarray, amount: float, rng: np.random.Generator) -> np.ndarray:
        """Replace each variable by a random class with probability ``amount``."""
        return np.where(rng.random(stored.shape) < amount, self.random(len(stored), rng), stored)

    def _from_indices(self, index: np.ndarray) -> np.ndarray:
        return (index + self._starts).astype(self.stored_dtype).reshape(-1, *self.space.shape)


ActionCodec = BoxActions | DiscreteActions


def action_codec(space: spaces.Space) -> ActionCodec:
    """Choose the codec for a space, or refuse the space."""
    if isinstance(space, (spaces.Box, *DISCRETE_SPACES)) and not 0 < encoded_width(space) <= MOST_NUMBERS:
        raise DreamerError(
            f"An action takes {encoded_width(space):,} numbers, counting each class as one. Dreamer takes from 1 to "
            f"{MOST_NUMBERS:,}. Split a large Discrete space into a MultiDiscrete one."
        )
    if isinstance(space, DISCRETE_SPACES):
        return DiscreteActions(space)
    if not isinstance(space, spaces.Box):
        raise DreamerError(
            f"The action space is a {type(space).__name__}. Dreamer takes Box, Discrete, MultiDiscrete or MultiBinary. "
            "Wrap the env in gymnasium.wrappers.TransformAction to offer one of these."
        )
    if not space.is_bounded():
        raise DreamerError(
            f"The action space {space} is unbounded, and Dreamer maps [-1, 1] onto the bounds. Give the Box a finite "
            "low and high, in the env or with gymnasium.wrappers.TransformAction."
        )
    return BoxActions(space)
