"""How far a world model can be trusted: as arrays, in brief, and as a figure."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_dreamer.dream.drawing import plot_grid
from sb3_dreamer.dream.signals import Choice, signal_names, titles

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DREAMS = 19  # from each start. A true model's next draw falls within the range of 19 others nine times in ten
_IDEAL_COVERAGE = (DREAMS - 1) / (DREAMS + 1)


@dataclass(frozen=True, eq=False)
class WorldModelReport:
    """Row h of an (H, ...) array is about predictions h + 1 steps ahead, and is NaN if no episode was that long.

    There are S signals, or none without a decoder. docs/world-model.md defines each figure.
    """

    observation_error: np.ndarray  # (H, S), in each signal's units
    observation_baseline: np.ndarray  # (H, S), the error of repeating the last observation
    coverage: np.ndarray  # (H, S), how often the truth lay within the range of the dreams
    reward_error: np.ndarray  # (H,)
    reward_baseline: np.ndarray  # (H,), the error of the best constant
    endings_foreseen: np.ndarray  # (H,), the mean risk given to steps that terminated; NaN if none did
    false_endings: np.ndarray  # (H,), the mean risk given to the other steps
    values: np.ndarray  # (N,), the critic's, at some real states
    returns: np.ndarray  # (N,), the discounted returns that followed them
    _spaces: Mapping[Hashable, Any] = field(repr=False)

    @property
    def signals(self) -> list[str]:
        """The names of the S columns."""
        return [name for key, space in self._spaces.items() for name in signal_names(key, space)]

    def summary(self) -> dict[str, float]:
        """Give single numbers, as for a log. Those that the episodes or the agent cannot give are left out."""
        figures = {}
        # A signal that never changed has no baseline to beat, and no spread to lie within.
        moved = self.observation_baseline > 0
        if len(reached := np.flatnonzero(moved.any(1))):
            for name, row in (("one_step_error", reached[0]), ("open_loop_error", reached[-1])):
                ratios = self.observation_error[row, moved[row]] / self.observation_baseline[row, moved[row]]
                figures[name] = np.median(ratios)
            figures["coverage"] = self.coverage[moved].mean()
        for name in ("reward_error", "reward_baseline", "endings_foreseen", "false_endings"):
            if np.isfinite(by_horizon := getattr(self, name)).any():
                figures[name] = np.nanmean(by_horizon)
        figures["value"], figures["discounted_return"] = self.values.mean(), self.returns.mean()
        figures["value_error"] = np.sqrt(np.mean((self.values - self.returns) ** 2))
        return {name: float(value) for name, value in figures.items()}

    def plot(self, signals: Choice = None) -> "Figure":
        """Draw everything in one Matplotlib figure, which ``savefig`` writes.

        :param signals: The signals to show, as for ``DreamCallback``
        """
        shown, names = titles(signals, self._spaces) if self._spaces else {}, self.signals
        errors = [(self.reward_error, self.reward_baseline)]
        errors += [(self.observation_error[:, i], self.observation_baseline[:, i]) for i in map(names.index, shown)]
        others = ["risk of ending", "value against return", *["truth within the dreams"] * bool(names)]
        figure = plot_grid([*others, *(f"error of {title}" for title in ("reward", *shown.values()))])
        endings, values, *plots = figure.axes
        ahead = np.arange(1, len(self.reward_error) + 1)

        endings.plot(ahead, self.endings_foreseen, "C3.-", label="where it ended")
        endings.plot(ahead, self.false_endings, "C0.-", label="elsewhere")
        endings.set_ylim(-0.05, 1.05)
        endings.legend(fontsize=8, frameon=False)
        values.plot(self.returns, self.values, "C1.", markersize=3)
        values.axline((self.returns[0],) * 2, slope=1, color="k", linestyle=":")
        values.set_xlabel("real discounted return", fontsize=8)
        if names:
            coverage, moved = plots.pop(0), (self.observation_baseline > 0).any(0)
            coverage.plot(ahead, self.coverage[:, moved if moved.any() else slice(None)].mean(1), "C1.-")
            coverage.axhline(_IDEAL_COVERAGE, color="k", linestyle=":")
            coverage.set_ylim(-0.05, 1.05)
        for axis, (error, baseline) in zip(plots, errors, strict=True):
            axis.plot(ahead, error, "C1.-", label="model")
            axis.plot(ahead, baseline, "k.-", alpha=0.4, label="repeating the last observation, or a constant reward")
            axis.set_ylim(bottom=0)
        figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
        figure.supxlabel("steps ahead", fontsize=10)
        return figure
