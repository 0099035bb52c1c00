"""The replay file: a NumPy ``.npz`` archive with no pickle in it. docs/checkpoints.md describes the format."""

import json
import math
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.archives import opened_archive, read_json, refuse_newer
from sb3_dreamer.files.atomic import replacing
from sb3_dreamer.files.names import File
from sb3_dreamer.replay.placement import NoRoomError
from sb3_dreamer.replay.storage import Contents, Streams
from sb3_dreamer.spaces.composite import COMPOSITE_SPACES, parts_of
from sb3_dreamer.spaces.discrete import classes_and_starts
from sb3_dreamer.spaces.observations import subspaces

FORMAT_VERSION = 1
_FEWEST_ROWS_DEALT = 1024  # to a stream, so that a small file is not cut into pieces shorter than a sequence

Rows = Callable[[], Iterable[tuple[Any, np.ndarray]]]  # walks (streams, row numbers), once for each column


def write_replay(path: File, contents: Contents, description: dict[str, Any]) -> None:
    """Write the rows held: each stream in turn, oldest row first."""
    streams = contents.streams
    metadata = {
        "spaces": description,
        "rows": (streams.written - streams.oldest).tolist(),
        "queue_start": np.maximum(contents.queue_start - streams.oldest, 0).tolist(),
        "stamp": contents.stamp,
    }
    write_columns(path, metadata, streams, streams.layout, lambda: streams.chunks(streams.oldest, streams.written))


def read_replay(path: File, like: Streams, description: dict[str, Any]) -> Contents:
    """Undo :func:`write_replay`, into as many streams as ``like`` has, and as large or, if need be, larger."""
    with opened_replay(path) as (archive, metadata):
        if metadata["spaces"] != description:
            raise DreamerError(
                f"{path} was collected with the spaces {str(metadata['spaces'])[:1000]}, but this agent has "
                f"{str(description)[:1000]}. Load it into an agent of the same env."
            )
        saved, queue_start = _counts(metadata, "rows"), _counts(metadata, "queue_start")
        if saved.shape != queue_start.shape or (queue_start > saved).any():
            raise ValueError("its queue does not fit its rows")
        if sum(saved.tolist()) > archive.getinfo("is_first.npy").file_size:
            raise ValueError("it claims more rows than it holds")
        held = saved if len(saved) == len(like.written) else _deal(int(saved.sum()), len(like.written))
        streams = Streams(len(held), max(like.capacity, int(held.max())), like.layout, like.placement)
        try:
            streams.claim(int(held.max()))
        except NoRoomError as error:
            raise NoRoomError(f"{path} does not fit. {error}") from error
        streams.written[:] = held
        read_columns(archive, metadata, streams, streams.layout, lambda: streams.chunks(streams.oldest, held))
    if held is saved:
        return Contents(streams, queue_start, metadata.get("stamp"))
    _mark_joins(streams, saved)
    return Contents(streams, held.copy(), None)


def write_columns(path: File, metadata: dict[str, Any], streams: Streams, names: Iterable[str], rows: Rows) -> None:
    """Write some rows of some columns, one array for each column."""
    names, count = list(names), sum(len(numbers) for _, numbers in rows())
    with replacing(path, "pkl") as file, zipfile.ZipFile(file, "w") as archive:
        metadata = {"format_version": FORMAT_VERSION, "columns": names, **metadata}
        archive.writestr("metadata.json", json.dumps(metadata, separators=(",", ":")))
        for name in names:
            shape, dtype, *_ = streams.layout[name]
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": dtype.str, "fortran_order": False, "shape": (count, *shape)}
                np.lib.format.write_array_header_1_0(member, header)
                for stream, numbers in rows():
                    if np.isscalar(stream):
                        streams.prefetch(name, np.array([stream]), numbers[:1], len(numbers))
                    member.write(streams.read(name, stream, numbers).tobytes())


