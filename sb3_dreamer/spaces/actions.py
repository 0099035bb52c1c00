"""Any supported action space as one flat vector.

An action has three forms. The *env's* lies in its space. The *stored* one follows SB3's buffers: a Box action scaled
to [-1, 1], and a discrete one as the env has it. The *model's* is a flat tensor (..., A), one-hot if discrete.
For a Dict or a Tuple, the env's form is the flat one of composite.py.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.spaces.composite import COMPOSITE_SPACES, flat_space, parts_of
from sb3_dreamer.spaces.discrete import (
    DISCRETE_SPACES,
    MOST_NUMBERS,
    classes_and_starts,
    encoded_width,
    variable_groups,
)
from sb3_dreamer.spaces.masks import legal_indices
from sb3_dreamer.spaces.transfer import to_device


def as_in_space(flat: Tensor, space: Any) -> Tensor:
    """Give flat actions (B, A) the shape and the type of their space."""
    shaped = flat.unflatten(1, space.shape) if space.shape else flat.squeeze(1)
    return shaped.to(getattr(torch, space.dtype.name))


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
        self.units = np.stack([self._radius.ravel(), self._middle.ravel()])  # the scale and the centre of each number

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
        return as_in_space(action.clamp(low, high), self.space)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        """Undo :meth:`to_env`. An action past the bounds stays past them."""
        return ((action - self._middle) / np.where(self._radius, self._radius, 1)).astype(np.float32)

    def clipped(self, stored: np.ndarray) -> np.ndarray:
        """Bring the stored form within its bounds."""
        return stored.clip(-1, 1)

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
        self.units = np.repeat([[1.0], [0.0]], self.size, 1)
        # Where each of the A numbers has its flag in a mask. Padding repeats its variable's last.
        last_classes = self.classes[self._variable_of] - 1
        self.mask_places = (self.classes.cumsum() - self.classes)[self._variable_of] + self._class_of.clip(
            0, last_classes
        )

    def to_stored(self, action: Tensor) -> np.ndarray:
        """Convert the model's form (B, A)."""
        index = [one_hots.numpy().argmax(1) for one_hots in self._by_group(action.cpu())]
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
        return as_in_space(index.index_select(1, torch.tensor(self._places)) + torch.tensor(self._starts), self.space)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        """Undo :meth:`to_env`."""
        return action.astype(self.stored_dtype)

    def clipped(self, stored: np.ndarray) -> np.ndarray:
        """Leave classes as they are."""
        return stored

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

    def _by_group(self, action: torch.Tensor) -> list[torch.Tensor]:
        """Cut (B, A) into one (B, K, V) for each group. PyTorch 2.9 cannot export a ``reshape`` of these slices."""
        bounds = zip([0, *self._stops], self._stops, self.grouped_classes, strict=False)
        return [action[:, start:stop].unflatten(1, (max(group), len(group))) for start, stop, group in bounds]

    def _from_indices(self, index: np.ndarray) -> np.ndarray:
        return (index + self._starts).astype(self.stored_dtype).reshape(-1, *self.space.shape)


