"""Learning curves from run folders, and their mean over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.zoo.config.resolved import distinguishing, flattened, plain
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.runs.evaluation import metric
from sb3_dreamer.zoo.runs.folder import RunFolder


@dataclass(frozen=True)
class Curve:
    """One run's evaluations: the mean ``y`` at each ``x``."""

    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Band:
    """The mean and its standard error over the ``count`` runs that span each ``x``."""

    x: np.ndarray
    mean: np.ndarray
    error: np.ndarray
    count: np.ndarray


def grouped_curves(runs: Sequence[RunFolder], axis: str, figure: str) -> dict[str, list[Curve]]:
    """Group runs of one algorithm and env by their task and settings. Each group's name says what sets it apart.

    :param axis: ``"frames"``, ``"steps"`` or ``"time"``, which is in seconds
    :param figure: What to draw, as :func:`metric` names it
    """
    chains = [_chain(run) for run in runs]
    continued = {run.path for chain in chains for run in chain[:-1]}
    groups: dict[str, tuple[dict[str, Any], list[Curve]]] = {}
    for chain in (chain for chain in chains if chain[-1].path not in continued):
        settings = flattened(plain(chain[-1].settings())) | _task(chain[-1])
        settings |= {"n_timesteps": None, "begun_at": chain[0].record().facts["first_step"]}
        groups.setdefault(repr(sorted(settings.items())), (settings, []))[1].append(_curve(chain, axis, figure))
    names = distinguishing([settings for settings, _ in groups.values()])
    return {name: curves for name, (_, curves) in zip(names, groups.values(), strict=True)}


def band(curves: Sequence[Curve]) -> Band:
    """Average curves, reading each between its evaluations and never beyond them."""
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    y = np.stack([np.interp(x, curve.x, curve.y, left=np.nan, right=np.nan) for curve in curves])
    count, mean = np.isfinite(y).sum(0), np.nanmean(y, 0)
    variance = np.nansum((y - mean) ** 2, 0) / np.maximum(count - 1, 1)
    return Band(x, mean, np.sqrt(variance / count), count)


def _task(run: RunFolder) -> dict[str, Any]:
    """Describe the env that the run trained on, and what differs in the one that it was scored on."""
    experiment = run.record().described()
    task, scored = experiment.task(), experiment.in_evaluation().task()
    return task | {
        f"eval_{key.rpartition('.')[2]}": scored.get(key) for key in task | scored if scored.get(key) != task.get(key)
    }


def _chain(run: RunFolder) -> list[RunFolder]:
    """List the runs of the same task that this one continues, oldest first, and then itself."""
    name, first_step = (facts := run.record().facts)["continues"], facts["first_step"]
    earlier = name and RunFolder.at(run.path.with_name(name))
    if not earlier or earlier.record().facts["first_step"] >= first_step or _task(earlier) != _task(run):
        return [run]
    return [*_chain(earlier), run]


def _curve(chain: list[RunFolder], axis: str, figure: str) -> Curve:
    rows = np.empty((3, 0))  # steps, seconds and values
    for run in (run for run in chain if (run.path / "evaluations.npz").exists()):
        with blaming(str(run.path / "evaluations.npz")), np.load(run.path / "evaluations.npz") as saved:
            steps, values = saved["timesteps"], np.ma.masked_invalid(metric(saved, figure)).mean(1).filled(np.nan)
        with blaming(str(file := run.evaluation_times)):
            times = dict(np.loadtxt(file, delimiter=",", ndmin=2)) if file.exists() and file.stat().st_size else {}
        # The earlier runs' pace gives their time at the step where this one took over.
        first_step = run.record().facts["first_step"]
        before = first_step * rows[1, -1] / rows[0, -1] if rows.size else 0
        own = [steps, [before + times.get(step, np.nan) for step in steps], values]
        rows = np.hstack([rows[:, rows[0] <= first_step], own])
    steps, seconds, values = rows[:, np.isfinite(rows[2])]
    if not len(values):
        raise DreamerError(f"No evaluation of {chain[-1].path} has a finite {figure}.")
    if axis == "time":  # a torn file has lost some
        steps, seconds, values = (each[np.isfinite(seconds)] for each in (steps, seconds, values))
    if not len(values):
        raise DreamerError(f"{chain[-1].path} has no times for its evaluations. Plot it with -x frames.")
    frames = steps * chain[-1].record().facts["frames_per_step"]
    return Curve({"steps": steps, "frames": frames, "time": seconds}[axis], values)
