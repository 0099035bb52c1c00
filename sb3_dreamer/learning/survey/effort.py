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
    """Update the verdict on all ranks' replay. Once effort is ruled out, it stays so, even if replay forgets why.

    :param may_seek: Whether the agent's settings let it seek a goal at the cost of its rewards
    """
    if not rewards.watches_effort:
        return
    verdict = Charges(int(rewards.effort_verdict))
    if not may_seek:
        verdict = min(verdict, Charges.UNJUDGED)
    elif sum(ranks.collect_in_update(int(replay.streams.written.sum()))) >= PATIENCE:
        verdict = Charges.MORE
    elif all(ranks.collect_in_update(has_only_mishaps(replay, steps))):
        verdict = Charges.ONLY_MISHAPS
    elif verdict not in (Charges.UNJUDGED, Charges.ONLY_EFFORT) or rewards.terminal_step < 0:
        verdict = Charges.MORE
    elif isinstance(space := replay.action_space, Box):
        codec, stored = BoxActions(space), replay.streams.read("action", steps.stream, steps.row)
        own = steps.reward, codec.to_env(stored).reshape(-1, codec.size)
        reward, action = map(np.concatenate, zip(*ranks.collect_in_update(own), strict=True))
        if len(reward) >= _ROWS_PER_TERM * (2 * action.shape[1] + 2):
            verdict = Charges.ONLY_EFFORT if is_only_effort(reward, action) else Charges.MORE
    rewards.effort_verdict.fill_(verdict)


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
