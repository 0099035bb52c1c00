"""Rows in one ring for each env."""

from collections.abc import Mapping

import numpy as np

Layout = Mapping[str, tuple[tuple[int, ...], np.dtype]]

LATENT = "latent"  # the one column that can be computed again
_FIRST_ALLOCATION = 1024  # rows of each stream


class Streams:
    """Named columns, addressed by stream and by *row number*.

    A row number counts every row that its stream ever received, so an evicted row is never mistaken for the one
    that took its slot. Memory is allocated as rows arrive.
    """

    def __init__(self, count: int, capacity: int, layout: Layout) -> None:
        self.capacity = capacity
        self.layout = layout
        self.written = np.zeros(count, np.int64)
        self._allocated = 0
        self._columns = {name: np.zeros((0, count, *shape), dtype) for name, (shape, dtype) in layout.items()}

    @property
    def oldest(self) -> np.ndarray:
        """The first row number that each stream still holds."""
        return np.maximum(self.written - self.capacity, 0)

    @property
    def nbytes(self) -> int:
        """The memory allocated so far."""
        return sum(column.nbytes for column in self._columns.values())

    def append(self, streams: np.ndarray, values: Mapping[str, np.ndarray | bool]) -> None:
        """Add one row to each of ``streams``. Columns that are left out become zero."""
        rows = self.written[streams]
        self.reserve(int(rows.max()) + 1)
        slots = rows % self.capacity
        for name, column in self._columns.items():
            column[slots, streams] = values.get(name, 0)
        self.written[streams] += 1

    def read(self, name: str, streams: np.ndarray | int, rows: np.ndarray) -> np.ndarray:
        """Copy values out. ``streams`` and ``rows`` broadcast against each other."""
        return self._columns[name][rows % self.capacity, streams]

    def write(self, name: str, streams: np.ndarray | int, rows: np.ndarray, values: np.ndarray | bool) -> None:
        """Replace values in rows that are still held."""
        self._columns[name][rows % self.capacity, streams] = values

    def reserve(self, rows: int) -> None:
        """Make room for ``rows`` rows in each stream, up to the capacity."""
        if self._allocated >= min(rows, self.capacity):
            return
        # Sizes halve down from the capacity, so a copy never needs more memory than the full buffer does.
        size = self.capacity
        while size // 2 >= max(rows, _FIRST_ALLOCATION):
            size //= 2
        for name, column in self._columns.items():
            self._columns[name] = np.zeros((size, *column.shape[1:]), column.dtype)
            self._columns[name][: self._allocated] = column
        self._allocated = size
