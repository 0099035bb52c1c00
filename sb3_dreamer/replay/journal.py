"""Saving a buffer again and again, each time at the cost of what is new. docs/checkpoints.md has the format."""

import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.replay.files import Rows, opened_replay, read_columns, write_columns
from sb3_dreamer.replay.storage import Contents, Streams

Index = dict[str, Any]


class Journal:
    """A folder of files that never change. An index, which is plain JSON, lists those that make up one state.

    Each save adds a file of the new rows and a file of the edits to older ones.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._streams: Streams | None = None
        self._index: Index = {}

    def save(self, buffer: SequenceReplayBuffer) -> Index:
        """Write what has changed since the last :meth:`save` or :meth:`load`, and give the index of the whole."""
        streams, queue_start, stamp = buffer.contents
        nothing: Index = {"written": streams.oldest, "rows": [], "edits": []}
        # Somebody may have freed space here. The rows are still in the buffer, so they are simply written again.
        is_intact = streams is self._streams and all((self.folder / name).exists() for name in _files(self._index))
        before = self._index if is_intact else nothing
        starts, stops = np.maximum(before["written"], streams.oldest), streams.written
        row_files = [entry for entry in before["rows"] if (entry["stops"] > streams.oldest).any()]
        edit_files = list(before["edits"])
        if (starts < stops).any():
            entry = {"file": _new_name("rows"), "starts": starts.tolist(), "stops": stops.tolist()}
            write_columns(self.folder / entry["file"], {}, streams, streams.layout, _rows_of(streams, entry))
            row_files.append(entry)

        edited_streams, edited_rows = streams.edited()
        is_old = edited_rows < starts[edited_streams]
        places = edited_streams[is_old], edited_rows[is_old]
        old_counts = starts - streams.oldest
        if sum(entry["count"] for entry in edit_files) + is_old.sum() > 2 * old_counts.sum():
            # The edits have outgrown what they edit. One file of all rows' values takes their place.
            every_row = [np.arange(first, stop) for first, stop in zip(streams.oldest, starts, strict=True)]
            edit_files, places = [], (np.repeat(np.arange(len(starts)), old_counts), np.concatenate(every_row))
        if len(places[0]):
            edit_files.append({"file": _new_name("edits"), "count": len(places[0])})
            metadata = {"streams": places[0].tolist(), "rows": places[1].tolist()}
            path = self.folder / edit_files[-1]["file"]
            write_columns(path, metadata, streams, _editable(streams), _places_in(streams, metadata))

        index = {"capacity": streams.capacity, "written": stops.tolist(), "queue_start": queue_start.tolist()}
        return self._remember(streams, index | {"stamp": stamp, "rows": row_files, "edits": edit_files})

    def load(self, buffer: SequenceReplayBuffer, index: Index) -> None:
        """Replace the buffer's rows by those of ``index``."""
        like, written = buffer.streams, np.array(index["written"], np.int64)
        if len(written) != len(like.written):
            raise DreamerError(f"{self.folder} holds the replay of {len(written)} env(s), not {len(like.written)}.")
        streams = Streams(len(written), index["capacity"], like.layout, like.placement)
        streams.claim(int(written.max()))
        streams.written[:] = written
        for entry in index["rows"]:
            with opened_replay(self._path(entry)) as (archive, metadata):
                read_columns(archive, metadata, streams, streams.layout, _rows_of(streams, entry))
        for entry in index["edits"]:
            with opened_replay(self._path(entry)) as (archive, metadata):
                names = [name for name in _editable(streams) if name in metadata["columns"]]
                read_columns(archive, metadata, streams, names, _places_in(streams, metadata))
        buffer.contents = Contents(streams, np.array(index["queue_start"], np.int64), index["stamp"])
        self._remember(streams, index)

    def prune(self, kept: Iterable[Index]) -> None:
        """Remove the files that neither the ``kept`` indices nor the next save need."""
        needed = {name for index in (*kept, self._index) for name in _files(index)}
        for path in self.folder.iterdir() if self.folder.exists() else ():
            if path.name not in needed and path.suffix in (".npz", ".partial"):
                path.unlink()

    def _remember(self, streams: Streams, index: Index) -> Index:
        self._streams, self._index = streams, index
        streams.forget_edits()
        return index

    def _path(self, entry: dict[str, Any]) -> Path:
        if not (path := self.folder / Path(entry["file"]).name).is_file():
            raise DreamerError(f"{path} is missing. Copy the whole run folder.")
        return path


def _files(index: Index) -> list[str]:
    return [entry["file"] for kind in ("rows", "edits") for entry in index.get(kind, ())]


def _new_name(kind: str) -> str:
    return f"{kind}-{uuid.uuid4().hex[:12]}.npz"


def _editable(streams: Streams) -> list[str]:
    return [name for name, column in streams.layout.items() if column.editable]


def _rows_of(streams: Streams, entry: dict[str, Any]) -> Rows:
    return lambda: streams.chunks(np.array(entry["starts"]), np.array(entry["stops"]))


def _places_in(streams: Streams, metadata: dict[str, Any]) -> Rows:
    def walk() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for first in range(0, len(metadata["rows"]), streams.chunk_rows):
            chunk = slice(first, first + streams.chunk_rows)
            yield np.array(metadata["streams"][chunk]), np.array(metadata["rows"][chunk])

    return walk
