"""Where replay's bytes live: in memory, or in a mapped file."""

import mmap
import os
import tempfile
import warnings
import weakref
from dataclasses import dataclass
from pathlib import Path

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.room import available_disk, available_memory, is_in_memory, temporary_disk_folder

# Training needs memory too, and checkpoints need disk.
_MEMORY_SHARE, _DISK_SHARE = 0.7, 0.9
_ZEROS_AT_ONCE = 2**24


class NoRoomError(DreamerError):
    """Replay fits neither in memory nor on the disk."""


class Block:
    """Zeroed bytes that cost nothing until they are written.

    On disk they are a file with no name, which nothing else can open and which the system removes when the block is
    dropped or the process ends, however it ends.
    """

    def __init__(self, size: int, folder: Path | None = None) -> None:
        self.folder = folder
        if folder is None:
            # A fork must not share it. Windows has no fork, and would charge for a private copy on top.
            self.bytes = mmap.mmap(-1, size, access=mmap.ACCESS_WRITE if os.name == "nt" else mmap.ACCESS_COPY)
            return
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(size)
        self.bytes = mmap.mmap(self._file.fileno(), size)
        if hasattr(mmap, "MADV_RANDOM"):
            self.bytes.madvise(mmap.MADV_RANDOM)  # or the system would read megabytes around each window

    def claim(self, start: int, size: int) -> None:
        """Take disk space for a range before writing it. A write to a mapped file on a full disk kills the process."""
        if not size:
            return
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), start, size)
            elif hasattr(os, "pwrite"):  # macOS. On Windows, the file took its space when it was made.
                for first in range(start, start + size, _ZEROS_AT_ONCE):
                    os.pwrite(self._file.fileno(), bytes(min(_ZEROS_AT_ONCE, start + size - first)), first)
        except OSError as error:
            raise NoRoomError(
                f"Replay cannot grow in {self.folder}: {error.strerror}. Free some space there, or lower buffer_size."
            ) from error

    def prefetch(self, start: int, size: int) -> None:
        """Have the disk begin to read a range."""
        if hasattr(mmap, "MADV_WILLNEED"):
            self.bytes.madvise(mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, size + start % mmap.PAGESIZE)


@dataclass(frozen=True)
class Placement:
    """The user's ``storage`` and ``folder``."""

    storage: str = "auto"
    folder: str | None = None

    def find_room(self, row_bytes: int, needed: int, on_disk: Path | None) -> tuple[int, Path | None]:
        """Find a place for ``needed`` rows. Give the rows that fit there, and its folder, or ``None`` for memory.

        :param on_disk: Where the rows already are, if on disk
        """
        need = f"Replay needs {_gigabytes(needed * row_bytes)} for {needed:,} rows"
        memory = int(_MEMORY_SHARE * available_memory())
        if self.storage != "disk" and on_disk is None and needed * row_bytes <= memory:
            return memory // row_bytes, None
        if self.storage == "memory":
            raise NoRoomError(
                f"{need}, and {_gigabytes(memory)} of memory can be spared. Set buffer_size="
                f"{_round_down(memory // row_bytes)} or less, or storage='disk' in replay_buffer_kwargs."
            )
        folder = on_disk or (Path(self.folder).expanduser() if self.folder else temporary_disk_folder())
        disk = int(_DISK_SHARE * available_disk(folder))
        if is_in_memory(folder):
            disk = min(disk, memory)
        if needed * row_bytes > disk:
            most = disk if self.storage == "disk" else max(disk, memory)
            raise NoRoomError(
                f"{need}, but only {_gigabytes(memory)} of memory and {_gigabytes(disk)} of disk in {folder} can be "
                f"spared. Set buffer_size={_round_down(most // row_bytes)} or less, or name a folder on a larger disk "
                f"in replay_buffer_kwargs{'' if self.folder else ' or in the variable TMPDIR'}."
            )
        if self.storage == "auto" and on_disk is None:
            warnings.warn(
                f"{need}, and {_gigabytes(memory)} of memory can be spared, so it is kept on disk in {folder}. "
                "To choose, set storage or folder in replay_buffer_kwargs, or lower buffer_size.",
                stacklevel=1,
            )
        return disk // row_bytes, folder


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _round_down(rows: int) -> int:
    """Keep two digits, after a margin, so that the size still fits when the user comes back with it."""
    rows = int(0.95 * rows)
    return rows - rows % 10 ** max(len(str(rows)) - 2, 0)
