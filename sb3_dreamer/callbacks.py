"""Callbacks."""

import pathlib
import warnings

import torch
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dreamer.config.validation import Number


class ProfilerCallback(BaseCallback):
    """Writes a ``torch.profiler`` trace of a few updates and of the collection between them.

    The window is counted in rollouts that end in an update, so it begins after the random steps and the compilation.
    Open the trace in Perfetto or ``chrome://tracing``. Dreamer's phases are the regions named ``dreamer/...``.

    :param path: The JSON file to write
    :param skip: Such rollouts to let pass first
    :param warmup: Those to run under the profiler and discard
    :param active: Those to record
    :param verbose: 1 to print the path once the trace is written
    """

    def __init__(
        self, path: str | pathlib.Path, skip: int = 10, warmup: int = 2, active: int = 3, verbose: int = 0
    ) -> None:
        super().__init__(verbose)
        self._path = pathlib.Path(path)
        self._skip = Number(0, whole=True).check("skip", skip)
        self._warmup = Number(0, whole=True).check("warmup", warmup)
        self._active = Number(1, whole=True).check("active", active)
        self._profiler: torch.profiler.profile | None = None

    def _on_training_start(self) -> None:
        self._stop()  # the last run may have raised inside the window
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._updates = self.model._n_updates
        self._position = -self._skip - self._warmup  # recording starts at 0
        self._advance()

    def _on_rollout_start(self) -> None:
        if self.model._n_updates > self._updates:
            self._updates, self._position = self.model._n_updates, self._position + 1
            self._advance()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self._on_rollout_start()  # counts the last rollout's updates
        if self._position < self._active:
            warnings.warn("Training ended before the profiler's window did. Lower skip, or train longer.", stacklevel=1)
            self._stop()

    def _advance(self) -> None:
        if self._position == -self._warmup:
            self._profiler = torch.profiler.profile()
            self._profiler.prepare_trace()
        if self._position == 0 and self._profiler is not None:
            self._profiler.start_trace()
        if self._position == self._active:
            self._stop()

    def _stop(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        if self._position < 0:
            profiler.start_trace()  # a prepared profiler cannot be stopped otherwise
        profiler.stop_trace()
        if self._position >= 0:
            profiler.export_chrome_trace(str(self._path))
            if self.verbose:
                print(f"Profiler trace written to {self._path}")
