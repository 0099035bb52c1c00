"""Where the time goes."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.envs.attributes import frames_per_step


class Stopwatch:
    """Times named phases of one thread on the host, and marks them as regions for ``torch.profiler``."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._nested = 0.0
        self.beside: Stopwatch | None = None  # a background learner's
        self._training_began: tuple[float, int] | None = None
        self.restart(0, 0, 0)

    def restart(self, steps: int, updates: int, replayed_rows: int) -> None:
        """Begin a new interval at these counts."""
        self._started, self._counts = time.perf_counter(), (steps, updates, replayed_rows)
        self._seconds, self._nested = defaultdict(float), 0.0
        if self.beside is not None:
            self.beside.restart(steps, updates, replayed_rows)

    def begin_run(self, steps: int, updates: int, replayed_rows: int) -> None:
        """Begin the first interval of a run."""
        self._training_began = None
        self.restart(steps, updates, replayed_rows)

    def note_training(self, steps: int) -> None:
        """Note that updates have run. The quick steps before the first of them say nothing about the time left."""
        self._training_began = self._training_began or (time.perf_counter(), steps)

    def seconds_left(self, steps: int, total_steps: float) -> float | None:
        """Estimate the rest of a run from its pace since training began, if it has."""
        if self._training_began is None or steps <= self._training_began[1] or total_steps == math.inf:
            return None
        began, first_step = self._training_began
        return max(total_steps - steps, 0) * (time.perf_counter() - began) / (steps - first_step)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Add the time of a block to ``name``, less that of the phases inside it."""
        started, outer, self._nested = time.perf_counter(), self._nested, 0.0
        try:
            if torch.autograd.profiler._is_profiler_enabled:
                with torch.profiler.record_function(f"dreamer/{name}"):
                    yield
            else:
                yield
        finally:
            elapsed = time.perf_counter() - max(started, self._started)  # a callback may have begun a new interval
            self._seconds[name] += elapsed - self._nested
            self._nested = outer + elapsed

    def record(self, logger: Logger, env: VecEnv | None, device: torch.device, *counts: int) -> None:
        """Log the rates and each phase's share of the interval that ends at ``counts``, and begin the next."""
        elapsed = time.perf_counter() - self._started
        steps, updates, rows = (now - before for now, before in zip(counts, self._counts, strict=True))
        logger.record("speed/frames_per_s", steps * frames_per_step(env) / elapsed)
        logger.record("speed/updates_per_s", updates / elapsed)
        logger.record("speed/replayed_steps_per_s", rows / elapsed)
        for name, seconds in {**self._seconds, "other": elapsed - sum(self._seconds.values())}.items():
            logger.record(f"time_share/{name}", seconds / elapsed)
        if self.beside is not None:
            for name, seconds in self.beside._seconds.copy().items():
                logger.record(f"time_share/{name}", seconds / elapsed)
        if device.type == "cuda":
            logger.record("speed/gpu_memory_mb", torch.cuda.max_memory_reserved(device) / 2**20)
        self.restart(*counts)
