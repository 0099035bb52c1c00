"""Writing files so that a kill, a full disk or an exception leaves the previous one whole."""

import glob
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sb3_dreamer.files.names import File, path_to_write

_ABANDONED_AFTER = 600  # seconds without a write, after which a partial file's writer is taken for dead
# Windows refuses to replace a file that is open, as it briefly is in a virus scanner or in another process's load().
_PAUSES_FOR_READERS = (0.1, 0.4, 1.5, 3.0) if sys.platform == "win32" else ()


@contextmanager
def replacing(target: File, suffix: str = "") -> Iterator[Any]:
    """Give a file to write, which takes the place of ``target`` once it is whole and on the disk.

    :param target: A path, read as SB3 reads it, or a file that the caller opened and will close
    :param suffix: That of the kind of file; see :func:`path_to_write`
    """
    if not isinstance(target, str | os.PathLike):
        yield target
        return
    path = path_to_write(target, suffix).resolve()  # a link keeps pointing at the file
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        with path.open("wb") as file:
            yield file
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:50]}."
    for leftover in path.parent.glob(f"{glob.escape(prefix)}*.partial"):
        with suppress(OSError):
            if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER:
                leftover.unlink()
    partial = path.with_name(f"{prefix}{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(path, partial)
        rename_durably(partial, path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # PyTorch hides a full disk behind its own
        if isinstance(cause, OSError) and cause.errno is not None:
            raise OSError(cause.errno, cause.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def rename_durably(source: Path, target: Path) -> None:
    """Rename, and make the new name survive a power cut where the system can."""
    for pause in _PAUSES_FOR_READERS:
        try:
            source.replace(target)
            break
        except PermissionError:
            time.sleep(pause)
    else:
        source.replace(target)
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
