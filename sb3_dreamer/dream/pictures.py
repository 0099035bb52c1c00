"""A real episode beside the world model's version of it, as video frames and as plots."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from sb3_dreamer.dream.drawing import numbers, one_above_another, pictures
from sb3_dreamer.dream.replayed import Episode
from sb3_dreamer.dream.rollouts import Imagination
from sb3_dreamer.maths.records import State
from sb3_dreamer.spaces.observations import Entries

CONTEXT = 5
_MOST_PLOTS, _PLOT_COLUMNS = 12, 4
_HEADER, _GAP = 16, 2


class Comparison:
    """The model sees an episode's first observations, and goes on blind: with the real actions, and with the policy's.

    ::

        step          0 ... context - 1 | context ... T
        "model"       reconstruction    | open loop, with the real actions
        "policy"      reconstruction    | the policy's dream

    :param context: Observations that the model sees, but at most half of them
    :param horizon: Most steps to predict, or 0 for all. The policy dreams as many even if the real episode terminated
    """

    def __init__(self, imagination: Imagination, episode: Episode, context: int, horizon: int = 0) -> None:
        self._context = context = min(context, (len(episode.actions) + 1) // 2)
        if horizon and len(episode.actions) > (steps := context - 1 + horizon):
            observations = {key: values[: steps + 1] for key, values in episode.observations.items()}
            episode = Episode(observations, episode.actions[:steps], episode.rewards[:steps], False)
        self._imagination, self._episode = imagination, episode
        self._spaces = imagination.policy.observations.entries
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
        if not (self._has_decoder and self._imagination.policy.observations.image_shapes):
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
        """Plot the reward and the observation's first numbers against time, as one RGB picture."""
        return self._plot()[0]

    def video(self) -> Iterator[np.ndarray]:
        """Yield a frame for each step: the panels, and the plot with a cursor if there are numbers to show."""
        panels = self.panels()
        if not numbers(self._episode.observations, self._spaces):
            yield from panels
            return
        plot, axes = self._plot()
        for step in range(len(self._episode.actions) + 1):
            frame = plot.copy()
            for axis in axes:
                column = round(axis.transData.transform((step, 0))[0])
                frame[len(plot) - round(axis.bbox.y1) : len(plot) - round(axis.bbox.y0), column] = 0
            yield one_above_another([*panels[step : step + 1], frame])

    @property
    def _has_decoder(self) -> bool:
        return self._imagination.policy.architecture.representation == "decoder"

    @cached_property
    def _observations(self) -> dict[str, Entries]:
        length = len(self._episode.actions) + 1
        decoded = {name: self._decode(states[:length]) for name, states in self._states.items() if self._has_decoder}
        return {"real": self._episode.observations, **decoded}

    def _decode(self, states: list[State]) -> Entries:
        steps = [self._imagination.decode(state) for state in states]
        return {key: np.concatenate([step[key] for step in steps]) for key in self._spaces}

    def _plot(self) -> tuple[np.ndarray, list[Any]]:
        # These take a second to import, and pyplot would choose a back end for the user's whole program.
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        steps = len(self._episode.actions)
        rewards = {"real": self._episode.rewards, **{name: each[0, :steps] for name, each in self._outcomes.items()}}
        curves = {name: {"reward": np.append(np.nan, values)} for name, values in rewards.items()}
        if self._has_decoder:
            for name, entries in self._observations.items():
                curves[name] |= numbers(entries, self._spaces)
        titles = list(curves["real"])[:_MOST_PLOTS]
        columns = min(len(titles), _PLOT_COLUMNS)
        rows = -(-len(titles) // columns)
        figure = Figure((max(2.6 * columns, 6), 1.9 * rows + 0.7), dpi=100, layout="constrained")
        for index, title in enumerate(titles, 1):
            axis = figure.add_subplot(rows, columns, index, xlim=(0, steps))
            axis.set_title(title, fontsize=10, parse_math=False)
            axis.axvspan(0, self._context - 1, color="0.9", label="seen")
            axis.plot(curves["real"][title], "k", linewidth=2.5, alpha=0.5, label="real")
            axis.plot(curves["model"][title], "C1", label="model, real actions")
            axis.plot(curves["policy"][title], "C0--", linewidth=1, label="policy's dream")
        figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
        figure.supxlabel("step", fontsize=10)
        (canvas := FigureCanvasAgg(figure)).draw()
        return np.array(canvas.buffer_rgba())[..., :3].copy(), figure.axes


def _titled(image: np.ndarray, title: str) -> np.ndarray:
    panel = Image.fromarray(np.pad(image, ((_HEADER, _GAP), (_GAP, _GAP), (0, 0)), constant_values=48))
    ImageDraw.Draw(panel).text((_GAP + 2, 2), title, "white")
    return np.asarray(panel)
