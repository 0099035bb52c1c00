"""Positions that are given beside a map, such as the agent's, drawn on it as channels of their own."""

import torch
from torch import Tensor, nn

from sb3_dreamer.spaces.maps import MapLayout


class Markers(nn.Module):
    """Each is a pair of numbers in the vector. learning/survey/maps.py finds which are cells, and in which order."""

    is_drawn: Tensor  # (markers,)
    column_first: Tensor  # 1 for (x, y), and 0 for (row, column)
    places: Tensor  # (markers * 2,), in the vector
    cells: Tensor  # (2, cells), the row and the column of each
    owners: Tensor  # (markers * 2, vector_size), one-hot

    def __init__(self, layout: MapLayout, vector_size: int) -> None:
        super().__init__()
        self.register_buffer("is_drawn", torch.zeros(len(layout.markers)))
        self.register_buffer("column_first", torch.zeros(()))
        places = torch.tensor([start + axis for start in layout.markers for axis in (0, 1)])
        constants = dict(
            places=places,
            cells=torch.cartesian_prod(*map(torch.arange, layout.sides)).T.float().contiguous(),
            owners=(places.unsqueeze(-1) == torch.arange(vector_size)).float(),
        )
        for name, values in constants.items():
            self.register_buffer(name, values, persistent=False)

    def forward(self, vector: Tensor) -> Tensor:
        """Flag the cell (..., markers, cells) of each that is drawn, from raw numbers (..., vector_size)."""
        pairs = vector.index_select(-1, self.places).float().unflatten(-1, (-1, 2, 1))
        first, second = (pairs == self._coordinates).unbind(-2)
        return (first & second) * self.is_drawn.unsqueeze(-1)

    def covers(self) -> Tensor:
        """Flag the numbers (vector_size,) that are drawn."""
        return (self.owners.unflatten(0, (-1, 2)) * self.is_drawn[:, None, None]).sum((0, 1))

    def inverse(self, flags: Tensor) -> Tensor:
        """Give a vector (..., vector_size) that holds the positions of ``flags``, and zeros elsewhere."""
        pairs = (flags.unsqueeze(-2) * self._coordinates).amax(-1)
        return (pairs.flatten(-2).unsqueeze(-1) * self.owners).sum(-2)

    @property
    def _coordinates(self) -> Tensor:
        return torch.stack([self.cells[1], self.cells[0]]).where(self.column_first > 0, self.cells)
