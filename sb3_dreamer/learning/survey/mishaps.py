"""Envs that have so far only charged for time and for mishaps, as a maze with walls and pits does.

The best answer to such rewards is to pace up and down, or to end the episode at once. An agent that seeks new states
avoids both kinds of mishap anyway, since neither leads anywhere.
"""

import numpy as np

from sb3_dreamer.learning.survey.steps import Steps
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.spaces.images import is_image
from sb3_dreamer.spaces.observations import subspaces

_LEAST_FATAL_COST = 3.0  # in steps; an ending that costs less may be the goal, with a charge for the last move
_STEPS_READ = 128  # of each kind


def has_only_mishaps(replay: SequenceReplayBuffer, steps: Steps) -> bool:
    """Tell whether all steps had the same cost, but for penalties on going nowhere or on ending.

    Where time is free, nothing hints at a goal, and to avoid the penalties may be the whole task.
    """
    has_picture = any(map(is_image, subspaces(replay.observation_space).values()))
    if has_picture or not len(steps.reward) or (usual := steps.reward.max()) >= 0:
        return False
    is_penalized, fatal = steps.reward < usual, np.unique(steps.reward[steps.is_terminal])
    if len(fatal) > 1 or (fatal > _LEAST_FATAL_COST * usual).any():
        return False

    def any_moved(flags: np.ndarray) -> bool:
        chosen = np.flatnonzero(flags & ~steps.is_terminal & (steps.number > 0))
        chosen = chosen[:: 1 + len(chosen) // _STEPS_READ]
        rows = np.stack([steps.row[chosen] - 1, steps.row[chosen]])
        before, after = replay.read_numbers(steps.stream[chosen], rows)
        return bool((before != after).any())

    return not any_moved(is_penalized) and any_moved(~is_penalized)
