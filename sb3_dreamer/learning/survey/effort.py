"""Envs that have so far only charged for effort, as one with a far goal and a cost on each push does.

The best answer to such rewards is to do nothing, and an agent that does so never finds the goal. mishaps.py has
another kind of env that sets this trap.
"""

import numpy as np
from gymnasium.spaces import Box

from sb3_dreamer.learning.survey.mishaps import has_only_mishaps
from sb3_dreamer.learning.survey.steps import Steps
from sb3_dreamer.models.preprocessor import Charges, RewardStandardizer
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.spaces.actions import BoxActions

PATIENCE = 20_000  # rows, after which the agent believes that there is no goal

_ROWS_PER_TERM = 4  # fewer could be fitted whatever they were
_TOLERANCE, _ROUNDING = 1e-3, 1e-6  # of the rewards' spread, and of their size


def judge_charges(
    rewards: RewardStandardizer, replay: SequenceReplayBuffer, steps: Steps, ranks: Ranks, may_seek: bool
) -> None:
    """Update the verdict on all ranks' replay. Once it is ``MORE``, it stays so, even if replay forgets why.

    :param may_seek: Whether the agent's settings let it seek a goal at the cost of its rewards
    """
    if not rewards.watches_effort or rewards.effort_verdict == Charges.MORE:
        return
    if not may_seek:
        rewards.effort_verdict.fill_(Charges.UNJUDGED)
    elif sum(ranks.collect_in_update(int(replay.streams.written.sum()))) >= PATIENCE:
        rewards.effort_verdict.fill_(Charges.MORE)
    elif (verdict := _verdict(replay, steps, ranks, ends_vary=bool(rewards.terminal_step < 0))) is not None:
        rewards.effort_verdict.fill_(verdict)


def _verdict(replay: SequenceReplayBuffer, steps: Steps, ranks: Ranks, ends_vary: bool) -> Charges | None:
    """Give ``None`` where replay cannot tell yet."""
    reward = np.concatenate(ranks.collect_in_update(steps.reward))
    if not len(reward) or not np.ptp(reward):
        return Charges.MORE if ends_vary and len(reward) else None
    if all(ranks.collect_in_update(has_only_mishaps(replay, steps))):
        return Charges.ONLY_MISHAPS
    if ends_vary or not isinstance(space := replay.action_space, Box):
        return Charges.MORE
    codec, stored = BoxActions(space), replay.streams.read("action", steps.stream, steps.row)
    action = np.concatenate(ranks.collect_in_update(codec.to_env(stored).reshape(-1, codec.size)))
    if len(reward) < _ROWS_PER_TERM * (2 * action.shape[1] + 2):
        return None
    return Charges.ONLY_EFFORT if is_only_effort(reward, action) else Charges.MORE


def is_only_effort(reward: np.ndarray, action: np.ndarray) -> bool:
    """Tell whether every reward (n,) is a constant less the squares, sizes or length of its action (n, A).

    :param action: In the env's units, in which 0 is no effort
    """
    reward, action = reward.astype(np.float64), action.astype(np.float64)
    efforts = np.column_stack([action**2, np.abs(action), np.linalg.norm(action, axis=1)])
    terms = np.column_stack([np.ones(len(reward)), efforts / efforts.max(0).clip(min=1e-300)])
    weights, rounding = np.linalg.lstsq(terms, reward)[0], _ROUNDING * np.abs(reward).max()
    tolerance, at_rest = _TOLERANCE * reward.std() + rounding, weights[0]
    is_exact = np.abs(terms @ weights - reward).max() <= tolerance
    return bool(is_exact and reward.min() + rounding < reward.max() <= at_rest + tolerance)