class CompositeActions:
    """Dict and Tuple actions: one MultiDiscrete for all discrete parts, and after it one Box for all the others.

    The stored form is float32, with classes counted from 0. Each method does what the two codecs' own do.
    """

    def __init__(self, space: Any, pad_classes: bool) -> None:
        self.space, self.stored_dtype, parts = flat_space(space), np.dtype(np.float32), parts_of(space)
        self._variables = count = sum(part.size for part in parts if not isinstance(part.space, spaces.Box))
        low, high = self.space.low, self.space.high
        self.classes = (high - low + 1)[:count].astype(np.int64)
        self._offset = np.where(np.arange(len(low)) < count, low, 0)
        self._is_whole = np.repeat([part.space.dtype.kind != "f" for part in parts], [part.size for part in parts])
        self.discrete = DiscreteActions(spaces.MultiDiscrete(self.classes), pad_classes) if count else None
        self.box = BoxActions(spaces.Box(low[count:], high[count:], dtype=np.float64)) if count < len(low) else None
        self.codecs = [codec for codec in (self.discrete, self.box) if codec is not None]
        self.size = sum(codec.size for codec in self.codecs)
        self.units = np.hstack([codec.units for codec in self.codecs])

    def to_stored(self, action: Tensor) -> np.ndarray:
        return self._joined(codec.to_stored(part) for codec, part in self._in_model(action))

    def to_model(self, stored: np.ndarray, device: torch.device) -> Tensor:
        return torch.cat([codec.to_model(part, device) for codec, part in self._split(stored)], -1)

    def to_env(self, stored: np.ndarray) -> np.ndarray:
        action = np.concatenate([codec.to_env(part) for codec, part in self._split(stored)], -1) + self._offset
        return np.where(self._is_whole, action.round(), action)

    def to_env_tensor(self, action: Tensor) -> Tensor:
        parts = [codec.to_env_tensor(part).double() for codec, part in self._in_model(action)]
        action = torch.cat(parts, -1) + torch.tensor(self._offset)
        return action.round().where(torch.tensor(self._is_whole), action)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        return self._joined(codec.from_env(part) for codec, part in self._split(action - self._offset))

    def clipped(self, stored: np.ndarray) -> np.ndarray:
        return self._joined(codec.clipped(part) for codec, part in self._split(stored))

    def random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._joined(codec.random(count, rng) for codec in self.codecs)

    def explore(self, stored: np.ndarray, amount: float, rng: np.random.Generator) -> np.ndarray:
        return self._joined(codec.explore(part, amount, rng) for codec, part in self._split(stored))

    def shift(self, stored: np.ndarray, offset: np.ndarray) -> np.ndarray:
        return self._joined(
            c.shift(part, offset) if isinstance(c, BoxActions) else part for c, part in self._split(stored)
        )

    def made_legal(self, stored: np.ndarray, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        pairs = self._split(stored)
        return self._joined(part if isinstance(c, BoxActions) else c.made_legal(part, masks, rng) for c, part in pairs)

    def _split(self, flat: np.ndarray) -> Iterator[tuple[BoxActions | DiscreteActions, np.ndarray]]:
        return zip(self.codecs, np.split(flat, [self._variables] if self._variables else [], -1), strict=False)

    def _in_model(self, action: Tensor) -> Iterator[tuple[BoxActions | DiscreteActions, Tensor]]:
        return zip(self.codecs, action.split([codec.size for codec in self.codecs], -1), strict=True)

    @staticmethod
    def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate(list(parts), -1, dtype=np.float32)


ActionCodec = BoxActions | DiscreteActions | CompositeActions


def action_codec(space: spaces.Space, pad_classes: bool = False) -> ActionCodec:
    """Choose the codec for a space, or refuse the space."""
    parts = [part.space for part in parts_of(space)]
    for part in (part for part in parts if not isinstance(part, (spaces.Box, *DISCRETE_SPACES))):
        raise DreamerError(
            f"The action space {'is' if part is space else 'holds'} a {type(part).__name__}. Dreamer takes Box, "
            "Discrete, MultiDiscrete or MultiBinary, and Dicts and Tuples of them. Wrap the env in "
            "gymnasium.wrappers.TransformAction to offer one of these."
        )
    if not 0 < (width := sum(map(encoded_width, parts))) <= MOST_NUMBERS:
        raise DreamerError(
            f"An action takes {width:,} numbers, counting each class as one. Dreamer takes from 1 to "
            f"{MOST_NUMBERS:,}. Split a large Discrete space into a MultiDiscrete one."
        )
    if isinstance(space, COMPOSITE_SPACES):
        return CompositeActions(space, pad_classes)
    return BoxActions(space) if isinstance(space, spaces.Box) else DiscreteActions(space, pad_classes)