def read_columns(
    archive: zipfile.ZipFile, metadata: dict[str, Any], streams: Streams, names: Iterable[str], rows: Rows
) -> None:
    """Undo :func:`write_columns`. Rows that ``streams`` has evicted since are passed over."""
    count, oldest = sum(len(numbers) for _, numbers in rows()), streams.oldest
    for name in names:
        shape, is_optional = streams.layout[name].shape, streams.layout[name].default is not None
        if is_optional and name not in metadata["columns"]:
            continue
        with archive.open(f"{name}.npy") as member:
            np.lib.format.read_magic(member)
            stored_shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(member)
            if is_optional and stored_shape[1:] != shape and archive.testzip() is None:
                continue  # such as the latents of other networks, which training fills in again
            if stored_shape != (count, *shape) or fortran_order or dtype.kind not in "biuf":
                raise ValueError(f"its {name} has shape {stored_shape} and type {dtype}, for {count} rows of {shape}")
            for stream, numbers in rows():
                data = member.read(len(numbers) * math.prod(shape) * dtype.itemsize)
                values = np.frombuffer(data, dtype).reshape(len(numbers), *shape)
                if dtype.kind == "f" and not is_optional and not np.isfinite(values).all():
                    raise ValueError(f"its {name} holds a NaN or an infinity")
                held = numbers >= oldest[stream]
                streams.write(name, np.broadcast_to(stream, held.shape)[held], numbers[held], values[held])
            if member.read(1):
                raise ValueError(f"its {name} is longer than its header says")


@contextmanager
def opened_replay(path: File) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    """Open what :func:`write_columns` wrote, and give its metadata too."""
    with opened_archive(path, "pkl", "replay file of Dreamer's") as archive:
        metadata = read_json(archive, "metadata.json")
        refuse_newer(path, metadata["format_version"], FORMAT_VERSION)
        yield archive, metadata


def describe_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> dict[str, Any]:
    """Put as JSON all about the spaces that stored rows depend on."""

    def describe(space: Any) -> dict[str, Any]:
        if isinstance(space, spaces.Box):
            return {"shape": list(space.shape), "bytes": bool(space.dtype == np.uint8)}
        classes, starts = classes_and_starts(space)
        return {"shape": list(space.shape), "classes": classes.tolist(), "starts": starts.tolist()}

    def with_bounds(space: Any) -> dict[str, Any]:
        """Continuous actions are stored relative to theirs."""
        bounds = {"low": space.low, "high": space.high} if isinstance(space, spaces.Box) else {}
        return describe(space) | {name: bound.astype(np.float32).ravel().tolist() for name, bound in bounds.items()}

    observation = [{"key": str(key), **describe(space)} for key, space in subspaces(observation_space).items()]
    if not isinstance(action_space, COMPOSITE_SPACES):
        return {"observation": observation, "action": with_bounds(action_space)}
    parts = [{"path": list(map(str, path)), **with_bounds(space)} for path, space in parts_of(action_space)]
    return {"observation": observation, "action": {"parts": parts}}


def _counts(metadata: dict[str, Any], name: str) -> np.ndarray:
    values = metadata[name]
    if not (isinstance(values, list) and values and all(type(n) is int and 0 <= n < 2**48 for n in values)):
        raise ValueError(f"its {name} are no counts that a buffer can have")
    return np.array(values, np.int64)


def _deal(rows: int, count: int) -> np.ndarray:
    """Share rows out among another number of streams."""
    share = max(math.ceil(rows / count), _FEWEST_ROWS_DEALT)
    return (rows - share * np.arange(count)).clip(0, share)


def _mark_joins(streams: Streams, saved: np.ndarray) -> None:
    """End an episode wherever one env's rows now run into another's."""
    ends, total = streams.written.cumsum(), saved.sum()
    joins = np.unique(saved.cumsum())
    joins = joins[(joins > 0) & (joins < total)]
    for name, places in (("is_last", joins - 1), ("is_first", joins)):
        stream = np.searchsorted(ends, places, side="right")
        streams.write(name, stream, places - (ends - streams.written)[stream], True)
