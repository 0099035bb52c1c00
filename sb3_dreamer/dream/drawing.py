"""Any observation as something to look at: pictures as RGB, and numbers as bars or in a grid of plots."""

import math
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from sb3_dreamer.dream.signals import numbers
from sb3_dreamer.spaces.images import is_image
from sb3_dreamer.spaces.observations import Entries, channels_last

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SMALLEST_SIDE, _PLOT_COLUMNS = 128, 4
_MOST_BARS, _BAR_HEIGHT, _LABEL_WIDTH, _LONGEST_BAR = 32, 16, 160, 80


def pictures(entries: Entries, spaces: Mapping[Hashable, Any]) -> list[np.ndarray]:
    """Give each image entry (N, ...) as (N, height, width, 3), enlarged. Of stacked frames, the latest is shown."""
    shown = []
    for key, space in spaces.items():
        if is_image(space):
            images = channels_last(torch.from_numpy(entries[key]), len(space.shape)).numpy()
            rgb = images[..., -3:] if images.shape[-1] % 3 == 0 else images[..., -1:].repeat(3, -1)
            zoom = math.ceil(_SMALLEST_SIDE / max(rgb.shape[1:3]))
            shown.append(rgb.repeat(zoom, 1).repeat(zoom, 2))
    return shown


def one_above_another(images: list[np.ndarray]) -> np.ndarray:
    """Join RGB images (..., height, width, 3), filling the narrower ones out with white."""
    width = max(image.shape[-2] for image in images)
    margins = [[(0, 0)] * (image.ndim - 2) + [(0, width - image.shape[-2]), (0, 0)] for image in images]
    return np.concatenate([np.pad(*pair, constant_values=255) for pair in zip(images, margins, strict=True)], -3)


def draw_observation(entries: Entries, spaces: Mapping[Hashable, Any]) -> np.ndarray:
    """Draw one observation (1, ...): its pictures or, if it has none, a bar for each of its first numbers."""
    if shown := pictures(entries, spaces):
        return one_above_another(shown)[0]
    values = list(numbers(entries, spaces).items())[:_MOST_BARS]
    zero = _LABEL_WIDTH + _LONGEST_BAR
    image = Image.new("RGB", (zero + _LONGEST_BAR, _BAR_HEIGHT * len(values)), "white")
    pen = ImageDraw.Draw(image)
    for row, (name, (value,)) in enumerate(values):
        top, end = row * _BAR_HEIGHT, zero + _LONGEST_BAR * value / (1 + abs(value))  # any magnitude fits
        pen.text((4, top + 2), f"{name}  {value:.3g}", "black")
        pen.rectangle((min(zero, end), top + 2, max(zero, end), top + _BAR_HEIGHT - 3), "steelblue")
    return np.array(image)


def plot_grid(titles: list[str]) -> "Figure":
    """Make a figure with an empty plot for each title."""
    # This takes a second to import, and pyplot would choose a back end for the user's whole program.
    from matplotlib.figure import Figure

    columns = min(len(titles), _PLOT_COLUMNS)
    rows = -(-len(titles) // columns)
    figure = Figure((max(2.6 * columns, 7.8), 1.9 * rows + 0.7), dpi=100, layout="constrained")
    for index, title in enumerate(titles, 1):
        figure.add_subplot(rows, columns, index).set_title(title, fontsize=10, parse_math=False)
    return figure
