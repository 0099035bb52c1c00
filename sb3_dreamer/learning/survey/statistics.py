"""Fitting the preprocessor to replay, so that the units of sensors and rewards make no difference.

The statistics move only between updates, and only as far as they must, since the networks have to follow them.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from sb3_dreamer.learning.survey.glitches import find_glitches
from sb3_dreamer.learning.survey.runaway import drift_off, judge_costs, steps_that_matter
from sb3_dreamer.learning.survey.steps import Steps, of_all, spread
from sb3_dreamer.learning.survey.warps import find_decades, find_strays
from sb3_dreamer.models.blocks.warp import Warp
from sb3_dreamer.models.preprocessor import Costs, Preprocessor, RewardStandardizer, Standardizer, transformed
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.runtime.distributed import Ranks

_MOST_SENSOR_ROWS, _MOST_SENSOR_VALUES = 2048, 200_000
_STEPS_FOR_GLITCHES_PER_ROW = 4
_ENOUGH_ROWS = 5000  # an agent that has lost its replay keeps its statistics until it has this many again
_SETTLED_ROWS = 10_000  # after these, a change to another kind of units would upset more than it gains
_LARGEST_REWARD, _LARGEST_ENDING = 10.0, 100.0  # in the networks' units
_ALIKE_AT_FULL_WEIGHT, _MOST_COMPARED = 2, 256  # sensors
_LEAST_SHARED = 0.25  # of two sensors' variance; less may be chance
_LEAST_BONUS = 4.0  # in units of the rewards' spread
_TOLERANCE, _DRIFT, _WORST_ERROR = 0.2, 0.05, 4.0  # in units of the scale


def refit(
    preprocessor: Preprocessor,
    replay: SequenceReplayBuffer,
    own: Steps,
    normalization: Normalization,
    transform: str,
    ranks: Ranks,
    mixes_goals: bool = False,
) -> None:
    """Move the statistics towards those of all ranks' replay. ``own`` are the latest steps of this rank's."""
    rows, candidates = sum(ranks.collect_in_update(replay.size())), None
    rewards, sensors = preprocessor.rewards, preprocessor.sensors
    count = min(max(_MOST_SENSOR_VALUES // len(sensors.center), 64), _MOST_SENSOR_ROWS) if sensors else 0
    read_latest = partial(_latest_readings, replay, normalization, ranks)
    is_young = rewards is not None and _is_young(rewards)
    if rewards is not None and _has_enough(rewards, rows):
        paid = transformed(torch.from_numpy(normalization.apply_to_reward(own.reward)), transform).double().numpy()
        own = own._replace(reward=paid)
        if len((steps := Steps(*of_all(ranks, *own))).reward):
            _judge_growth(
                rewards, steps, is_young, partial(read_latest, own, count) if count and not mixes_goals else None
            )
            _refit_rewards(rewards, steps)
        if rewards.costs != Costs.STEADY and len(paid):
            candidates = steps_that_matter(paid, own.number)
    if sensors is None:
        return
    is_young, is_first_fit = _is_young(sensors), not sensors.rows_seen
    if not _has_enough(sensors, rows):
        return
    if candidates is None:
        streams, picked = replay.locate(spread(replay.size(), count))
    else:
        streams, picked = (each[candidates[spread(len(candidates), count)]] for each in (own.stream, own.row))
    (values,) = of_all(ranks, replay.read_vectors(streams, picked, normalization, mixes_goals).astype(np.float64))
    if (warp := preprocessor.warp) is not None:
        values = _refit_warp(warp, sensors, values, is_young and find_decades(warp, values, is_first_fit))
        if (warp.slopes < 1).any():
            find_glitches(warp, *read_latest(own, _STEPS_FOR_GLITCHES_PER_ROW * count))
    center, scale = sensor_statistics(values)
    if preprocessor.discounts_redundancy:
        scale = scale * np.sqrt(np.maximum(likeness(values, center, scale) / _ALIKE_AT_FULL_WEIGHT, 1))
    _follow(sensors, center, scale)


def scaled_rewards(
    preprocessor: Preprocessor, normalization: Normalization, transform: str, stored: np.ndarray
) -> np.ndarray:
    """Give replay's rewards in the networks' units."""
    seen = torch.as_tensor(normalization.apply_to_reward(stored), device=next(preprocessor.buffers()).device)
    return preprocessor.scale_reward(seen, transform).cpu().numpy()


def sensor_statistics(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the centre and the scale of each column of (rows, sensors), unmoved by rare spikes.

    The scale is 0 for a constant column, and for one of zeros and ones, which is not centred either.
    """
    median = np.quantile(values, 0.5, axis=0, method="lower")
    deviations = values - median
    # Only the rows in which a sensor moved say how far it moves, so one that mostly rests still has a scale.
    ordered, moved = np.sort(np.abs(deviations), 0), (deviations != 0).sum(0)
    usual = ordered[len(values) - 1 - moved // 10, np.arange(values.shape[1])]
    clipped = deviations.clip(-4 * usual, 4 * usual)
    is_flag = ((values == 0) | (values == 1)).all(0)
    return np.where(is_flag, 0, median + clipped.mean(0)), np.where(is_flag, 0, np.maximum(clipped.std(0), usual / 4))


def likeness(values: np.ndarray, center: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Count the columns of (rows, sensors) that say much the same as each, itself included: its squared correlations.

    A learned code must reconstruct every sensor, so 200 beams of a scanner would crowd out the two that give the goal.
    """
    moving = ((values - center) / np.where(scale > 0, scale, np.inf)).clip(-_WORST_ERROR, _WORST_ERROR)
    moving -= moving.mean(0)
    moving /= np.linalg.norm(moving, axis=0).clip(min=1e-9)
    compared = spread(len(center), _MOST_COMPARED)
    shared = np.square(moving.T @ moving[:, compared])
    shared[compared, np.arange(len(compared))] = 0
    return 1 + np.sum(shared, 1, where=shared > _LEAST_SHARED) * len(center) / len(compared)


def above_a_living_bonus(reward: np.ndarray, is_terminal: np.ndarray) -> tuple[float, float] | None:
    """Give a centre and a scale for rewards (n,) that are mostly a bonus for going on, or ``None`` for others.

    In units of that bonus, all that the agent does besides surviving would be lost in the critic's errors.
    """
    ongoing = reward[~is_terminal]
    if not len(ongoing) or not np.ptp(ongoing) or (bonus := ongoing.mean()) <= _LEAST_BONUS * ongoing.std():
        return None
    share = max((_LEAST_BONUS * ongoing.std() / bonus) ** 2, 1 / _LARGEST_REWARD)  # from 1, so that nothing jumps
    of_endings = np.abs(reward - bonus).max() / _LARGEST_ENDING
    return (1 - share) * bonus, max(share * bonus, _spread_about(bonus, ongoing), of_endings)


def _spread_about(center: float, reward: np.ndarray) -> float:
    deviations = np.abs(reward - center)
    return max(np.sqrt(np.mean(deviations**2)), deviations.max() / _LARGEST_REWARD)


def _refit_warp(warp: Warp, sensors: Standardizer, values: np.ndarray, is_new: np.ndarray | bool) -> np.ndarray:
    """Fit its edges to (rows, sensors), and give those as it leaves them. ``is_new`` flags new logarithmic sensors."""
    raw = torch.as_tensor(values, device=warp.knee.device)
    is_new = is_new | find_strays(warp, warp.by_decades(raw).cpu().numpy())
    sensors.scale.masked_fill_(torch.as_tensor(is_new, device=raw.device), 0)  # start afresh
    return warp(raw).cpu().numpy()


def _judge_growth(
    rewards: RewardStandardizer, steps: Steps, is_young: bool, read: Callable[[], tuple[np.ndarray, Steps]] | None
) -> None:
    """Find out whether costs grow, from the rewards or from sensors that ``read`` gives. No verdict is taken back."""
    if rewards.costs == Costs.RUN_AWAY:
        return
    may_pile_up = is_young and rewards.costs == Costs.STEADY
    found = judge_costs(steps.reward, steps.number, may_pile_up)
    if found == Costs.STEADY and may_pile_up and read is not None:
        readings, latest = read()
        found = Costs.PILE_UP if drift_off(readings, latest.reward, latest.number) else found
    if found != Costs.STEADY:
        rewards.runs_away.fill_(found)


def _refit_rewards(rewards: RewardStandardizer, steps: Steps) -> None:
    paid, costs = steps.reward, rewards.costs
    if costs != Costs.STEADY:
        paid = paid[steps_that_matter(paid, steps.number)]
    before = int(rewards.terminal_step)
    endings = {before, *steps.number[steps.is_terminal].tolist()} - {0}
    varies = len(endings) > 1 or (bool(endings) and steps.number.max() > min(endings))
    rewards.terminal_step.fill_(-1 if varies else min(endings, default=0))
    center = 0.0 if varies else paid.mean()
    scale = _spread_about(center, paid)
    if costs == Costs.PILE_UP:  # a crash may be among the steps that were left out
        scale = max(scale, np.abs(steps.reward - center).max() / _LARGEST_ENDING)
    if varies and costs != Costs.RUN_AWAY and (bonus := above_a_living_bonus(steps.reward, steps.is_terminal)):
        center, scale = bonus[0], min(bonus[1], scale)
    if varies and before >= 0:
        rewards.scale.zero_()  # start afresh
    _follow(rewards, np.array(center), np.array(scale))


def _latest_readings(
    replay: SequenceReplayBuffer, normalization: Normalization, ranks: Ranks, own: Steps, count: int
) -> tuple[np.ndarray, Steps]:
    """Give the sensors (n, S) at about ``count`` of each rank's last steps, and those steps."""
    age = replay.streams.written[own.stream] - own.row
    latest = Steps(*(column[age <= count // replay.n_envs] for column in own))
    readings, *columns = of_all(ranks, replay.read_vectors(latest.stream, latest.row, normalization), *latest)
    return readings.astype(np.float64), Steps(*columns)


def _is_young(standardizer: Standardizer) -> bool:
    return bool(standardizer.rows_seen < _SETTLED_ROWS)


def _has_enough(standardizer: Standardizer, rows: int) -> bool:
    enough = rows >= min(standardizer.rows_seen.item(), _ENOUGH_ROWS)
    standardizer.rows_seen.clamp_(min=rows)
    return enough


def _follow(standardizer: Standardizer, center: np.ndarray, scale: np.ndarray) -> None:
    """Take statistics that are new. Drift towards others, ignoring small errors and cutting large ones short."""

    def correction(error: np.ndarray, worst: float) -> np.ndarray:
        bearable = error.clip(-worst, worst)
        return error - bearable + _DRIFT * (bearable - bearable.clip(-_TOLERANCE, _TOLERANCE))

    old_center, old_scale = standardizer.center.cpu().numpy(), standardizer.scale.cpu().numpy()
    is_fitted = old_scale > 0
    unit = np.where(is_fitted, old_scale, 1)
    unit = unit * np.exp(correction(np.log(np.where(scale > 0, scale, unit) / unit), np.log(_WORST_ERROR)))
    drifted = old_center + unit * correction((center - old_center) / unit, _WORST_ERROR)
    standardizer.center.copy_(torch.as_tensor(np.where(is_fitted, drifted, center)))
    standardizer.scale.copy_(torch.as_tensor(np.where(is_fitted, unit, scale)))
