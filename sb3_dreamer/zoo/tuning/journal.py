"""Optuna's journal file, made to outlast a write that was cut short."""

import json
import time
from pathlib import Path
from typing import Any

from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.storages.journal._file import get_lock_file

from sb3_dreamer.runtime.interruptions import pending_signal

WAIT_FOR_ROOM = 20.0  # seconds
_STALE_LOCK = 5  # seconds after which its holder is taken for dead
_RECORD = b'{"op_code"'


class MendedJournal(JournalFileBackend):
    """Overwrites what is left of a torn record with spaces, which JSON passes over.

    That needs no room on the disk, and moves nothing under the other workers that are reading the file.
    """

    def __init__(self, path: str) -> None:
        # The default lock, a symbolic link, needs privileges on Windows.
        super().__init__(path, JournalFileOpenLock(path, _STALE_LOCK))
        self._path, self._gives_up_at = Path(path), float("inf")
        if self._torn_parts():
            self._mend()

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        """Append, and on a full disk wait a while for room."""
        while True:
            try:
                self._mend(only_the_end=True)
                super().append_logs(logs)
                self._gives_up_at = float("inf")
                return
            except OSError:
                self._gives_up_at = min(self._gives_up_at, time.monotonic() + WAIT_FOR_ROOM)
                if time.monotonic() >= self._gives_up_at or pending_signal():
                    raise
                time.sleep(0.2)

    def _mend(self, only_the_end: bool = False) -> None:
        with get_lock_file(self._lock), self._path.open("r+b") as file:
            file.seek(max(file.seek(0, 2) - 1, 0))
            for start, length in [] if only_the_end and file.read() in (b"", b"\n") else self._torn_parts():
                file.seek(start)
                file.write(b" " * length)

    def _torn_parts(self) -> list[tuple[int, int]]:
        """Give the start and the length of each. A whole record may have been appended right after one."""
        parts, start = [], 0
        with self._path.open("rb") as file:
            for line in file:
                if not _is_whole(line):
                    last = line.rfind(_RECORD)
                    parts.append((start, last if last > 0 and _is_whole(line[last:]) else len(line)))
                start += len(line)
        return parts


def _is_whole(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line), dict) and line.endswith(b"\n")
    except ValueError:
        return False
