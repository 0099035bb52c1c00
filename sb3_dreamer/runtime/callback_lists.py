"""The callbacks that one process runs."""

import copy

from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    ConvertCallback,
    EvalCallback,
    EventCallback,
    ProgressBarCallback,
)
from stable_baselines3.common.type_aliases import MaybeCallback


class ProgressBar(ProgressBarCallback):
    """SB3's bar, which counts this process's envs, made to follow ``num_timesteps``."""

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._shown = self.num_timesteps

    def _on_step(self) -> bool:
        self.pbar.update(self.num_timesteps - self._shown)
        self._shown = self.num_timesteps
        return True


def as_one_callback(callback: MaybeCallback, progress_bar: bool, leads: bool) -> BaseCallback:
    """Read what ``learn`` was given, as SB3 does.

    :param leads: Whether this is rank 0, or the only process
    """
    if isinstance(callback, list):
        callback = CallbackList(callback)
    if not isinstance(callback, BaseCallback):
        callback = ConvertCallback(callback)
    if progress_bar:
        callback = CallbackList([callback, ProgressBar()])
    return callback if leads else _without_reports(callback)


def _without_reports(callback: BaseCallback) -> BaseCallback:
    """Leave out what rank 0 does for all. Other callbacks may change the envs or the settings, so they stay."""
    if isinstance(callback, EvalCallback | ProgressBarCallback) or getattr(callback, "_reports_only", False):
        return CallbackList([])
    if isinstance(callback, CallbackList):
        callback = copy.copy(callback)
        callback.callbacks = [_without_reports(each) for each in callback.callbacks]
    elif isinstance(callback, EventCallback) and callback.callback is not None:
        callback.callback = _without_reports(callback.callback)
    elif isinstance(callback, CheckpointCallback):
        callback.save_vecnormalize = False
    return callback
