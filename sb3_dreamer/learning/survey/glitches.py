"""Telling the stray values that are glitches from those that mean something, such as a spike in a price.

A glitch is brief, the sensor goes on afterwards from where it was, and rewards and endings take no notice of it.
Sparse rewards cannot show that, and the stray may be the very cue that leads to them.
"""

import numpy as np
import torch

from sb3_dreamer.learning.survey.steps import Steps
from sb3_dreamer.models.blocks.warp import Warp

_FEWEST, _LONGEST_ON_AVERAGE = 3, 5.0
_LARGEST_SHIFT = 0.4  # across a stray, in the sensor's standard deviations. Unrelated values differ by about 1
_STEPS_OF_CONSEQUENCE, _STANDARD_ERRORS = 30, 4.5
_LEAST_UNUSUAL_REWARDS = 0.1  # as a share of steps


def find_glitches(warp: Warp, values: np.ndarray, steps: Steps) -> None:
    """Judge each sensor's strays from the readings (n, S) at ``steps``."""
    raw = torch.as_tensor(values, device=warp.knee.device)
    linear, is_stray = warp.by_decades(raw).cpu().numpy(), warp.is_stray(raw).cpu().numpy()
    episode = np.cumsum((np.diff(steps.row, prepend=0) != 1) | (np.diff(steps.stream, prepend=0) != 0))
    outcomes = np.stack([steps.reward, np.abs(np.diff(steps.reward, prepend=steps.reward[:1])), steps.is_terminal])
    for sensor in np.flatnonzero(is_stray.sum(0) >= _FEWEST):  # with fewer, the last verdict stands
        starts = np.flatnonzero(np.diff(is_stray[:, sensor].astype(int), prepend=0) > 0)
        passes = _are_passing(linear[:, sensor], is_stray[:, sensor], episode)
        warp.has_glitches[sensor] = float(passes and not _is_sparse(steps) and not _have_consequences(starts, outcomes))


def _is_sparse(steps: Steps) -> bool:
    usual = np.median(steps.reward)
    pays_for_surviving = usual > 0 and steps.is_terminal.any()
    return bool(np.mean(steps.reward != usual) < _LEAST_UNUSUAL_REWARDS and not pays_for_surviving)


def _are_passing(readings: np.ndarray, is_stray: np.ndarray, episode: np.ndarray) -> bool:
    usual = np.flatnonzero(~is_stray)
    is_across = (np.diff(usual) > 1) & (np.diff(episode[usual]) == 0)
    if is_across.sum() < _FEWEST or is_stray.sum() > _LONGEST_ON_AVERAGE * is_across.sum():
        return False
    return bool(np.median(np.abs(np.diff(readings[usual]))[is_across]) < _LARGEST_SHIFT * readings[usual].std())


def _have_consequences(starts: np.ndarray, outcomes: np.ndarray) -> bool:
    """Tell whether any of the ``outcomes`` (kinds, n) is unusual at some delay after the steps ``starts``."""
    deviations = outcomes - outcomes.mean(1, keepdims=True)
    after = np.pad(deviations, ((0, 0), (0, _STEPS_OF_CONSEQUENCE)))[:, starts[:, None] + range(_STEPS_OF_CONSEQUENCE)]
    standard_error = deviations.std(1, keepdims=True) / np.sqrt(len(starts))
    return bool((np.abs(after.mean(1)) > _STANDARD_ERRORS * standard_error)[np.ptp(outcomes, axis=1) > 0].any())
