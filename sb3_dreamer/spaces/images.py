"""What counts as an image, and which of its axes holds the channels."""

from typing import Any

import numpy as np
from gymnasium import spaces

Shape = tuple[int, ...]


def is_image(space: spaces.Space) -> bool:
    """Tell whether a space holds pictures: bytes over 0..255 with channels, without them, or as a stack of frames."""
    if not (isinstance(space, spaces.Box) and space.dtype == np.uint8):
        return False
    shaped = len(space.shape) in (3, 4) or (len(space.shape) == 2 and min(space.shape) >= 8)
    return shaped and bool((space.low == 0).all() and (space.high == 255).all())


def channels_come_first(shape: Shape) -> bool:
    """Guess the layout of three image axes: two equal neighbours are the sides, or else the channels are fewest."""
    first, middle, last = shape
    return middle == last or (first != middle and first < last)


def shape_before_transposing(space: Any) -> Shape | None:
    """Give the shape that an env would have given an image that SB3 has made channel-first, or ``None`` for others."""
    shape = space.shape
    return (*shape[1:], shape[0]) if len(shape) == 3 and is_image(space) and channels_come_first(shape) else None


def with_channels_last(image: np.ndarray) -> np.ndarray:
    """Lay out one image of either order, or with no channels, as (height, width, channels)."""
    return np.moveaxis(image, 0, -1) if image.ndim == 3 and channels_come_first(image.shape) else np.atleast_3d(image)
