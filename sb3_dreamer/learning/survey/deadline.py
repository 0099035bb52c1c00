"""Finding whether a time limit is a deadline, and the rows that meet it. models/deadline.py says why."""

import numpy as np

from sb3_dreamer.learning.survey.steps import Steps
from sb3_dreamer.models.deadline import Deadline, KeptDeadline
from sb3_dreamer.models.preprocessor import RewardStandardizer
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.runtime.distributed import Ranks

_FEWEST_EPISODES, _MOST_EPISODES = 2, 6
_MOST_VALUES = 50_000  # of one episode
_SAME_READING = 0.7  # of a tick; a cycle need not come back to exactly the same numbers
_LEAST_PAYOFF = 10.0  # in units of the reward's mean jump at other steps


def clock_in(endings: np.ndarray) -> np.ndarray | None:
    """Flag the numbers (N,) that count down to the end of truncated episodes, or give ``None`` if none do.

    They are alike in all episodes, and just before the last step they read as never before. So the hour of the day
    shows the end of a one-day episode, but not that of a longer one. Some envs repeat or blank their last observation.

    :param endings: The last three or more rows of each episode, (episodes, rows, N)
    """
    is_alike = (endings == endings[0]).all((0, 1))
    readings = endings[0, :-1][:, is_alike]
    tick = np.median(np.abs(np.diff(readings, axis=0)), 0)
    if (np.abs(readings[:-1] - readings[-1]) <= _SAME_READING * tick).all(1).any():
        return None
    return is_alike & (endings[0] != endings[0, 0]).any(0)


def pays_at_the_end(reward: np.ndarray, number: np.ndarray, ends: np.ndarray) -> bool:
    """Tell whether the reward (n,) of consecutive steps jumps far more at the steps ``ends`` than at others.

    :param number: Of each step within its episode
    """
    jumps, follows = np.abs(np.diff(reward.astype(np.float64), prepend=0)), number > 1
    ends = ends[follows[ends]]
    follows[ends] = False
    if len(ends) < _FEWEST_EPISODES:
        return False
    just_before = ends[follows[ends - 1]] - 1  # a cost that explodes has large jumps there too
    usual = max(jumps[others].sum() / max(len(jumps[others]), 1) for others in (follows, just_before))
    return bool(follows.any() and np.sort(jumps[ends])[:-1].mean() > _LEAST_PAYOFF * usual)  # one may be chance


def find_deadline(
    kept: KeptDeadline, rewards: RewardStandardizer | None, replay: SequenceReplayBuffer, steps: Steps, ranks: Ranks
) -> None:
    """Look for it afresh in all ranks' replay, unless too few of their episodes have been truncated."""
    truncated = np.flatnonzero(steps.is_last & ~steps.is_terminal & (steps.number > 0))
    own = [_deadline(len(kept.reading), replay, steps, truncated)] if len(truncated) >= _FEWEST_EPISODES else []
    if verdicts := [verdict for of_rank in ranks.collect_in_update(own) for verdict in of_rank]:
        found = next((verdict for verdict in verdicts if verdict is not None), None)
        if found is None and kept.get() is not None and rewards is not None:
            rewards.terminal_step.clamp_(max=0)  # it may have been the deadline's
        kept.set(found)


def at_deadline(deadline: Deadline, replay: SequenceReplayBuffer, streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Flag which rows of replay end an episode as time runs out. ``streams`` broadcasts to the shape of ``rows``."""
    flags = replay.streams.read("is_last", streams, rows)
    ends = np.nonzero(flags)
    streams, rows = np.broadcast_to(streams, rows.shape)[ends], rows[ends]
    flags[ends] = deadline.shows_in(replay.read_numbers(streams, rows))
    if deadline.length:
        starts, oldest = rows - deadline.length, replay.streams.oldest[streams]
        began_then = replay.streams.read("is_first", streams, np.maximum(starts, oldest))
        flags[ends] &= np.where(starts < oldest, starts >= 0, began_then)
    return flags


def with_deadline(deadline: Deadline, replay: SequenceReplayBuffer, steps: Steps) -> Steps:
    """Mark where time ran out as terminal. For the statistics, one episode of each length can stand for the rest."""
    ends, is_terminal = np.flatnonzero(steps.is_last & ~steps.is_terminal), steps.is_terminal.copy()
    _, read, same_length = np.unique(steps.number[ends], return_index=True, return_inverse=True)
    is_terminal[ends] = at_deadline(deadline, replay, steps.stream[ends[read]], steps.row[ends[read]])[same_length]
    return steps._replace(is_terminal=is_terminal)


def _deadline(numbers: int, replay: SequenceReplayBuffer, steps: Steps, truncated: np.ndarray) -> Deadline | None:
    # The longest were not interrupted. The earliest of those acted at random, so only time makes them alike.
    ends = truncated[np.argsort(-steps.number[truncated], kind="stable")[:_MOST_EPISODES]]
    longest, shortest = steps.number[ends[[0, -1]]].tolist()

    def endings(span: int) -> np.ndarray:
        return replay.read_numbers(steps.stream[ends, None], steps.row[ends, None] + np.arange(-span, 1))

    if shortest > 1 and numbers and clock_in(endings(2)) is not None:  # a quick test that most envs fail
        longer = endings(min(shortest, max(2, _MOST_VALUES // numbers)))
        if (is_clock := clock_in(longer)) is not None:
            return Deadline(is_clock, longer[0, -1], 0)
    if steps.number.max() == 1 or pays_at_the_end(steps.reward, steps.number, truncated):
        is_fixed = longest == np.median(steps.number[truncated])
        return Deadline(np.zeros(numbers, bool), np.zeros(numbers), longest * int(is_fixed))
    return None
