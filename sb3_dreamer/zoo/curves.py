"""Learning curves from run folders, and their mean over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.resolved import differing_keys, flattened
from sb3_dreamer.zoo.run_folder import RunFolder

_KEYS_IN_A_LABEL = 3


@dataclass(frozen=True)
class Curve:
    """One run's evaluations: the mean return ``y`` at each ``x``."""

    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Band:
    """The mean and its standard error over the ``count`` runs that span each ``x``."""

    x: np.ndarray
    mean: np.ndarray
    error: np.ndarray
    count: np.ndarray


def grouped_curves(runs: Sequence[RunFolder], axis: str) -> dict[str, list[Curve]]:
    """Group runs of one algorithm and env by their settings. Each group's name says what sets it apart.

    :param axis: ``"frames"``, ``"steps"`` or ``"time"``, which is in seconds
    """
    runs = [run for run in runs if (run.path / "evaluations.npz").exists()]
    continued = {run.facts()["continues"] for run in runs}
    groups: list[tuple[dict[str, Any], list[Curve]]] = []
    for run in (run for run in runs if run.path.name not in continued):
        settings = flattened(run.settings())
        settings.pop("n_timesteps", None)
        if all(settings != other for other, _ in groups):
            groups.append((settings, []))
        next(curves for other, curves in groups if other == settings).append(_curve(run, axis))
    keys = differing_keys([settings for settings, _ in groups])
    keys = sorted(keys, key=lambda key: (key != "policy", not key.startswith("env_kwargs")))[:_KEYS_IN_A_LABEL]
    names = [" ".join(f"{key.rpartition('.')[2]}:{_short(each.get(key))}" for key in keys) for each, _ in groups]
    return {
        f"{name} #{index + 1}" if names.count(name) > 1 else name: curves
        for index, (name, (_, curves)) in enumerate(zip(names, groups, strict=True))
    }


def band(curves: Sequence[Curve]) -> Band:
    """Average curves, reading each between its evaluations and never beyond them."""
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    y = np.stack([np.interp(x, curve.x, curve.y, left=np.nan, right=np.nan) for curve in curves])
    count, mean = np.isfinite(y).sum(0), np.nanmean(y, 0)
    variance = np.nansum((y - mean) ** 2, 0) / np.maximum(count - 1, 1)
    return Band(x, mean, np.sqrt(variance / count), count)


def _curve(run: RunFolder, axis: str) -> Curve:
    steps, seconds, returns = _evaluations(run)
    if axis == "time" and np.isnan(seconds).any():
        raise DreamerError(f"{run.path} has no times for its evaluations. Plot it with -x frames.")
    return Curve({"steps": steps, "frames": steps * run.facts()["frames_per_step"], "time": seconds}[axis], returns)


def _evaluations(run: RunFolder) -> np.ndarray:
    """Give rows of steps, seconds and returns, beginning with those of the runs that this one continues."""
    file = run.path / "evaluations.npz"
    own = np.empty((3, 0))
    if file.exists():
        with blaming(str(file)), np.load(file) as saved:
            steps, returns = saved["timesteps"], saved["results"].mean(1)
        with blaming(str(run.evaluation_times)):
            times = (
                dict(np.loadtxt(run.evaluation_times, delimiter=",", ndmin=2)) if run.evaluation_times.exists() else {}
            )
        own = np.array([steps, [times.get(step, np.nan) for step in steps], returns])
    facts = run.facts()
    if facts["continues"] in (None, run.path.name):
        return own
    earlier = _evaluations(RunFolder(run.path.with_name(facts["continues"]), run.env_name))
    if earlier.size:
        # The earlier run's pace gives its time at the step where this one took over.
        own[1] += facts["first_step"] * earlier[1, -1] / earlier[0, -1]
    return np.hstack([earlier[:, earlier[0] <= facts["first_step"]], own])


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else f"{value!s:.30}"
