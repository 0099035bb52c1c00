"""Any supported observation space as one dict of tensors, for acting and training alike."""

import math
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.maths.categorical import one_hot
from sb3_dreamer.maths.records import Observation
from sb3_dreamer.spaces.checks import checked_array, entry_name
from sb3_dreamer.spaces.discrete import (
    DISCRETE_SPACES,
    MOST_NUMBERS,
    classes_and_starts,
    encoded_width,
    variable_groups,
)
from sb3_dreamer.spaces.images import channels_come_first, is_image
from sb3_dreamer.spaces.transfer import to_device

Entries = dict[Hashable, np.ndarray]

VECTOR = "vector"
_LONGEST_IMAGE_SIDE = 4096
_MOST_IMAGE_BYTES = 2**25


def subspaces(space: spaces.Space) -> dict[Hashable, Any]:
    """Name the entries of a space, in sorted order. A space that is no Dict has the one entry ``None``."""
    if isinstance(space, spaces.Dict):
        return {key: space[key] for key in sorted(space.keys(), key=str)}
    return {None: space}


def channels_last(images: torch.Tensor, rank: int) -> torch.Tensor:
    """Lay out images that have ``rank`` axes each as (..., height, width, channels)."""
    if rank == 2:
        return images.unsqueeze(-1)
    if channels_come_first(images.shape[-3:]):
        images = images.movedim(-3, -1)
    return images.movedim(-4, -2).flatten(-2) if rank == 4 else images


