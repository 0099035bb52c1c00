"""A map as the agent on it would see it, so that what is learned in one place holds in all others."""

import torch
from torch import Tensor, nn

from sb3_dreamer.spaces.maps import MapLayout

_REACH = 2  # in cells; the view's outer ring also holds all that lies beyond it
_LINES, _LARGEST_COORDINATE = 2 * _REACH + 1, 1.5


def _lines_from(side: int) -> Tensor:
    """Flag, for each place along an axis, the places that fall on each line of the view, (side, lines * side)."""
    places, lines = torch.arange(side), torch.arange(-_REACH, _REACH + 1)
    return ((places - places[:, None, None]).clamp(-_REACH, _REACH) == lines[:, None]).flatten(1).float()


class View(nn.Module):
    """Sums up planes (..., planes * cells) as (..., size).

    It holds what lies around the agent, each plane's mean row and column, the log of 1 + its count, and four flags for
    the edges that the agent is at.
    """

    agent: Tensor  # (planes,), one-hot, or all 0 to look from the middle. learning/survey/maps.py chooses it.
    row_lines: Tensor
    column_lines: Tensor
    coordinates: Tensor  # (cells, 2)
    middle: Tensor

    def __init__(self, layout: MapLayout) -> None:
        super().__init__()
        self._layout, (height, width) = layout, layout.sides
        self.size = layout.planes * (_LINES**2 + 3) + 4
        self.register_buffer("agent", torch.zeros(layout.planes))
        axes = [torch.linspace(-_LARGEST_COORDINATE, _LARGEST_COORDINATE, side) for side in layout.sides]
        constants = dict(
            row_lines=_lines_from(height),
            column_lines=_lines_from(width),
            coordinates=torch.cartesian_prod(*axes),
            middle=(torch.arange(layout.cells) == height // 2 * width + width // 2).float(),
        )
        for name, values in constants.items():
            self.register_buffer(name, values, persistent=False)

    @property
    def has_no_agent(self) -> Tensor:
        """1 if it looks from the middle, and else 0."""
        return 1 - self.agent.sum()

    def forward(self, flat: Tensor) -> Tensor:
        (height, width), count = self._layout.sides, self._layout.planes
        planes = flat.reshape(-1, count, height * width)
        place = (planes * self.agent.unsqueeze(-1)).sum(1)
        place = torch.addcmul(place, (1 - place.sum(-1, keepdim=True)).relu(), self.middle).view(-1, height, width)
        row, column = place.sum(2), place.sum(1)
        by_column = planes.reshape(-1, count * height, width) @ (column @ self.column_lines).view(-1, _LINES, width).mT
        by_column = by_column.unflatten(1, (count, height)).transpose(1, 2).flatten(2)
        around = ((row @ self.row_lines).view(-1, _LINES, height) @ by_column).clamp(max=1)
        totals = planes.sum(-1)
        centers = planes @ self.coordinates / totals.clamp(min=1).unsqueeze(-1)
        edges = row[:, :1], row[:, -1:], column[:, :1], column[:, -1:]
        parts = around.flatten(1), centers.flatten(1), totals.log1p(), *edges
        return torch.cat(parts, -1).reshape(*flat.shape[:-1], self.size)
