"""The replay file: a NumPy ``.npz`` archive with no pickle in it. docs/sb3.md describes the format."""

import io
import json
import pathlib
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.save_util import open_path

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.storage import LATENT, Streams
from sb3_dreamer.spaces.discrete import classes_and_starts
from sb3_dreamer.spaces.observations import subspaces

Path = str | pathlib.Path | io.BufferedIOBase

FORMAT_VERSION = 1
_CHUNK_ROWS = 1024


def write_replay(path: Path, streams: Streams, queue_start: np.ndarray, description: dict[str, Any]) -> None:
    """Write the rows that ``streams`` hold: each stream in turn, oldest row first."""
    rows_held = (streams.written - streams.oldest).tolist()
    metadata = {
        "format_version": FORMAT_VERSION,
        "spaces": description,
        "rows": rows_held,
        "queue_start": np.maximum(queue_start - streams.oldest, 0).tolist(),
    }
    with _opened(path, "w") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("metadata.json", json.dumps(metadata))
        for name, (shape, dtype) in streams.layout.items():
            header = {"descr": dtype.str, "fortran_order": False, "shape": (sum(rows_held), *shape)}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for stream, rows in _chunks(streams):
                    member.write(streams.read(name, stream, rows).tobytes())


def read_replay(path: Path, like: Streams, description: dict[str, Any]) -> tuple[Streams, np.ndarray]:
    """Undo :func:`write_replay`, into new streams as large as ``like`` or, if need be, larger."""
    with _opened(path, "r") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                metadata = json.loads(archive.read("metadata.json"))
                _check_fit(metadata, description, len(like.written), path)
                streams = _read_streams(archive, metadata["rows"], like)
        except DreamerError:
            raise
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            raise DreamerError(f"{path} is not a whole replay file from Dreamer.save_replay_buffer: {error}") from error
    return streams, np.array(metadata["queue_start"], np.int64)


def _read_streams(archive: zipfile.ZipFile, rows_held: list[int], like: Streams) -> Streams:
    streams = Streams(len(rows_held), max(like.capacity, *rows_held), like.layout)
    streams.reserve(max(rows_held))
    streams.written[:] = rows_held
    for name, (shape, dtype) in streams.layout.items():
        if name == LATENT and f"{name}.npy" not in archive.namelist():
            continue
        with archive.open(f"{name}.npy") as member:
            np.lib.format.read_magic(member)
            stored_shape, _, stored_dtype = np.lib.format.read_array_header_1_0(member)
            if name == LATENT and stored_shape[1:] != shape:
                continue  # they come from other networks; training fills them in again
            for stream, rows in _chunks(streams):
                data = member.read(len(rows) * np.dtype((stored_dtype, shape)).itemsize)
                streams.write(name, stream, rows, np.frombuffer(data, stored_dtype).reshape(-1, *shape).astype(dtype))
    return streams


def _chunks(streams: Streams) -> Iterator[tuple[int, np.ndarray]]:
    """Walk all rows a few at a time, so that no second copy of a large buffer is made."""
    for stream, (oldest, written) in enumerate(zip(streams.oldest.tolist(), streams.written.tolist(), strict=True)):
        for start in range(oldest, written, _CHUNK_ROWS):
            yield stream, np.arange(start, min(start + _CHUNK_ROWS, written))


def _check_fit(metadata: dict[str, Any], expected: dict[str, Any], expected_envs: int, path: Path) -> None:
    if metadata["format_version"] > FORMAT_VERSION:
        raise DreamerError(f"{path} was written by a newer release of sb3_dreamer. Upgrade to open it.")
    if metadata["spaces"] != expected:
        raise DreamerError(
            f"{path} was collected with the spaces {metadata['spaces']}, but this agent has {expected}. "
            "Load it into an agent of the same env."
        )
    if (n_envs := len(metadata["rows"])) != expected_envs:
        raise DreamerError(
            f"{path} was collected from {n_envs} env(s), but this agent has {expected_envs}. "
            f"Create or load the agent with {n_envs} env(s)."
        )


def describe_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> dict[str, Any]:
    """Put as JSON all about the spaces that stored rows depend on."""

    def describe(space: Any) -> dict[str, Any]:
        if isinstance(space, spaces.Box):
            return {"shape": list(space.shape), "bytes": bool(space.dtype == np.uint8)}
        classes, starts = classes_and_starts(space)
        return {"shape": list(space.shape), "classes": classes.tolist(), "starts": starts.tolist()}

    observation = [{"key": str(key), **describe(space)} for key, space in subspaces(observation_space).items()]
    return {"observation": observation, "action": describe(action_space)}


@contextmanager
def _opened(path: Path, mode: str) -> Iterator[Any]:
    """Open a path as SB3 opens its replay files. A file that the caller opened stays open."""
    file = open_path(path, mode, suffix="pkl")
    try:
        yield file
    finally:
        if file is not path:
            file.close()