def _laid_out_as(images: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Undo :func:`channels_last` for images that had ``shape``."""
    if len(shape) == 2:
        return images.squeeze(-1)
    if len(shape) == 4:
        images = images.unflatten(-1, (shape[0], -1)).movedim(-2, -4)
    return images.movedim(-1, -3) if channels_come_first(shape[-3:]) else images


def check_observation_space(space: spaces.Space) -> None:
    """Refuse a space that cannot be used, and warn of pictures that will not be seen as such."""
    entries = subspaces(space)
    if not entries:
        raise DreamerError("The observation space is an empty Dict. Give it at least one entry.")
    for key, entry in entries.items():
        place = "The observation space" if key is None else f"The observation entry {key!r}"
        if not isinstance(entry, (spaces.Box, *DISCRETE_SPACES)):
            raise DreamerError(
                f"{place} is a {type(entry).__name__}. Dreamer takes Box, Discrete, MultiDiscrete, MultiBinary, "
                "or one flat Dict of these. Flatten it with make_env(env) or gymnasium.wrappers.FlattenObservation, "
                "or drop the entry with gymnasium.wrappers.FilterObservation."
            )
        if is_image(entry) and (
            max(entry.shape or ()) > _LONGEST_IMAGE_SIDE or encoded_width(entry) > _MOST_IMAGE_BYTES
        ):
            raise DreamerError(
                f"{place} is an image of shape {entry.shape}. The limits are {_LONGEST_IMAGE_SIDE} on any axis and "
                f"{_MOST_IMAGE_BYTES:,} bytes in all, and 64 x 64 is usual. Shrink it with make_env's image_size."
            )
        if len(entry.shape or ()) == 3 and sorted(entry.shape or ())[1] >= 16 and not is_image(entry):
            warnings.warn(
                f"{place} looks like an image but will be read as one long vector, because an image must be uint8 "
                "with bounds 0 and 255. If VecNormalize made it float, pass norm_obs=False or norm_obs_keys.",
                stacklevel=1,
            )
    if (width := sum(encoded_width(entry) for entry in entries.values() if not is_image(entry))) > MOST_NUMBERS:
        raise DreamerError(
            f"Images aside, an observation takes {width:,} numbers, counting each class as one. The limit is "
            f"{MOST_NUMBERS:,}. Drop entries, or give pictures as uint8 from 0 to 255."
        )


class _Group(NamedTuple):
    """Variables of one discrete entry that share a one-hot tensor."""

    key: Hashable
    variables: np.ndarray  # (V,), their places in the flat entry
    classes: np.ndarray  # (V,)
    starts: np.ndarray  # (V,)


class ObservationCodec:
    """Sorts the entries of a space into the tensors that the networks use.

    - ``"vector"``: all continuous entries, joined; (..., vector_size), in float64 if float32 would round any.
    - ``"discrete0"``, ...: one for each group of a discrete entry's variables; one-hot (..., K, V).
    - ``"image0"``, ...: one for each image size, joined on channels; uint8 (..., height, width, channels).

    The user's keys never become names here, so any key is safe.
    """

    def __init__(self, space: spaces.Space, pad_classes: bool = False) -> None:
        self.space, self.entries = space, subspaces(space)
        self.is_dict = isinstance(space, spaces.Dict)
        self.vector_keys: list[Hashable] = []
        self._discrete: dict[str, _Group] = {}
        by_side: dict[tuple[int, int], dict[Hashable, int]] = {}
        for key, entry in self.entries.items():
            if is_image(entry):
                height, width, channels = channels_last(torch.empty(entry.shape, device="meta"), len(entry.shape)).shape
                by_side.setdefault((height, width), {})[key] = channels
            elif isinstance(entry, spaces.Box):
                self.vector_keys.append(key)
            else:
                classes, starts = classes_and_starts(entry)
                for group in variable_groups(classes, pad_classes):
                    self._discrete[f"discrete{len(self._discrete)}"] = _Group(key, group, classes[group], starts[group])
        self.discrete_shapes = {name: (int(g.classes.max()), len(g.classes)) for name, g in self._discrete.items()}
        self.discrete_keys = {name: group.key for name, group in self._discrete.items()}
        self.vector_size = sum(math.prod(self.entries[key].shape) for key in self.vector_keys)
        self.number_keys = [key for key, entry in self.entries.items() if not is_image(entry)]
        self.number_count = sum(math.prod(self.entries[key].shape) for key in self.number_keys)
        dtypes = [self.entries[key].dtype for key in self.vector_keys]
        self._vector_dtype = np.result_type(np.float32, *dtypes)
        # VecNormalize makes fractions of an integer Box and leaves its space as it was.
        self._accepted = self.entries | {
            key: spaces.Box(-np.inf, np.inf, self.entries[key].shape) for key in self.vector_keys
        }
        self._image_keys = {f"image{i}": list(group) for i, group in enumerate(by_side.values())}
        self.image_shapes = {
            name: (*side, sum(group.values()))
            for name, (side, group) in zip(self._image_keys, by_side.items(), strict=True)
        }

    def split(self, observation: Any) -> Entries:
        """Name the arrays of an observation as :func:`subspaces` names the spaces."""
        return {key: observation[key] for key in self.entries} if self.is_dict else {None: observation}

    def join(self, entries: Entries) -> Any:
        """Undo :meth:`split`."""
        return entries if self.is_dict else entries[None]

    def vector(self, entries: Entries) -> np.ndarray:
        """Join the continuous entries."""
        return np.concatenate([self._flat(entries, key) for key in self.vector_keys], -1, dtype=self._vector_dtype)

    def numbers(self, entries: Entries, leading: tuple[int, ...]) -> np.ndarray:
        """Join all entries but the images, with each class as its number, giving (*leading, number_count)."""
        return np.concatenate([np.empty((*leading, 0)), *(self._flat(entries, key) for key in self.number_keys)], -1)

    def to_tensors(self, entries: Entries, device: torch.device) -> Observation:
        """Convert arrays that share one or more leading axes."""
        tensors = {}
        if self.vector_size:
            tensors[VECTOR] = to_device(self.vector(entries), device)
        for name, (key, variables, _, starts) in self._discrete.items():
            index = to_device(self._flat(entries, key).take(variables, -1).astype(np.int64) - starts, device)
            tensors[name] = one_hot(index, self.discrete_shapes[name][0])
        for name, keys in self._image_keys.items():
            # Rendered frames can have negative strides or be read-only, and torch takes neither.
            images = {key: to_device(np.require(entries[key], np.uint8, ["C", "W"]), device) for key in keys}
            tensors[name] = torch.cat([channels_last(images[key], len(self.entries[key].shape)) for key in keys], -1)
        return tensors

    def to_tensors_in_graph(self, entries: dict[Hashable, torch.Tensor]) -> Observation:
        """Do :meth:`to_tensors` to (B, ...) tensors, since an exported graph cannot hold its NumPy."""
        flat = {key: values.unsqueeze(-1).flatten(1) for key, values in entries.items()}
        tensors = {}
        if self.vector_size:
            tensors[VECTOR] = torch.cat(
                [flat[key].to(getattr(torch, self._vector_dtype.name)) for key in self.vector_keys], -1
            )
        for name, (key, variables, _, starts) in self._discrete.items():
            index = flat[key].long().index_select(1, torch.tensor(variables)) - torch.tensor(starts)
            tensors[name] = one_hot(index, self.discrete_shapes[name][0])
        for name, keys in self._image_keys.items():
            tensors[name] = torch.cat([channels_last(entries[key], entries[key].ndim - 1) for key in keys], -1)
        return tensors

    def from_tensors(self, tensors: Observation) -> Entries:
        """Undo :meth:`to_tensors`, but for dtypes. A discrete entry may be logits, and becomes its likeliest class."""
        parts: dict[Hashable, torch.Tensor] = {}
        for name, (key, *group) in self._discrete.items():
            logits, (variables, classes, starts) = tensors[name].cpu(), map(torch.tensor, group)
            is_padding = torch.arange(logits.shape[-2]).unsqueeze(-1) >= classes
            flat = parts.setdefault(key, starts.new_empty(*logits.shape[:-2], math.prod(self.entries[key].shape)))
            flat[..., variables] = logits.masked_fill(is_padding, -math.inf).argmax(-2) + starts
        parts = self._shaped(parts) | self._boxes(tensors)
        return {key: parts[key].cpu().numpy() for key in self.entries}

    def as_in_sb3(self, tensors: Observation) -> Any:
        """Turn what :meth:`to_tensors` gave into what SB3's ``preprocess_obs`` gives a features extractor."""
        parts = {key: values.float() for key, values in self._boxes(tensors).items()}
        for key in (key for keys in self._image_keys.values() for key in keys if len(self.entries[key].shape) == 3):
            parts[key] = parts[key] / 255
        one_hots: dict[Hashable, dict[int, torch.Tensor]] = {}
        for name, (key, variables, classes, _) in self._discrete.items():
            if isinstance(self.entries[key], spaces.MultiBinary):
                parts |= self._shaped({key: tensors[name][..., 1, :]})
            else:
                for place, (variable, count) in enumerate(zip(variables.tolist(), classes.tolist(), strict=True)):
                    one_hots.setdefault(key, {})[variable] = tensors[name][..., :count, place]
        parts |= {key: torch.cat([each[index] for index in sorted(each)], -1) for key, each in one_hots.items()}
        return {key: parts[key] for key in self.entries} if self.is_dict else parts[None]

    def leading_axes(self, tensors: Observation) -> tuple[int, ...]:
        """Give the shape that comes before one observation's in what :meth:`to_tensors` gave."""
        name, values = next(iter(tensors.items()))
        return tuple(values.shape[: -1 if name == VECTOR else -2 if name in self._discrete else -3])

    def _shaped(self, flat: dict[Hashable, torch.Tensor]) -> dict[Hashable, torch.Tensor]:
        return {key: values.reshape((*values.shape[:-1], *self.entries[key].shape)) for key, values in flat.items()}

    def _boxes(self, tensors: Observation) -> dict[Hashable, torch.Tensor]:
        """Cut the vector and the images back into their entries."""
        parts = {}
        if self.vector_size:
            sizes = [math.prod(self.entries[key].shape) for key in self.vector_keys]
            parts = self._shaped(dict(zip(self.vector_keys, tensors[VECTOR].split(sizes, -1), strict=True)))
        for name, keys in self._image_keys.items():
            height, width, _ = self.image_shapes[name]
            channels = [math.prod(self.entries[key].shape) // (height * width) for key in keys]
            for key, images in zip(keys, tensors[name].split(channels, -1), strict=True):
                parts[key] = _laid_out_as(images, self.entries[key].shape)
        return parts

    def as_batch(self, observation: Any) -> tuple[Entries, bool]:
        """Check what a user passed to ``predict``, give it one batch axis, and tell whether it had one."""
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise DreamerError(
                "You have passed a tuple to the predict() function. Gymnasium's reset() returns (observation, info): "
                "pass the observation alone."
            )
        if self.is_dict and not (isinstance(observation, Mapping) and all(key in observation for key in self.entries)):
            raise DreamerError(f"The observation must be a dict with the keys {list(self.entries)}.")
        entries, batch_shapes = {}, set()
        for key, value in self.split(observation).items():
            name, shape = entry_name("observation", key), self.entries[key].shape
            array = checked_array(name, value, self._accepted[key], most_axes=1)
            batch_shapes.add(array.shape[: array.ndim - len(shape)])
            entries[key] = array[None] if array.shape == shape else array
        if len(batch_shapes) > 1:
            raise DreamerError(f"The observation's entries must share one batch axis, but have {sorted(batch_shapes)}.")
        return entries, batch_shapes != {()}

    def _flat(self, entries: Entries, key: Hashable) -> np.ndarray:
        array, shape = entries[key], self.entries[key].shape
        return array.reshape(*array.shape[: array.ndim - len(shape)], math.prod(shape))
