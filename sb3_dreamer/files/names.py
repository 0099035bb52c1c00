"""Which file a name stands for. An agent and its replay may be saved under one name, and neither replaces the other."""

import io
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from sb3_dreamer.errors import DreamerError

File = str | Path | io.BufferedIOBase

# Each kind of archive goes by its usual suffix.
_MEMBERS = {"zip": "data", "pkl": "metadata.json", "pth": "data.pkl"}
_KINDS = {
    "zip": "a saved agent. Open it with Dreamer.load",
    "pkl": "a replay file. Open it with model.load_replay_buffer",
    "pth": "a policy alone, or another file of PyTorch's. Open a policy with DreamerPolicy.load",
}


def kind_of(file: Any) -> str | None:
    """Give the usual suffix of the archive at a path or in a file, or ``None`` if it is no whole one of ours."""
    if isinstance(file, str | os.PathLike) and not os.path.isfile(file):
        return None
    with suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        if not is_nested(archive):
            names = {name.rpartition("/")[2] for name in archive.namelist()}
            return next((kind for kind, member in _MEMBERS.items() if member in names), None)
    return None


def is_nested(archive: zipfile.ZipFile) -> bool:
    """Tell whether ``zipfile`` has found an inner archive in place of the outer one, which is then damaged."""
    return min((member.header_offset for member in archive.infolist()), default=0) != 0


def path_to_write(name: str | os.PathLike, suffix: str) -> Path:
    """Add ``suffix`` to a name that has none, as SB3 does, or that is taken by a folder or by another kind of file."""
    path = Path(name)
    if suffix and not path.suffix:
        path = Path(f"{path}.{suffix}")
    while suffix and (path.is_dir() or kind_of(path) not in (None, suffix)):
        path = Path(f"{path}.{suffix}")
    return path


def path_to_read(name: str | os.PathLike, suffix: str) -> Path:
    """Find what was saved under a name. Refuse a folder, and say what to open in it."""
    for path in (path_to_write(name, suffix), Path(name), Path(f"{name}.{suffix}")):
        if path.is_file():
            return path
    if (folder := Path(name)).is_dir():
        files = sorted(folder.glob(f"*.{suffix}")) or sorted(folder.glob(f"*/*.{suffix}"))
        found = [repr(str(file)) for file in files[:50] if kind_of(file) == suffix]
        advice = f"one of the files in it: {', '.join(found[:5])}" if found else f"a .{suffix} file"
        raise DreamerError(f"{name} is a folder. Name {advice}.")
    return Path(name)


def refuse_other_kind(name: object, file: Any, suffix: str) -> None:
    """Refuse a healthy file that is meant for another call."""
    if (kind := kind_of(file)) and kind != suffix:
        raise DreamerError(f"{name} is {_KINDS[kind]}.")
