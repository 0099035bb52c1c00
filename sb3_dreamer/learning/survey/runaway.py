"""Envs whose state can run away, as that of an unbounded system with a quadratic cost does.

The first poor episodes then cost thousands of times what a good one does. In units of their spread, every good state
looks alike, and so the statistics are taken from the rows that matter: the earliest of each episode, and the best.
"""

import numpy as np

_EARLY_STEPS = 8
_ASTRAY, _FAR = 10.0, 100.0  # costs, in units of the early rewards' spread
_LEAST_FAR_SHARE, _BEST_SHARE = 0.1, 0.25


def runs_away(reward: np.ndarray, step: np.ndarray) -> bool:
    """Tell whether costs grow step by step to dwarf the early ones, and stay there. A sudden penalty does not count.

    :param reward: Of consecutive steps, (n,)
    :param step: The number of each within its episode, from 1, or 0 if that is unknown
    """
    early = reward[_is_early(step)]
    if not len(early) or not early.std():
        return False
    cost = (early.mean() - reward) / early.std()
    is_far = cost > _FAR
    crossings = np.flatnonzero(is_far[1:] & ~is_far[:-1] & (step[1:] > 1))
    were_gradual = cost[crossings] > _ASTRAY
    return bool(is_far.mean() > _LEAST_FAR_SHARE and 2 * were_gradual.sum() > len(crossings))


def steps_that_matter(reward: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Give the indices of the early steps and of as many of the best. The early ones keep the spread from vanishing."""
    best = np.flatnonzero(reward >= np.quantile(reward, 1 - _BEST_SHARE))
    if not len(early := np.flatnonzero(_is_early(step))):
        return best
    return np.concatenate([early, best[np.linspace(0, len(best) - 1, len(early)).astype(np.int64)]])


def _is_early(step: np.ndarray) -> np.ndarray:
    return (step > 0) & (step <= _EARLY_STEPS)
