"""The callback that shows what the world model predicts."""

import warnings
from typing import TYPE_CHECKING

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dreamer.config.validation import Number
from sb3_dreamer.dream.pictures import CONTEXT, Comparison, plotted
from sb3_dreamer.dream.replayed import latest_episodes
from sb3_dreamer.dream.signals import Choice
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.video import log_gif, tensorboard_writers

if TYPE_CHECKING:
    from sb3_dreamer.dreamer import Dreamer

_EPISODES = 4
_FPS = 10  # slow enough to compare the panels


class DreamCallback(BaseCallback):
    """Logs the world model's predictions beside the latest episodes in replay, now and then and at the end of training.

    It needs no env of its own, and leaves training exactly as it would have been. See docs/world-model.md for the tags.

    :param dream_freq: Calls between logs, each of which is one step of all the training envs
    :param context: Observations that the model sees of each episode
    :param horizon: Steps that it predicts after them
    :param signals: What to plot, as a list of names such as ``"observation[2]"`` or a Dict's keys, or as a dict from
        those to titles. ``None`` for the first few numbers of each entry
    """

    _reports_only = True
    model: "Dreamer"

    def __init__(
        self, dream_freq: int = 10_000, context: int = CONTEXT, horizon: int = 45, signals: Choice = None
    ) -> None:
        super().__init__()
        self._dream_freq = Number(1, whole=True).check("dream_freq", dream_freq)
        self._context = Number(1, whole=True).check("context", context)
        self._horizon = Number(1, whole=True).check("horizon", horizon)
        self._signals = signals

    def _on_training_start(self) -> None:
        if not isinstance(self.model.policy, DreamerPolicy):
            raise DreamerError(f"DreamCallback needs a Dreamer: {type(self.model).__name__} has no world model.")
        plotted(self._signals, self.model.policy.observations.entries)  # a misspelt name is refused before training
        self._writers = tensorboard_writers(self.logger)
        if not self._writers:
            warnings.warn(
                "DreamCallback's pictures go to TensorBoard, which is off. Set tensorboard_log.", stacklevel=1
            )

    def _on_step(self) -> bool:
        if self.n_calls % self._dream_freq == 0:
            self._log()
        return True

    def _on_training_end(self) -> None:
        # Whoever stops a run early is waiting for it.
        if self.num_timesteps >= self.model._total_timesteps and self.n_calls % self._dream_freq:
            self._log()

    def _log(self) -> None:
        model, step = self.model, self.num_timesteps
        episodes = latest_episodes(model.replay_buffer, _EPISODES, Comparison.steps_read(self._context, self._horizon))
        if not episodes:
            return
        imagination = model._imagination(deterministic=True, seed=None)
        comparisons = [
            Comparison(imagination, episode, self._context, self._horizon, self._signals) for episode in episodes
        ]
        returns = [comparison.returns() for comparison in comparisons]
        for name in returns[0]:
            self.logger.record(f"dream/{name}", float(np.mean([each[name] for each in returns])))
        if self._writers:
            if panels := comparisons[0].panels():
                log_gif(self._writers, "dream/video", step, panels, _FPS)
            plot = comparisons[0].plot()
            for writer in self._writers:
                writer.add_image("dream/plot", plot, step, dataformats="HWC")
        self.logger.dump(step)
