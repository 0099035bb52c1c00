"""Draw evaluations: for each algorithm, the mean over its runs with a band of one standard error.

Runs with different settings or tasks are drawn apart. A line is dashed where only some of its runs reach.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np

from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.zoo.commands.flags import Parser
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.runs.curves import Curve, band, grouped_curves
from sb3_dreamer.zoo.runs.folder import RunFolder

_AXES = {"frames": "Env frames", "steps": "Agent steps", "time": "Wall time (minutes)"}
_COLUMNS = 3


def parser() -> Parser:
    """Build a parser with the flags of the zoo's ``all_plots``."""
    flag = (parser := Parser("plot", __doc__)).flag
    flag("-a --algos --algo", [], "Algorithms (default: all found)", type=str.lower)
    flag("-e --env", [], "Env ids, one panel each (default: all found)")
    flag("-f --exp-folders", ["logs"], "Log folders (default: logs)")
    flag("-l --labels", [], "A label for each log folder")
    flag("-x --x-axis", "frames", "Env frames (default), agent steps or wall time", choices=list(_AXES))
    flag("-y --y-axis", "return", "return (default), length, terminated, success, or a key of info as for evaluate")
    flag("-o --output", "curves.png", "A .png, .pdf or .svg (default: curves.png)", type=Path)
    return parser


def run(args: argparse.Namespace) -> None:
    """Write the figure, and print where each line ends."""
    from matplotlib.figure import Figure  # slow to import, and only this command needs it

    panels = _read_panels(args)
    columns, rows = min(len(panels), _COLUMNS), math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(6 * columns, 4 * rows), layout="constrained")
    colours = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    for index, (env_name, lines) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1, xlabel=_AXES[args.x_axis])
        axes.set_ylabel(f"Evaluation {args.y_axis}", parse_math=False)
        axes.set_title(env_name, parse_math=False)
        for label, curves in lines.items():
            print(f"{env_name}  {_draw(axes, label, curves, f'C{colours.index(label)}', args.x_axis)}")
        axes.grid(alpha=0.3)
        handles = [line for line in axes.lines if line.get_gid()]
        for text in axes.legend(handles, [str(line.get_gid()) for line in handles], fontsize="small").get_texts():
            text.set_parse_math(False)
    with blaming("-o"):
        args.output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(args.output, dpi=150, format=args.output.suffix[1:].lower() or "png")
    print(f"Wrote {args.output}")


def _read_panels(args: argparse.Namespace) -> dict[str, dict[str, list[Curve]]]:
    labels = args.labels or (args.exp_folders if len(args.exp_folders) > 1 else [""])
    if len(labels) != len(args.exp_folders):
        raise DreamerError(f"-l needs one label for each of the {len(args.exp_folders)} log folders.")
    found: dict[tuple[str, str, str], list[RunFolder]] = {}
    for folder, label in zip(args.exp_folders, labels, strict=True):
        runs = list(
            filter(None, (RunFolder.at(file.parent) for file in sorted(Path(folder).glob("*/*/evaluations.npz"))))
        )
        if not runs:
            raise DreamerError(
                f"{folder!r} holds no run with evaluations. Check -f, or train with a lower --eval-freq."
            )
        for each in runs:
            found.setdefault((each.env_name, each.path.parent.name, label), []).append(each)
    env_names = _chosen("env", [env.replace("/", "-") for env in args.env or []], [env for env, _, _ in found])
    algos = _chosen("algorithm", args.algos, [algo for env, algo, _ in found if env in env_names])
    panels: dict[str, dict[str, list[Curve]]] = {}
    for (env_name, algo, label), runs in sorted(found.items()):
        if env_name in env_names and algo in algos:
            for name, curves in grouped_curves(runs, args.x_axis, args.y_axis).items():
                panels.setdefault(env_name, {})[" ".join(filter(None, [algo, label, name]))] = curves
    return panels


def _chosen(kind: str, asked: list[str] | None, found: list[str]) -> list[str]:
    for name in asked or []:
        if name not in found:
            raise DreamerError(f"No evaluated run matches. {unknown_name(kind, name, found)}")
    return asked or found


def _draw(axes: Any, label: str, curves: list[Curve], colour: str, axis: str) -> str:
    """Draw one line, and say where the stretch that most of its runs reach ends."""
    line = band(curves)
    x, is_whole = line.x / (60 if axis == "time" else 1), line.count == len(curves)
    name = f"{label} ({len(curves)} run{'s' * (len(curves) > 1)})"
    axes.plot(x, line.mean, "--", color=colour, linewidth=1)
    axes.plot(
        x, np.where(is_whole, line.mean, np.nan), color=colour, marker="o" if is_whole.sum() == 1 else "", gid=name
    )
    axes.fill_between(x, line.mean - line.error, line.mean + line.error, color=colour, alpha=0.2, linewidth=0)
    last = np.flatnonzero(line.count == line.count.max())[-1]
    where = f"{x[last]:.1f} minutes" if axis == "time" else f"{x[last]:,.0f} {_AXES[axis].lower()}"
    digits = 1 if abs(line.mean).max() > 1 else 2
    error = f" +/- {line.error[last]:.{digits}f}" if line.count[last] > 1 else ""
    return f"{name}: {line.mean[last]:.{digits}f}{error} at {where}"
