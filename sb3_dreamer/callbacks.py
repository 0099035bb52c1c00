"""Callbacks."""

import itertools
import pathlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium as gym
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, sync_envs_normalization

from sb3_dreamer.config.validation import Number
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.video import log_gif, play, render_frame, steps_per_second, tensorboard_writers

_VIDEO_SIDE = 320


class VideoCallback(BaseCallback):
    """Plays an episode into TensorBoard, as ``eval/video`` under IMAGES, now and then and at the end of training.

    It works with any SB3 algorithm. If the env cannot render, it warns as training starts, and training goes on.

    :param eval_env: An env of its own, with ``render_mode="rgb_array"``, wrapped like the training env
    :param video_freq: Calls between videos, each of which is one step of all the training envs
    :param max_steps: Steps after which a longer episode is cut off
    :param deterministic: As in ``predict``
    """

    _reports_only = True

    def __init__(
        self, eval_env: gym.Env | VecEnv, video_freq: int = 100_000, max_steps: int = 1000, deterministic: bool = True
    ) -> None:
        super().__init__()
        self.eval_env = eval_env if isinstance(eval_env, VecEnv) else DummyVecEnv([lambda: eval_env])
        self._video_freq = Number(1, whole=True).check("video_freq", video_freq)
        self._max_steps = Number(1, whole=True).check("max_steps", max_steps)
        self._deterministic = deterministic

    def _on_training_start(self) -> None:
        self._recorded_at: int | None = None
        self._writers = tensorboard_writers(self.logger)
        if not self._writers:
            warnings.warn("VideoCallback writes to TensorBoard, which is off. Set tensorboard_log.", stacklevel=1)
            return
        with self._giving_up_on_error():
            self.eval_env.reset()
            render_frame(self.eval_env)

    def _on_step(self) -> bool:
        if self.n_calls % self._video_freq == 0:
            self._record()
        return True

    def _on_training_end(self) -> None:
        if self.num_timesteps >= self.model._total_timesteps:  # whoever stops a run early is waiting for it
            self._record()

    def _record(self) -> None:
        if not self._writers or self._recorded_at == self.num_timesteps:
            return
        self._recorded_at = self.num_timesteps
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, self.eval_env)
        frames = itertools.islice(play(self.model, self.eval_env, self._deterministic), self._max_steps)
        with self._giving_up_on_error():
            fps = steps_per_second(self.eval_env)
            log_gif(self._writers, "eval/video", self.num_timesteps, frames, fps, _VIDEO_SIDE)

    @contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except DreamerError as error:
            warnings.warn(f"There will be no videos. {error}", stacklevel=1)
            self._writers = []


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

    _reports_only = True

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
