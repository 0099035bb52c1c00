"""The tables and plots of docs/results.md, from the results."""

import itertools
import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.learning_results import Result

DOCS = Path(__file__).parents[1] / "docs"
# The page asks for a table by naming its agents: <!-- results: dmc sac --> ... <!-- end -->
_TABLE = re.compile(r"(<!-- results: ([^\n]*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_PLOTTED = ("dmc", "sac")


def write_report() -> None:
    """Bring the page and its plots up to date."""
    results, page = Result.all(), DOCS / "results.md"
    page.write_text(with_tables(page.read_text(), results))
    if plotted := [result for result in results if result.run.agent in _PLOTTED and result.run.threads == 1]:
        for axis, label in (("frames", "Env frames"), ("minutes", "Minutes on one core")):
            plot(plotted, axis, label).savefig(DOCS / "images" / f"results-by-{axis}.png", dpi=80)


def with_tables(page: str, results: list[Result]) -> str:
    """Fill in each table that a page asks for."""

    def filled(match: re.Match[str]) -> str:
        return match[1] + table([result for result in results if result.run.agent in match[2].split()]) + match[3]

    return _TABLE.sub(filled, page)


def table(results: list[Result]) -> str:
    """Give the returns at the middle and at the end of the runs, with every seed's."""
    lines = [
        "| Task | Agent | Frames | Return halfway | Final return | Final return by seed | Minutes | Hardware |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for (task, agent, threads, frames), group in _groups(results):
        returns = np.array([result.returns for result in group])
        cells = [
            task,
            f"`{agent}`",
            f"{frames:,}",
            f"{returns[:, returns.shape[1] // 2 - 1].mean():.0f}",
            f"**{returns[:, -1].mean():.0f}**",
            ", ".join(f"{result.run.seed}: {result.returns[-1]:.0f}" for result in group),
            f"{np.median([result.minutes[-1] for result in group]):.1f}",
            f"{' or '.join(sorted({result.hardware for result in group}))}, {threads} thread{'s' * (threads > 1)}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def plot(results: list[Result], axis: str, label: str) -> Figure:
    """Draw a panel for each task, with a thin line for each seed and a thick one for their mean."""
    tasks = sorted({result.run.task for result in results})
    figure = Figure(figsize=(4 * len(tasks), 3.2), layout="constrained")
    panels = dict(zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True))
    for (task, agent, _, _), group in _groups(results):
        x, y = (np.array([getattr(result, name) for result in group]) for name in (axis, "returns"))
        axes, colour = panels[task], f"C{_PLOTTED.index(agent)}"
        axes.plot(x.T, y.T, color=colour, linewidth=0.7, alpha=0.5)
        name = f"{agent}, {len(group)} seed{'s' * (len(group) > 1)}"
        axes.plot(x.mean(0), y.mean(0), color=colour, linewidth=2.2, label=name)
    for task, axes in panels.items():
        axes.set(title=task, xlabel=label, ylabel="Evaluation return", xlim=(0, None), ylim=(0, 1000))
        axes.grid(alpha=0.3)
        axes.legend(loc="best")
    return figure


def _groups(results: list[Result]) -> list[tuple[tuple[str, str, int, int], list[Result]]]:
    def key(result: Result) -> tuple[str, str, int, int]:
        return result.run.task, result.run.agent, result.run.threads, result.frames[-1]

    return [(shared, list(group)) for shared, group in itertools.groupby(sorted(results, key=key), key)]
