"""How much memory and disk this process can still use."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# Where cgroups version 2 and version 1 keep a limit, the use, and the part of that which is reclaimable cache.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def available_memory(root: Path = Path("/")) -> int:
    """Count the bytes that the machine, and every container or job limit around this process, has left."""
    return max(min([psutil.virtual_memory().available, *_cgroup_headroom(root), *_address_space_headroom()]), 0)


def available_disk(folder: Path) -> int:
    """Count the bytes that are free where ``folder`` is or would be, and that this process can also map."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return max(min([shutil.disk_usage(existing).free, *(room // 2 for room in _address_space_headroom())]), 0)


def temporary_disk_folder() -> Path:
    """Give the system's temporary folder, unless that is itself in memory and ``/var/tmp`` is not."""
    default = Path(tempfile.gettempdir())
    return next((path for path in (default, Path("/var/tmp")) if path.is_dir() and not is_in_memory(path)), default)


def is_in_memory(folder: Path) -> bool:
    """Tell whether ``folder`` is on a file system that lives in memory."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")


def _cgroup_headroom(root: Path) -> Iterator[int]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, used, cache = _CGROUP_FILES[controller]
        # A limit may be set on any ancestor, and a container sees its own group as the top one.
        for ancestor in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controller / ancestor.relative_to("/")
            with suppress(OSError, ValueError):  # no such group here, or the limit is "max"
                headroom = int((folder / limit).read_text()) - int((folder / used).read_text())
                with suppress(OSError):
                    statistics = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                    headroom += sum(int(statistics.get(name, 0)) for name in cache)
                yield headroom


def _address_space_headroom() -> Iterator[int]:
    """Some clusters limit memory with ``ulimit -v``."""
    process = psutil.Process()
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        yield limit - process.memory_info().vms
