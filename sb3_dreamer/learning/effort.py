"""Envs that have so far only charged for effort, as one with a far goal and a cost on each push does.

The best answer to such rewards is to do nothing, and an agent that does so never finds the goal.
"""

import numpy as np

PATIENCE = 20_000  # rows, after which the agent believes that there is no goal

_ROWS_PER_TERM = 4  # fewer could be fitted whatever they were
_FIRST_LOOK = 256  # rows, which rule out nearly every env cheaply
_TOLERANCE, _ROUNDING = 1e-3, 1e-6  # of the rewards' spread, and of their size


def is_only_effort(reward: np.ndarray, action: np.ndarray) -> bool:
    """Tell whether every reward (n,) is a constant less the squares, sizes or length of its action (n, A).

    :param action: In the env's units, in which 0 is no effort
    """
    least = _ROWS_PER_TERM * (2 * action.shape[1] + 2)
    if len(reward) < least:
        return False
    few = max(least, _FIRST_LOOK)
    return _is_charge(reward[:few], action[:few]) and _is_charge(reward, action)


def _is_charge(reward: np.ndarray, action: np.ndarray) -> bool:
    action, rounding = action.astype(np.float64), _ROUNDING * np.abs(reward).max()
    efforts = np.column_stack([action**2, np.abs(action), np.linalg.norm(action, axis=1)])
    terms = np.column_stack([np.ones(len(reward)), efforts / efforts.max(0).clip(min=1e-300)])
    weights = np.linalg.lstsq(terms, reward)[0]
    tolerance, at_rest = _TOLERANCE * reward.std() + rounding, weights[0]
    is_exact = np.abs(terms @ weights - reward).max() <= tolerance
    return bool(is_exact and reward.min() + rounding < reward.max() <= at_rest + tolerance)
