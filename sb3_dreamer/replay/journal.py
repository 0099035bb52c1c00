"""Saving a buffer again and again, each time at the cost of what is new. docs/checkpoints.md has the format."""

import tempfile
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.archives import NewerFormatError
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.replay.files import Rows, opened_replay, read_columns, read_replay, write_columns, write_replay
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

    def load(self, buffer: SequenceReplayBuffer, index: Index, sets_aside: bool = True) -> None:
        """Replace the buffer's rows by those of ``index``, but for any in a file that is damaged or gone.

        :param sets_aside: Rename such a file, so that :meth:`prune` leaves it
        """
        like, written = buffer.streams, np.array(index["written"], np.int64)
        faults = {name: fault for name in _files(index) if (fault := _fault(self.folder / Path(name).name))}
        lost = [entry for entry in index["rows"] if entry["file"] in faults]
        index = index | {kind: [e for e in index[kind] if e["file"] not in faults] for kind in ("rows", "edits")}
        streams = Streams(len(written), index["capacity"], like.layout, like.placement)
        streams.claim(int(written.max()))
        streams.written[:] = written
        for entry in index["rows"]:
            with opened_replay(self.folder / Path(entry["file"]).name) as (archive, metadata):
                read_columns(archive, metadata, streams, streams.layout, _rows_of(streams, entry))
        for entry in index["edits"]:
            with opened_replay(self.folder / Path(entry["file"]).name) as (archive, metadata):
                names = [name for name in _editable(streams) if name in metadata["columns"]]
                read_columns(archive, metadata, streams, names, _places_in(streams, metadata))
        contents = Contents(streams, np.array(index["queue_start"], np.int64), index["stamp"])
        if faults:
            contents = _closed_up(streams, lost)
            gone = (written - streams.oldest - contents.streams.written).sum()
            warnings.warn(f"Replay goes on without {gone:,} of its rows. {' '.join(faults.values())}", stacklevel=1)
        for path in (self.folder / Path(name).name for name in faults if sets_aside):
            with suppress(OSError):
                path.rename(path.with_suffix(".damaged"))
        if len(written) != len(like.written) or like.capacity > streams.capacity:  # another agent's buffer
            with tempfile.TemporaryFile() as file:
                write_replay(file, contents, {})
                contents = read_replay(file, like, {})
        buffer.contents = contents
        self._remember(streams, index)  # if the buffer has other streams by now, the next save writes them whole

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


def _fault(path: Path) -> str | None:
    """Check a whole file before any of it is read into the buffer."""
    try:
        with opened_replay(path) as (archive, _):
            if archive.testzip() is not None:
                raise ValueError("a checksum is wrong")
    except NewerFormatError:
        raise
    except (DreamerError, FileNotFoundError):
        return f"{path} is {'damaged' if path.exists() else 'missing'}."
    return None


def _closed_up(streams: Streams, lost: list[dict[str, Any]]) -> Contents:
    """Copy all rows but those of the ``lost`` files. An episode ends before each gap."""
    whole = Streams(len(streams.written), streams.capacity, streams.layout, streams.placement)

    def is_lost(stream: int, rows: np.ndarray) -> np.ndarray:
        gaps = [(each["starts"][stream] <= rows) & (rows < each["stops"][stream]) for each in lost]
        return np.any([rows >= streams.written[stream], *gaps], 0)

    for stream, rows in streams.chunks(streams.oldest, streams.written):
        if len(rows := rows[~is_lost(stream, rows)]):
            values = {name: streams.read(name, stream, rows) for name in streams.layout}
            values["is_first"] |= is_lost(stream, rows - 1)
            # The second part restores what a lost file of edits had marked.
            following = np.minimum(rows + 1, streams.written[stream] - 1)
            values["is_last"] |= is_lost(stream, rows + 1) | streams.read("is_first", stream, following)
            whole.extend(stream, values)
    return Contents(whole, whole.written.copy(), None)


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
