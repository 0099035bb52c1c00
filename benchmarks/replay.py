"""Measure replay at scale on Linux: memory, sampling time, overhead on disk, and the cost of a checkpoint.

It needs about 26 GB of free disk.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium import spaces

from benchmarks.tables import command_line, markdown, publish
from sb3_dreamer import SequenceReplayBuffer
from sb3_dreamer.replay.journal import Journal

ENVS, EPISODE_STEPS = 16, 500
FRAME = spaces.Box(0, 255, (3, 64, 64), np.uint8)
FRAME_BYTES = 3 * 64 * 64


def make_buffer(rows: int, storage: str, folder: Path) -> SequenceReplayBuffer:
    """Make a buffer of 64 x 64 RGB frames and six continuous actions."""
    return SequenceReplayBuffer(rows, FRAME, spaces.Box(-1, 1, (6,)), "cpu", ENVS, storage=storage, folder=folder)


def add_rows(buffer: SequenceReplayBuffer, rows: int) -> None:
    """Add steps until there are ``rows`` more rows."""
    rng, goal, step = np.random.default_rng(0), buffer.streams.written.sum() + rows, 0
    frames = rng.integers(256, size=(ENVS, *FRAME.shape), dtype=np.uint8)
    while buffer.streams.written.sum() < goal:
        step += 1
        dones = np.full(ENVS, step % EPISODE_STEPS == 0)
        buffer.add(frames, frames, np.zeros((ENVS, 6)), np.zeros(ENVS), dones, [{}] * ENVS)


def anonymous_megabytes() -> float:
    """Give this process's memory that no file backs. Cached pages of a file can be taken back at any time."""
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024 / 1e6


def sampling_milliseconds(buffer: SequenceReplayBuffer) -> float:
    """Time one batch of 16 sequences of 64 frames."""
    began = time.perf_counter()
    buffer.sample(16)
    return 1e3 * (time.perf_counter() - began)


def measure_sampling(rows: int, folder: Path) -> Iterator[tuple[str, str]]:
    """Fill a small and a large buffer on disk, and sample them in turns."""
    buffers = [make_buffer(size, "disk", folder) for size in (rows // 10, rows)]
    for buffer in buffers:
        add_rows(buffer, buffer.buffer_size)
    os.sync()
    timings = [[sampling_milliseconds(buffer) for buffer in buffers] for _ in range(200)]
    small, large = (statistics.median(column) for column in zip(*timings, strict=True))
    yield f"A batch of 16 x 64 from disk, at {rows // 10:,} and at {rows:,} rows", f"{small:.1f} ms, {large:.1f} ms"
    yield "Anonymous memory with both of those buffers", f"{anonymous_megabytes():.0f} MB"
    used = os.fstat(buffers[1].streams._block._file.fileno()).st_blocks * 512
    yield "Overhead over the frames' own bytes, on disk", f"{used / (rows * FRAME_BYTES) - 1:.2%}"

    journal, seconds = Journal(folder / "journal"), []
    for _ in range(2):
        began = time.perf_counter()
        journal.save(buffers[1])
        seconds.append(time.perf_counter() - began)
        add_rows(buffers[1], rows // 100)
    yield f"A checkpoint of {rows:,} rows, and one {rows // 100:,} rows later", "{:.0f} s, {:.1f} s".format(*seconds)


def measure_wrapping(rows: int, folder: Path) -> Iterator[tuple[str, str]]:
    """Fill a buffer in memory, and then write it over three times while sampling."""
    before, buffer, used = anonymous_megabytes(), make_buffer(rows, "memory", folder), []
    add_rows(buffer, rows)
    overhead = 1e6 * (anonymous_megabytes() - before) / (rows * FRAME_BYTES) - 1
    for wrap in range(4):
        for _ in range(20):
            add_rows(buffer, rows // 20 if wrap else 0)
            buffer.sample(16)
        used.append(anonymous_megabytes() - before)
    yield f"Memory for {rows:,} rows, when full and after each wrap", f"{', '.join(f'{mb:.0f}' for mb in used)} MB"
    yield "Overhead over the frames' own bytes, in memory", f"{overhead:.2%}"
    buffer.save(folder / "replay.pkl")
    saved = (folder / "replay.pkl").stat().st_size
    yield "Overhead over the frames' own bytes, in a replay file", f"{saved / (rows * FRAME_BYTES) - 1:.2%}"
    (folder / "replay.pkl").unlink()


def main() -> None:
    """Run the command."""
    parser = command_line(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--folder", default="/var/tmp", help="on the disk to measure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        figures = [*measure_wrapping(options.rows // 10, Path(folder)), *measure_sampling(options.rows, Path(folder))]
    publish("replay", markdown(["Measure", "Result"], figures), options.keep)


if __name__ == "__main__":
    main()
