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
from sb3_dreamer.spaces.discrete import (
    DISCRETE_SPACES,
    MOST_NUMBERS,
    classes_and_starts,
    encoded_width,
    variable_groups,
)
from sb3_dreamer.spaces.masks import legal_indices
from sb3_dreamer.spaces.transfer import to_device


def _as_in_space(flat: Tensor, space: Any) -> Tensor:
    return flat.reshape(-1, *space.shape).to(getattr(torch, space.dtype.name))


class BoxActions:
    """Continuous actions."""

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self.size = math.prod(space.shape)
        self.stored_dtype = np.dtype(np.float32)
        self.classes = np.zeros(0, np.int64)  # of each discrete variable
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        self._middle, self._radius = low / 2 + high / 2, high / 2 - low / 2
        self._is_whole = space.dtype.kind != "f"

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
        if self._is_whole:
            action = action.round()
        return np.minimum(np.maximum(action, self.space.low), self.space.high).astype(self.space.dtype)

    def to_env_tensor(self, action: Tensor) -> Tensor:
        """Do :meth:`to_stored` and :meth:`to_env` in tensors, for an exported graph."""
        middle, radius, low, high = (
            torch.tensor(np.ravel(values), dtype=torch.float64)
            for values in (self._middle, self._radius, self.space.low, self.space.high)
        )
        action = middle + radius * action.double()
        if self._is_whole:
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
    """Discrete, MultiDiscrete and MultiBinary actions. The model's form joins a flat (K, V) one-hot for each group."""

    def __init__(self, space: Any, pad_classes: bool) -> None:
        self.space = space
        self.stored_dtype = np.dtype(space.dtype)
        self.classes, self._starts = classes_and_starts(space)
        self._groups = variable_groups(self.classes, pad_classes)
        self.grouped_classes: list[list[int]] = [self.classes[group].tolist() for group in self._groups]
        # Each of the model's A numbers says that one variable has one class.
        cells = [np.meshgrid(group, np.arange(self.classes[group].max())) for group in self._groups]
        self._variable_of, self._class_of = (np.concatenate(parts, axis=None) for parts in zip(*cells, strict=True))
        self._places = np.argsort(np.concatenate(self._groups))  # of each variable, among the groups' members
        self._stops = np.cumsum([variables.size for variables, _ in cells]).tolist()
        self.size = self._stops[-1]
        # Where each of the A numbers has its flag in a mask. Padding repeats its variable's last.
        last_classes = self.classes[self._variable_of] - 1
        self.mask_places = (self.classes.cumsum() - self.classes)[self._variable_of] + self._class_of.clip(
            0, last_classes
        )

    def to_stored(self, action: Tensor) -> np.ndarray:
        """Convert the model's form (B, A)."""
        index = [one_hots.argmax(1) for one_hots in self._by_group(action.cpu().numpy())]
        return self._from_indices(np.concatenate(index, 1).take(self._places, 1))

    def to_model(self, stored: np.ndarray, device: torch.device) -> Tensor:
        """Convert the stored form, which may have any leading axes."""
        leading = stored.shape[: stored.ndim - len(self.space.shape)]
        index = stored.reshape(*leading, len(self._starts)).astype(np.int64) - self._starts
        return to_device((index.take(self._variable_of, -1) == self._class_of).astype(np.float32), device)

    def to_env(self, stored: np.ndarray) -> np.ndarray:
        """Convert the stored form."""
        return stored.copy()

    def to_env_tensor(self, action: Tensor) -> Tensor:
        """Do :meth:`to_stored` and :meth:`to_env` in tensors, for an exported graph."""
        index = torch.cat([one_hots.argmax(1) for one_hots in self._by_group(action)], 1)
        return _as_in_space(index.index_select(1, torch.tensor(self._places)) + torch.tensor(self._starts), self.space)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        """Undo :meth:`to_env`."""
        return action.astype(self.stored_dtype)

    def random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw uniformly, in the stored form."""
        return self._from_indices(rng.integers(self.classes, size=(count, len(self.classes))))

    def explore(self, stored: np.ndarray, amount: float, rng: np.random.Generator) -> np.ndarray:
        """Replace each variable by a random class with probability ``amount``."""
        return np.where(rng.random(stored.shape) < amount, self.random(len(stored), rng), stored)

    def made_legal(self, stored: np.ndarray, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw anew each variable that ``masks`` (B, M) forbid."""
        index = stored.reshape(len(stored), -1).astype(np.int64) - self._starts
        return self._from_indices(legal_indices(index, masks, self.classes, rng))

    def _by_group(self, action: Any) -> list[Any]:
        """Cut an array or a tensor (B, A) into one (B, K, V) for each group."""
        bounds = zip([0, *self._stops], self._stops, self.grouped_classes, strict=False)
        return [action[:, start:stop].reshape(-1, max(group), len(group)) for start, stop, group in bounds]

    def _from_indices(self, index: np.ndarray) -> np.ndarray:
        return (index + self._starts).astype(self.stored_dtype).reshape(-1, *self.space.shape)


ActionCodec = BoxActions | DiscreteActions


def action_codec(space: spaces.Space, pad_classes: bool = False) -> ActionCodec:
    """Choose the codec for a space, or refuse the space."""
    if isinstance(space, (spaces.Box, *DISCRETE_SPACES)) and not 0 < encoded_width(space) <= MOST_NUMBERS:
        raise DreamerError(
            f"An action takes {encoded_width(space):,} numbers, counting each class as one. Dreamer takes from 1 to "
            f"{MOST_NUMBERS:,}. Split a large Discrete space into a MultiDiscrete one."
        )
    if isinstance(space, DISCRETE_SPACES):
        return DiscreteActions(space, pad_classes)
    if not isinstance(space, spaces.Box):
        raise DreamerError(
            f"The action space is a {type(space).__name__}. Dreamer takes Box, Discrete, MultiDiscrete or MultiBinary. "
            "Wrap the env in gymnasium.wrappers.TransformAction to offer one of these."
        )
    return BoxActions(space)
