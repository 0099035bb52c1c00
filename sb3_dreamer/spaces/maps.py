"""Which part of an observation may be a map: a grid whose cells hold codes, such as 1 for a wall and 2 for the goal."""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_dreamer.spaces.images import channels_come_first
from sb3_dreamer.spaces.observations import VECTOR, ObservationCodec

_SHORTEST_SIDE = 4
_MOST_FLAGS = 1600  # flags in all of a map's planes together
_WIDEST_BOUNDS = 255  # of floats that may be codes
_FRACTIONS = 4  # such as 0.5, that one channel of floats is given room for
_SPARE_PLANES = 7  # beyond one for each channel, where the bounds would allow more
_MOST_MARKERS = 3
_MOST_FLAT_CHANNELS, _FEWEST_FLAT_FLOATS = 4, 25  # fewer floats are far more often readings


class MapLayout(NamedTuple):
    """A map's place in an observation."""

    source: str  # the codec's tensor that holds it
    places: np.ndarray  # (orders, channels, height, width), each value's index there, for each way to read it
    planes: int  # the most pairs of a channel and a code other than 0 that it can hold
    is_guess: bool  # the space does not show that it has cells: it is flat, or a picture
    markers: tuple[int, ...] = ()  # where pairs that may be positions on it start in the vector; each has a plane

    @property
    def sides(self) -> tuple[int, ...]:
        """Height and width."""
        return self.places.shape[2:]

    @property
    def cells(self) -> int:
        """Height times width."""
        return math.prod(self.sides)

    @property
    def flags(self) -> int:
        """The numbers in all its planes."""
        return self.planes * self.cells


def find_map(codec: ObservationCodec, largest_image_side: float = math.inf) -> MapLayout | None:
    """Stack the largest grids of one size that the space allows to hold codes. Only values can show that they do.

    :param largest_image_side: Past which a picture is shrunk, and so has no cells
    """
    sizes = [math.prod(codec.entries[key].shape) for key in codec.vector_keys]
    boxes = {start: codec.entries[key] for start, key in zip(accumulate([0, *sizes]), codec.vector_keys, strict=False)}
    found = [_of_box(box, start) for start, box in boxes.items()]
    for name, key in codec.discrete_keys.items():
        (classes, variables), shape = codec.discrete_shapes[name], codec.entries[key].shape
        if variables == math.prod(shape):
            found.append(_layout(name, np.arange(variables).reshape(shape), classes - 1))
    for name, shape in codec.image_shapes.items():
        if math.prod(shape) <= _MOST_FLAGS and max(shape[:2]) <= largest_image_side:
            places = np.arange(math.prod(shape)).reshape(shape)
            found.append(_in_orders(name, [np.moveaxis(places, -1, 0)], _WIDEST_BOUNDS, is_guess=True))
    alike: dict[Any, list[MapLayout]] = {}
    for layout in filter(None, found):
        alike.setdefault((layout.source, layout.sides, layout.is_guess, len(layout.places)), []).append(layout)
    stacks = [stack for stack in map(_stacked, alike.values()) if stack.flags <= _MOST_FLAGS]
    if (best := max(stacks, key=lambda stack: (not stack.is_guess, stack.cells), default=None)) is None:
        return None
    pairs = {start: box for start, box in boxes.items() if box.shape == (2,) and not best.is_guess}
    markers = [start for start, box in pairs.items() if box.low.min() == 0 and 1 < box.high.max() <= max(best.sides)]
    return best._replace(markers=(kept := tuple(markers[:_MOST_MARKERS])), planes=best.planes + len(kept))


def _of_box(space: spaces.Box, start: int) -> MapLayout | None:
    places = start + np.arange(size := math.prod(space.shape)).reshape(space.shape)
    low, high, is_float = float(space.low.min(initial=0)), float(space.high.max(initial=0)), space.dtype.kind == "f"
    if is_float and (high - low > _WIDEST_BOUNDS or (places.ndim == 1 and size < _FEWEST_FLAT_FLOATS)):
        return None
    layout = _layout(VECTOR, places, math.ceil(high - low))
    if layout is not None and is_float and layout.places.shape[1] == 1:
        return layout._replace(planes=max(layout.planes, _FRACTIONS))
    return layout


def _layout(source: str, places: np.ndarray, codes: int) -> MapLayout | None:
    """Arrange an entry's ``places``, whose values can be any of that many ``codes`` or 0."""
    if places.ndim == 1:
        orders = _squares_in(places, _MOST_FLAT_CHANNELS if codes == 1 else 1)
    elif places.ndim == 3 and channels_come_first(places.shape):
        orders = [places]
    else:
        orders = [np.moveaxis(np.atleast_3d(places), -1, 0)] if places.ndim in (2, 3) else []
    return _in_orders(source, orders, codes, places.ndim == 1)


def _in_orders(source: str, orders: list[np.ndarray], codes: int, is_guess: bool) -> MapLayout | None:
    if not orders or not codes or min(orders[0].shape[1:]) < _SHORTEST_SIDE:
        return None
    return MapLayout(source, np.stack(orders), codes * len(orders[0]), is_guess)


def _squares_in(flat: np.ndarray, most_channels: int) -> list[np.ndarray]:
    """Give the largest square that a flat entry can be, with its channels first and with them last."""
    for channels in range(1, most_channels + 1):
        if channels * (side := math.isqrt(len(flat) // channels)) ** 2 == len(flat):
            first, last = flat.reshape(channels, side, side), flat.reshape(side, side, channels)
            return [first] if channels == 1 else [first, np.moveaxis(last, -1, 0)]
    return []


def _stacked(layers: list[MapLayout]) -> MapLayout:
    places = np.concatenate([layer.places for layer in layers], 1)
    channels, affordable = places.shape[1], _MOST_FLAGS // layers[0].cells
    planes = min(sum(layer.planes for layer in layers), channels + _SPARE_PLANES, max(affordable, channels + 2))
    return layers[0]._replace(places=places, planes=planes)
