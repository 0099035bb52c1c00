"""Finding whether a time limit is a deadline, and the rows that meet it. models/deadline.py says why."""

import numpy as np
import torch

from sb3_dreamer.learning.survey.steps import Steps
from sb3_dreamer.models.deadline import Deadline
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.runtime.distributed import Ranks

_FEWEST_EPISODES, _MOST_EPISODES = 2, 6
_MOST_VALUES = 50_000  # of one episode
_LEAST_PAYOFF = 10.0  # in units of the reward's mean jump at other steps


def clock_in(endings: np.ndarray) -> np.ndarray | None:
    """Flag the numbers (N,) that count down to the end of truncated episodes, or give ``None`` if none do.

    They are alike in all episodes, and just before the last step they read as never before. So the hour of the day
    shows the end of a one-day episode, but not that of a longer one. Some envs repeat or blank their last observation.

    :param endings: The last rows of each episode, (episodes, rows, N)
    """
    is_alike = (endings == endings[0]).all((0, 1))
    *earlier, before_last, _ = endings[0][:, is_alike]
    if any((reading == before_last).all() for reading in earlier):
        return None
    return is_alike & (endings[0] != endings[0, 0]).any(0)


def pays_at_the_end(reward: np.ndarray, number: np.ndarray, ends: np.ndarray) -> bool:
    """Tell whether the reward (n,) of consecutive steps jumps far more at the steps ``ends`` than at others.

    :param number: Of each step within its episode
    """
    jumps, follows = np.abs(np.diff(reward.astype(np.float64), prepend=0)), number > 1
    at_ends = jumps[ends[follows[ends]]]
    follows[ends] = False
    if len(at_ends) < _FEWEST_EPISODES or not follows.any():
        return False
    return bool(np.sort(at_ends)[:-1].mean() > _LEAST_PAYOFF * jumps[follows].mean())  # one may be chance


def find_deadline(deadline: Deadline, replay: SequenceReplayBuffer, steps: Steps, ranks: Ranks) -> None:
    """Look for it afresh in all ranks' replay."""
    found = [each for each in ranks.collect_in_update(_last_reading(deadline, replay, steps)) if each is not None]
    deadline.is_known.fill_(bool(found))
    if found:
        for buffer, values in zip((deadline.is_clock, deadline.reading), found[0], strict=True):
            buffer.copy_(torch.from_numpy(values))


def at_deadline(deadline: Deadline, replay: SequenceReplayBuffer, streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Flag which rows of replay end an episode as time runs out. ``streams`` broadcasts to the shape of ``rows``."""
    flags = replay.streams.read("is_last", streams, rows)
    ends = np.nonzero(flags)
    flags[ends] = deadline.is_met(replay.read_numbers(np.broadcast_to(streams, rows.shape)[ends], rows[ends]))
    return flags


def with_deadline(deadline: Deadline, replay: SequenceReplayBuffer, steps: Steps) -> Steps:
    """Mark where time ran out as terminal, for one episode of each length, which is all that the statistics need."""
    ends = np.flatnonzero(steps.is_last & ~steps.is_terminal)
    ends, is_terminal = ends[np.unique(steps.number[ends], return_index=True)[1]], steps.is_terminal.copy()
    is_terminal[ends] = at_deadline(deadline, replay, steps.stream[ends], steps.row[ends])
    return steps._replace(is_terminal=is_terminal)


def _last_reading(deadline: Deadline, replay: SequenceReplayBuffer, steps: Steps) -> tuple[np.ndarray, ...] | None:
    """Give which numbers are the clock, and an observation's numbers when time is up, both (N,)."""
    # The longest were not interrupted. The earliest of those acted at random, so only time makes them alike.
    truncated = np.flatnonzero(steps.is_last & ~steps.is_terminal & (steps.number > 0))
    ends = truncated[np.argsort(-steps.number[truncated], kind="stable")[:_MOST_EPISODES]]
    if len(ends) < _FEWEST_EPISODES:
        return None
    count, length = len(deadline.reading), steps.number[ends].min()

    def endings(span: int) -> np.ndarray:
        return replay.read_numbers(steps.stream[ends, None], steps.row[ends, None] + np.arange(-span, 1))

    if length > 1 and count and clock_in(endings(2)) is not None:  # a quick test that most envs fail
        longer = endings(min(length, max(2, _MOST_VALUES // count)))
        if (is_clock := clock_in(longer)) is not None:
            return is_clock, longer[0, -1]
    if steps.number.max() == 1 or pays_at_the_end(steps.reward, steps.number, truncated):
        return np.zeros(count), np.zeros(count)
    return None
