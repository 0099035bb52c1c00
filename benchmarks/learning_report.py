"""The tables and plots of docs/results.md, from the results."""

import itertools
import math
import re

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.learning_results import Result
from benchmarks.tables import DOCS, markdown

# The page asks for a table by naming its agents: <!-- results: dmc sac --> ... <!-- end -->
_TABLE = re.compile(r"(<!-- results: ([^\n]*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_PLOTTED = ("dmc", "sac", "dmc-vision")
# Frames, mean and standard deviation over five seeds, from the scores in github.com/danijar/dreamer, dreamerv2 and
# dreamerv3.
_PUBLISHED_TASK = "cartpole-swingup"
_PUBLISHED = {
    "dreamer-v1": ("from pixels", [(105_000, 139, 74), (205_000, 342, 228)]),
    "dreamer-v2": ("from pixels", [(30_000, 115, 38), (60_000, 243, 64), (90_000, 387, 130)]),
    "dreamer-v3": ("from state", [(20_000, 189, 27), (50_000, 322, 71), (100_000, 528, 36)]),
}
# What others report, at the run's budget unless stated. docs/results.md names the sources.
_BESIDE = {
    ("acrobot-swingup", "dmc"): "DreamerV3 31, TD-MPC2 179",
    ("cartpole-swingup", "dmc"): "DreamerV3 528, TD-MPC2 839",
    ("cartpole-swingup_sparse", "dmc"): "DreamerV3 25, TD-MPC2 0",
    ("cheetah-run", "dmc"): "DreamerV3 283, TD-MPC2 519",
    ("finger-spin", "dmc"): "DreamerV3 766, TD-MPC2 948",
    ("hopper-stand", "dmc"): "DreamerV3 59, TD-MPC2 28",
    ("quadruped-walk", "dmc"): "TD-MPC2 487",
    ("reacher-hard", "dmc"): "DreamerV3 768, TD-MPC2 414",
    ("walker-run", "dmc"): "DreamerV3 243, TD-MPC2 723",
    ("walker-walk", "dmc"): "DreamerV3 475, TD-MPC2 962",
    ("cartpole-swingup", "dmc-vision"): "Dreamer V1 326, DreamerV3 597",
    ("HalfCheetah-v5", "MlpPolicy"): "SAC 6,156, XQC 8,597 (v4)",
    ("Hopper-v5", "MlpPolicy"): "SAC 1,103, SimbaV2 2,927 (v4)",
    ("MinAtar/Breakout-v1", "MlpPolicy"): "DreamerV2 2.5",
    ("LunarLander-v3", "MlpPolicy"): "DQN 154 at 100k (v2)",
    ("MountainCarContinuous-v0", "MlpPolicy"): "SAC 95 at 50k",
    ("MiniGrid-DoorKey-5x5-v0", "MlpPolicy"): "PPO 0.96 at 100k",
}


def write_report() -> None:
    """Bring the page and its plots up to date."""
    results, page = Result.all(), DOCS / "results.md"
    page.write_text(with_tables(page.read_text(), results))
    if plotted := [result for result in results if result.run.agent in _PLOTTED and result.run.threads == 1]:
        plot(plotted).savefig(DOCS / "images" / "results-by-frames.png", dpi=80)
    if presets := [each for each in results if each.run.preset in _PUBLISHED and each.run.task == _PUBLISHED_TASK]:
        beside_published(presets).savefig(DOCS / "images" / "results-published.png", dpi=80)


def with_tables(page: str, results: list[Result]) -> str:
    """Fill in each table that a page asks for."""

    def filled(match: re.Match[str]) -> str:
        asked_for = [result for result in results if result.run.agent in match[2].split()]
        return match[1] + table(asked_for) + match[3]

    return _TABLE.sub(filled, page)


def table(results: list[Result]) -> str:
    """Give the returns at the middle and at the end of the runs, with every seed's."""
    header = "Task", "Agent", "Frames", "Halfway", "Final", "Final by seed", "Published", "Minutes"
    rows = []
    for (task, agent, threads, frames), group in _groups(results):
        returns = np.array([result.returns for result in group])
        cells = [
            task,
            f"`{agent}`",
            f"{frames:,}",
            _figure(returns[:, returns.shape[1] // 2 - 1].mean()),
            f"**{_figure(returns[:, -1].mean())}**",
            ", ".join(f"{result.run.seed}: {_figure(result.returns[-1])}" for result in group),
            _BESIDE.get((task, agent), ""),
            ", ".join(f"{result.minutes[-1]:.1f}" for result in group),
            _hardware(group, threads),
            ", ".join(dict.fromkeys(result.commit for result in group)),
        ]
        rows.append(cells)
    return markdown([*header, "Hardware", "Commit"], rows)


def plot(results: list[Result]) -> Figure:
    """Draw a panel for each task, with a thin line for each seed and a thick one for their mean."""
    figure, panels = _panels({result.run.task for result in results})
    for (task, agent, _, _), group in _groups(results):
        x, y = (np.array([getattr(result, name) for result in group]) for name in ("frames", "returns"))
        axes, colour = panels[task], f"C{_PLOTTED.index(agent)}"
        axes.plot(x.T, y.T, color=colour, linewidth=0.7, alpha=0.5)
        name = f"{agent}, {len(group)} seed{'s' * (len(group) > 1)}"
        axes.plot(x.mean(0), y.mean(0), color=colour, linewidth=2.2, label=name)
    return _labelled(figure)


def beside_published(results: list[Result]) -> Figure:
    """Draw a panel for each published preset, with each of our runs and its authors' scores."""
    figure, panels = _panels({str(result.run.preset) for result in results})
    for result in results:
        name = f"ours, from state: {result.run.agent}, seed {result.run.seed}"
        panels[str(result.run.preset)].plot(result.frames, result.returns, label=name)
    for preset, axes in panels.items():
        observations, scores = _PUBLISHED[preset]
        frames, means, deviations = zip(*scores, strict=True)
        axes.errorbar(frames, means, deviations, fmt="ko", capsize=3, label=f"published, {observations}")
    return _labelled(figure)


def _figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 10 or value == round(value) else f"{value:.2f}"


def _panels(titles: set[str]) -> tuple[Figure, dict[str, Axes]]:
    rows, columns = math.ceil(len(titles) / 4), min(len(titles), 4)
    figure, places = Figure(figsize=(4 * columns, 3.2 * rows), layout="constrained"), enumerate(sorted(titles), start=1)
    return figure, {title: figure.add_subplot(rows, columns, place, title=title) for place, title in places}


def _labelled(figure: Figure) -> Figure:
    for axes in figure.axes:
        axes.set(xlabel="Env frames", ylabel="Evaluation return", xlim=(0, None), ylim=(0, 1000))
        axes.grid(alpha=0.3)
        axes.legend(loc="best")
    return figure


def _hardware(group: list[Result], threads: int) -> str:
    by_seed = [result.hardware for result in group]
    names = by_seed if len(set(by_seed)) > 1 else by_seed[:1]
    return f"{', '.join(names)}; {threads} thread{'s' * (threads > 1)}"


def _groups(results: list[Result]) -> list[tuple[tuple[str, str, int, int], list[Result]]]:
    def key(result: Result) -> tuple[str, str, int, int]:
        return result.run.task, result.run.agent, result.run.threads, result.frames[-1]

    return [(shared, list(group)) for shared, group in itertools.groupby(sorted(results, key=key), key)]
