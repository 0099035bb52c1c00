"""A real episode beside the world model's version of it, as video frames and as plots."""

from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from sb3_dreamer.dream.drawing import one_above_another, pictures, plot_grid
from sb3_dreamer.dream.replayed import Episode
from sb3_dreamer.dream.rollouts import Imagination
from sb3_dreamer.dream.signals import Choice, numbers, titles
from sb3_dreamer.maths.records import State
from sb3_dreamer.spaces.images import is_image
from sb3_dreamer.spaces.observations import Entries

CONTEXT = 5
_HEADER, _GAP = 16, 2
_STYLES: dict[str, dict[str, Any]] = {
    "real": dict(label="real", color="k", linewidth=2.5, alpha=0.5),
    "model": dict(label="model, real actions", color="C1"),
    "policy": dict(label="policy's dream", color="C0", linestyle="--", linewidth=1),
}


class Comparison:
    """The model sees an episode's first observations, and goes on blind: with the real actions, and with the policy's.

    ::

        step          0 ... context - 1 | context ... T
        "model"       reconstruction    | open loop, with the real actions
        "policy"      reconstruction    | the policy's dream

    :param context: Observations that the model sees, but at most half of them
    :param horizon: Most steps to predict, or 0 for all. The policy dreams as many even if the real episode terminated
    :param signals: What to plot beside the reward
    """

    def __init__(
        self, imagination: Imagination, episode: Episode, context: int, horizon: int = 0, signals: Choice = None
    ) -> None:
        self._context = context = min(context, (len(episode.actions) + 1) // 2)
        if horizon and len(episode.actions) > (steps := context - 1 + horizon):
            observations = {key: values[: steps + 1] for key, values in episode.observations.items()}
            episode = Episode(observations, episode.actions[:steps], episode.rewards[:steps], False)
        self._imagination, self._episode = imagination, episode
        self._spaces = imagination.policy.observations.entries
        self._titles = plotted(signals, self._spaces)
        seen = {key: values[:context, None] for key, values in episode.observations.items()}
        arrivals = np.roll(episode.actions, 1, 0)[:context, None]  # the first is not used
        states = imagination.observe(seen, arrivals, np.arange(context)[:, None] == 0)
        self._states = {"model": list(states), "policy": list(states)}
        for action in imagination.units.action_to_model(episode.actions[context - 1 :, None]):
            self._states["model"].append(imagination.step(self._states["model"][-1], action))
        # Had the policy not been stopped, it might have earned more. The dream must be free to claim so.
        for _ in range(max(len(episode.actions) - context + 1, horizon * episode.terminated)):
            state = self._states["policy"][-1]
            self._states["policy"].append(imagination.step(state, imagination.act(state)))
        # Each is (rewards, continues), from step 1 on.
        self._outcomes = {
            name: np.concatenate([imagination.outcomes(state) for state in states[1:]], -1)
            for name, states in self._states.items()
        }

    @staticmethod
    def steps_read(context: int, horizon: int) -> int:
        """Give the length beyond which an episode makes no difference: the whole context fits, and then the horizon."""
        return context - 1 + max(horizon, context)

    def returns(self) -> dict[str, float]:
        """Sum the rewards after the context. The policy's are weighted by the chance that its dream still goes on."""
        first = self._context - 1
        rewards, continues = self._outcomes["policy"][:, first:]
        return {
            "real_return": float(self._episode.rewards[first:].sum()),
            "predicted_return": float(self._outcomes["model"][0, first:].sum()),
            "imagined_return": float(rewards @ np.cumprod([1, *continues[:-1]])),
        }

    def panels(self) -> list[np.ndarray]:
        """Give a frame for each step: real, model, error and policy, side by side. With no images there are none."""
        if not (self._imagination.has_decoder and self._imagination.policy.observations.image_shapes):
            return []
        real, model, policy = (one_above_another(pictures(each, self._spaces)) for each in self._observations.values())
        error = np.maximum(real, model) - np.minimum(real, model)
        frames = []
        for step, images in enumerate(zip(real, model, error, policy, strict=True)):
            is_blind = step >= self._context
            titles = [f"real, step {step}", "open loop" if is_blind else "reconstruction", "error", "policy's dream"]
            frames.append(np.hstack([_titled(image, title) for image, title in zip(images, titles, strict=True)]))
        return frames

    def plot(self) -> np.ndarray:
        """Plot the reward and the signals against time, with the endings marked, as one RGB picture."""
        return self._plot()[0]

    def video(self) -> Iterator[np.ndarray]:
        """Yield a frame for each step: the panels, and the plot with a cursor if there are numbers to show."""
        panels = self.panels()
        if not self._titles and panels:
            yield from panels
            return
        plot, axes = self._plot()
        for step in range(len(self._episode.actions) + 1):
            frame = plot.copy()
            for axis in axes:
                column = round(axis.transData.transform((step, 0))[0])
                frame[len(plot) - round(axis.bbox.y1) : len(plot) - round(axis.bbox.y0), column] = 0
            yield one_above_another([*panels[step : step + 1], frame])

    @cached_property
    def _observations(self) -> dict[str, Entries]:
        length = len(self._episode.actions) + 1
        decoded = {name: self._decode(states[:length]) for name, states in self._states.items()}
        return {"real": self._episode.observations, **decoded}

    def _decode(self, states: list[State]) -> Entries:
        steps = [self._imagination.decode(state) for state in states]
        return {key: np.concatenate([step[key] for step in steps]) for key in self._spaces}

    def _endings(self) -> dict[str, int]:
        """Give the step by which each version of the episode has more likely terminated than not, if there is one."""
        steps = len(self._episode.actions)
        endings = {"real": steps} if self._episode.terminated else {}
        for name, (_, continues) in self._outcomes.items():
            survival = continues[self._context - 1 : steps].cumprod()
            if (survival < 0.5).any():
                endings[name] = self._context + int((survival < 0.5).argmax())
        return endings

    def _plot(self) -> tuple[np.ndarray, list[Any]]:
        from matplotlib.backends.backend_agg import FigureCanvasAgg  # slow to import

        steps, shown = len(self._episode.actions), self._titles if self._imagination.has_decoder else {}
        rewards = {"real": self._episode.rewards, **{name: each[0, :steps] for name, each in self._outcomes.items()}}
        figure, endings = plot_grid(["reward", *shown.values()]), self._endings()
        for version, style in _STYLES.items():
            signals = numbers(self._observations[version], self._spaces) if shown else {}
            curves = [np.append(np.nan, rewards[version]), *(signals[name] for name in shown)]
            ending = [endings[version]] if version in endings else []
            for axis, curve in zip(figure.axes, curves, strict=True):
                axis.plot(curve, marker="X" if ending else "", markevery=ending, markersize=9, **style)
        for axis in figure.axes:
            axis.axvspan(0, self._context - 1, color="0.9", label="seen")
            axis.set_xlim(0, steps + 0.03 * steps * bool(endings))
        figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
        figure.supxlabel("step; a cross marks a termination" if endings else "step", fontsize=10)
        (canvas := FigureCanvasAgg(figure)).draw()
        return np.array(canvas.buffer_rgba())[..., :3].copy(), figure.axes


def plotted(signals: Choice, spaces: Mapping[Hashable, Any]) -> dict[str, str]:
    """Check a choice of signals to plot against time, which pictures cannot be, and give their titles."""
    return titles(signals, {key: space for key, space in spaces.items() if not is_image(space)})


def _titled(image: np.ndarray, title: str) -> np.ndarray:
    panel = Image.fromarray(np.pad(image, ((_HEADER, _GAP), (_GAP, _GAP), (0, 0)), constant_values=48))
    ImageDraw.Draw(panel).text((_GAP + 2, 2), title, "white")
    return np.asarray(panel)
