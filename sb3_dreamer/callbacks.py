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

    def _on_training_start(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._updates, self._rollouts = self.model._n_updates, 0
        self._profiler = torch.profiler.profile()
        self._advance()

    def _on_rollout_start(self) -> None:
        if self.model._n_updates > self._updates:
            self._updates, self._rollouts = self.model._n_updates, self._rollouts + 1
            self._advance()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        position = self._rollouts - self._skip - self._warmup
        if position >= self._active:
            return
        warnings.warn("Training ended before the profiler's window did. Lower skip, or train for longer.", stacklevel=1)
        if position >= -self._warmup:
            if position < 0:
                self._profiler.start_trace()
            self._write()

    def _advance(self) -> None:
        position = self._rollouts - self._skip - self._warmup
        if position == -self._warmup:
            self._profiler.prepare_trace()
        if position == 0:
            self._profiler.start_trace()
        if position == self._active:
            self._write()

    def _write(self) -> None:
        self._profiler.stop_trace()
        self._profiler.export_chrome_trace(str(self._path))
        if self.verbose:
            print(f"Profiler trace written to {self._path}")
