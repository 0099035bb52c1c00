"""Opening the zip archives that agents and replay are saved in, whatever has happened to them."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stable_baselines3.common.save_util import open_path

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.names import File, is_nested, path_to_read, refuse_other_kind

_MOST_EXPANSION = 1100  # deflate reaches 1032
_OTHER_FILES = {b"\x80": "a pickle, such as SAC's replay or VecNormalize's statistics", b"\x08": "an ONNX graph"}


class NewerFormatError(DreamerError):
    """A file that only a later release can read."""


@contextmanager
def opened_archive(path: File, suffix: str, kind: str) -> Iterator[zipfile.ZipFile]:
    """Open a path as SB3 does. Any failure to make sense of the contents becomes an error that names the file.

    :param kind: What the file should be, such as ``"replay file"``
    """
    file = open_path(path_to_read(path, suffix) if isinstance(path, str | os.PathLike) else path, "r")
    try:
        if not (size := file.seek(0, os.SEEK_END)):
            raise ValueError("it is empty")
        if not zipfile.is_zipfile(file):
            file.seek(0)
            if (start := file.read(2)) == b"PK":
                raise ValueError("it was cut short")
            other = _OTHER_FILES.get(start[:1], "no zip archive")
            raise DreamerError(f"{path} is {other}, so it is no {kind}. Name a file that Dreamer saved as one.")
        refuse_other_kind(path, file, suffix)
        with zipfile.ZipFile(file) as archive:
            if is_nested(archive):
                raise ValueError("it was cut short, or has bytes missing or added")
            claimed = sum(m.file_size / (_MOST_EXPANSION if m.compress_type else 1) for m in archive.infolist())
            if claimed > size:
                raise ValueError(f"it claims more than its {size} bytes can hold")
            yield archive
    except DreamerError:
        raise
    except Exception as error:  # zipfile, NumPy and pickle raise a dozen kinds between them
        cause = error.args[0] if isinstance(error, KeyError) else error
        raise DreamerError(f"{path} is not a whole {kind}: {cause}. Use another copy, or an earlier save.") from error
    finally:
        if file is not path:
            file.close()


def read_json(archive: zipfile.ZipFile, name: str) -> dict[str, Any]:
    """Read a member that holds a JSON object."""
    if not isinstance(content := json.loads(archive.read(name)), dict):
        raise ValueError(f"its {name} is no JSON object")
    return content


def refuse_newer(path: object, version: int, newest_known: int) -> None:
    """Refuse a format that this release cannot know."""
    if version > newest_known:
        raise NewerFormatError(
            f"{path} has format {version}, from a newer release of sb3_dreamer; this one reads up to "
            f"{newest_known}. Upgrade to open it."
        )
