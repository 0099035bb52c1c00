"""Writing to a disk that may be full: what cannot be written now waits in memory until there is room."""

import os
import threading
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sb3_dreamer.files.atomic import replacing

RETRY_SECONDS = 10.0


class Backlog:
    """Whole files. Of each kind, only the newest waits."""

    def __init__(self) -> None:
        self.waiting: dict[str, Mapping[Path, bytes]] = {}
        self._failed_at = 0.0

    def write(self, kind: str, files: Mapping[Path, bytes]) -> None:
        """Replace ``files``, now or later."""
        self.waiting[kind] = files
        self.retry(at_once=True)

    def retry(self, at_once: bool = False) -> None:
        """Try to write what is waiting, unless that has only just failed."""
        for kind in list(self.waiting) if at_once or time.monotonic() - self._failed_at > RETRY_SECONDS else ():
            try:
                for path, content in self.waiting[kind].items():
                    with replacing(path) as file:
                        file.write(content)
                del self.waiting[kind]
            except OSError as error:
                self._failed_at = time.monotonic()
                warnings.warn(f"The {kind} will be written once it can be. {error}", stacklevel=1)


class GrowingFile:
    """A log that only ever gains whole records.

    :param header: What an empty file begins with
    """

    def __init__(self, path: Path, header: bytes = b"") -> None:
        self._path, self._header = path, header
        self._waiting, self._lock = bytearray(), threading.Lock()

    def write(self, record: bytes) -> None:
        """Append ``record``, after any that are waiting."""
        with self._lock:
            self._waiting += record
            with suppress(OSError), self._path.open("ab", buffering=0) as file:
                content = self._waiting if (size := file.tell()) else self._header + self._waiting
                if file.write(content) == len(content):
                    self._waiting.clear()
                else:
                    os.truncate(self._path, size)

    def flush(self) -> None:
        """Try again to append what is waiting."""
        self.write(b"")

    close = flush
