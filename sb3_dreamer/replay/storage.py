"""Rows in one ring for each env."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3_dreamer.replay.placement import Block, Placement
from sb3_dreamer.replay.schema import Column, Schema

_EDITED = "edited"  # kept beside the schema's columns
_CHUNK_BYTES = 2**24
_ALIGNMENT = 64


class Streams:
    """Named columns, addressed by stream and by *row number*.

    A row number counts every row that its stream ever received, so an evicted row is never mistaken for the one
    that took its slot. Memory or disk is used as rows arrive.
    """

    def __init__(self, count: int, capacity: int, layout: Schema, placement: Placement) -> None:
        self.capacity = capacity
        self.layout = layout
        self.placement = placement
        self.written = np.zeros(count, np.int64)
        self._stored = {**layout, _EDITED: Column((), np.dtype(bool))}
        self._sizes = {name: math.prod(each.shape) * each.dtype.itemsize for name, each in self._stored.items()}
        self._defaults = {name: each.default or 0 for name, each in self._stored.items()}
        self.row_bytes = sum(self._sizes.values())
        self.chunk_rows = max(_CHUNK_BYTES // self.row_bytes, 1)  # walking rows by so many makes no large copy
        self._slots = self._claimed = 0  # of each stream: mapped, and safe to write
        self._block = Block(1)
        self._offsets: dict[str, int] = {}
        self._columns = {name: np.zeros((count, 0, *each.shape), each.dtype) for name, each in self._stored.items()}

    @property
    def oldest(self) -> np.ndarray:
        """The first row number that each stream still holds."""
        return np.maximum(self.written - self.capacity, 0)

    @property
    def longest(self) -> int:
        """The most rows that any stream has received."""
        return max(self.written.tolist())

    @property
    def on_disk(self) -> bool:
        """Whether the rows are in a mapped file."""
        return self._block.folder is not None

    def append(self, streams: np.ndarray, values: Mapping[str, np.ndarray | bool]) -> None:
        """Add one row to each of ``streams``. Columns that are left out get their default, or zero."""
        rows = self.written[streams]
        self.claim(max(rows.tolist()) + 1)
        place: Any = streams, rows % self.capacity
        if len(rows) == 1:  # plain indices are several times faster
            place = streams.item(), place[1].item(), None
        for name, column in self._columns.items():
            column[place] = values.get(name, self._defaults[name])
        self.written[streams] = rows + 1

    def extend(self, stream: int, values: Mapping[str, np.ndarray]) -> None:
        """Add as many rows to one stream as ``values`` have, at most its capacity. See :meth:`append`."""
        rows = self.written[stream] + np.arange(len(next(iter(values.values()))))
        self.claim(int(rows[-1]) + 1)
        for name, column in self._columns.items():
            column[stream, rows % self.capacity] = values.get(name, self._defaults[name])
        self.written[stream] += len(rows)

    def view(self, name: str, stream: int) -> np.ndarray:
        """Give all of a stream's values without copying them. It must not have evicted any."""
        assert not self.oldest[stream]
        return self._columns[name][stream, : self.written[stream]]

    def read(self, name: str, streams: np.ndarray | int, rows: np.ndarray) -> np.ndarray:
        """Copy values out. ``streams`` and ``rows`` broadcast against each other."""
        return self._columns[name][streams, rows % self.capacity]

    def read_all(self, streams: np.ndarray, rows: np.ndarray, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Do :meth:`read` for several columns, faster."""
        places, columns = streams * self._slots + rows % self.capacity, self._columns
        return {name: columns[name].reshape(-1, *self.layout[name].shape).take(places, 0) for name in names}

    def write(self, name: str, streams: np.ndarray | int, rows: np.ndarray, values: np.ndarray | bool) -> None:
        """Replace values in rows that are still held."""
        slots = rows % self.capacity
        self._columns[name][streams, slots] = values
        self._columns[_EDITED][streams, slots] = True

    def edited(self) -> tuple[np.ndarray, np.ndarray]:
        """Give the stream and the number of each row that :meth:`write` changed since :meth:`forget_edits`."""
        streams, slots = self._columns[_EDITED][:, : self._claimed].nonzero()
        oldest = self.oldest[streams]
        return streams, oldest + (slots - oldest) % self.capacity

    def forget_edits(self) -> None:
        """Count all rows as unedited."""
        self._columns[_EDITED][:, : self._claimed] = False

    def chunks(self, starts: np.ndarray, stops: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Walk a range of rows of each stream in turn, a few at a time."""
        for stream, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            for first in range(start, stop, self.chunk_rows):
                yield stream, np.arange(first, min(first + self.chunk_rows, stop))

    def prefetch(self, name: str, streams: np.ndarray, starts: np.ndarray, length: int) -> None:
        """Have a disk read several stretches of a column at once, where :meth:`read` would wait for each page."""
        if self.on_disk:
            for stream, slot in zip(streams.tolist(), (starts % self.capacity).tolist(), strict=True):
                self._block.prefetch(*self._byte_range(name, stream, slot, min(slot + length, self._slots)))

    def plan(self) -> None:
        """Raise unless the whole capacity fits somewhere. If that is the disk, go there now."""
        _, folder = self.placement.find_room(self.row_bytes, self.capacity * len(self.written), self._block.folder)
        if folder is not None:
            self._move(self.capacity, folder)

    def reserve(self, rows: int) -> None:
        """Find room for ``rows`` rows in each stream, up to the capacity, or raise. Rows move to disk if need be."""
        needed, count = min(rows, self.capacity), len(self.written)
        if needed > self._slots:
            room, folder = self.placement.find_room(self.row_bytes, needed * count, self._block.folder)
            # Doubling keeps moves rare. Skipping the upper half keeps old and new rows together within the capacity.
            wanted = max(needed, 2 * self._slots)
            self._move(min(room // count, self.capacity if 2 * wanted > self.capacity else wanted), folder)

    def claim(self, rows: int) -> None:
        """Make it safe to write the first ``rows`` rows of each stream."""
        if min(rows, self.capacity) <= self._claimed:
            return
        self.reserve(rows)
        claimed = min(rows + self.chunk_rows // len(self.written), self._slots)
        for name, column in self._columns.items():
            for stream in range(len(self.written) if self.on_disk else 0):
                self._block.claim(*self._byte_range(name, stream, self._claimed, claimed))
            if self._defaults[name]:  # for rows from a file that lacks the column
                column[:, self._claimed : claimed] = self._defaults[name]
        self._claimed = claimed

    def _move(self, slots: int, folder: Path | None) -> None:
        moved = Streams(len(self.written), self.capacity, self.layout, self.placement)
        moved._map(slots, folder)
        moved.claim(min(self.longest, self._claimed))
        for name, column in self._columns.items():
            for stream, held in enumerate(np.minimum(self.written, self._claimed)):
                moved._columns[name][stream, :held] = column[stream, :held]
        vars(self).update(vars(moved), written=self.written)

    def _map(self, slots: int, folder: Path | None) -> None:
        count, end = len(self.written), 0
        for name, size in self._sizes.items():
            self._offsets[name], end = end, end + _ALIGNMENT * (count * slots * size // _ALIGNMENT + 1)
        self._slots, self._block = slots, Block(end, folder)
        for name, (shape, dtype, *_) in self._stored.items():
            # A stream's rows are neighbours, so that a window is one read from a disk.
            self._columns[name] = np.ndarray((count, slots, *shape), dtype, self._block.bytes, self._offsets[name])

    def _byte_range(self, name: str, stream: int, first_slot: int, end_slot: int) -> tuple[int, int]:
        size = self._sizes[name]
        return self._offsets[name] + (stream * self._slots + first_slot) * size, (end_slot - first_slot) * size


class Contents(NamedTuple):
    """All that a buffer saves."""

    streams: Streams
    queue_start: np.ndarray  # each stream's first row that the online queue has yet to serve
    stamp: str | None  # shared with an agent that was saved at the same step
