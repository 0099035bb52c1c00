"""Envs in which poor actions let costs grow: a stock or a queue piles up, or a body drifts off.

The first poor episodes then cost many times what a good one does. In units of their spread, every good state looks
alike, and so the statistics are taken from the rows that matter: the earliest of each episode, and the best.
"""

import numpy as np

from sb3_dreamer.models.preprocessor import Costs

_EARLY_STEPS, _BEST_SHARE = 8, 0.25
_RAISED, _HIGH = 1.0, 4.0  # costs, in units of the spread of the rewards that matter
_ASTRAY, _FAR = 10.0, 100.0  # and in units of the early rewards' spread
_LEAST_HIGH_SHARE, _LEAST_FAR_SHARE = 0.15, 0.1
_SHORTEST_SPELL, _SHORTEST_DRIFT = 5, 20  # steps, on average
_LEAST_LOSS = 0.5  # while a sensor is far off, in units of the spread of the rewards that matter


def judge_costs(reward: np.ndarray, step: np.ndarray, may_pile_up: bool) -> Costs:
    """Tell how far costs grow step by step, and stay there. A sudden penalty does not count.

    :param reward: Of consecutive steps, (n,)
    :param step: The number of each within its episode, from 1, or 0 if that is unknown
    :param may_pile_up: If not, only costs that run away count
    """
    if not len(early := reward[_is_early(step)]):
        return Costs.STEADY
    explode = np.ptp(early) and _grow_to((early.mean() - reward) / early.std(), step, _ASTRAY, _FAR, _LEAST_FAR_SHARE)
    if not (explode or may_pile_up) or not np.ptp(usual := reward[steps_that_matter(reward, step)]):
        return Costs.STEADY
    if not _grow_to((usual.mean() - reward) / usual.std(), step, _RAISED, _HIGH, _LEAST_HIGH_SHARE):
        return Costs.STEADY
    return Costs.RUN_AWAY if explode else Costs.PILE_UP


def drift_off(values: np.ndarray, reward: np.ndarray, step: np.ndarray) -> bool:
    """Tell whether any of the sensors (n, S) strays far, for long and for the worse. A bounded reward hides how far."""
    if _is_early(step).sum() <= _EARLY_STEPS:  # one start shows too little of many sensors
        return False
    matter = steps_that_matter(reward, step)
    spread = values[matter].std(0)
    distances = np.abs(values - values[matter].mean(0)) / np.where(np.ptp(values[matter], axis=0) > 0, spread, np.inf)
    return any(
        _grow_to(distance, step, _HIGH / 2, _HIGH, _LEAST_HIGH_SHARE, _SHORTEST_DRIFT)
        and np.mean(reward[distance > _HIGH] - reward[matter].mean()) < -_LEAST_LOSS * reward[matter].std() < 0
        for distance in distances.T[(distances > _HIGH).mean(0) > _LEAST_HIGH_SHARE]
    )


def steps_that_matter(reward: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Give the indices of the early steps and of as many of the best. The early ones keep the spread from vanishing."""
    is_best = reward >= np.quantile(reward, 1 - _BEST_SHARE)
    best = np.flatnonzero(reward > reward.min() if is_best.all() and np.ptp(reward) else is_best)
    if not len(early := np.flatnonzero(_is_early(step))):
        return best
    return np.concatenate([early, best[np.linspace(0, len(best) - 1, len(early)).astype(np.int64)]])


def _grow_to(
    cost: np.ndarray, step: np.ndarray, halfway: float, high: float, least_share: float, spell: int = _SHORTEST_SPELL
) -> bool:
    """Tell whether enough costs (n,) are over ``high``, in long spells, most of which begin from over ``halfway``."""
    is_high = cost > high
    before_spells = cost[:-1][is_high[1:] & ~is_high[:-1] & (step[1:] > 1)]
    were_gradual = 2 * np.sum(before_spells > halfway) > len(before_spells)
    return bool(were_gradual and is_high.mean() > least_share and is_high.sum() >= spell * len(before_spells))


def _is_early(step: np.ndarray) -> np.ndarray:
    return (step > 0) & (step <= _EARLY_STEPS)
