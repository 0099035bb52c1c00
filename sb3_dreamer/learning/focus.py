"""Spending more of training on the sequences that matter most.

A sequence is judged by what came just before it. If its own outcomes had a say, the model would learn false averages.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sb3_dreamer.config.settings import Settings
from sb3_dreamer.learning.survey.statistics import scaled_rewards
from sb3_dreamer.models.preprocessor import Costs
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.replay.buffer import SequenceReplayBuffer, Windows
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.replay.samplers import new_rows_first, uniform
from sb3_dreamer.replay.schema import LATENT
from sb3_dreamer.spaces.transfer import to_device

_CANDIDATES_PER_WINDOW = 16
_NEAR = 5.0  # a cost in the networks' units


def chooser(
    policy: DreamerPolicy,
    settings: Settings,
    replay: SequenceReplayBuffer,
    normalization: Normalization,
    changes_goals: bool,
    speed_up: Callable[[Callable[[Tensor], Tensor]], Callable[[Tensor], Tensor]],
) -> Callable[[int], Windows]:
    """Give the way to choose a batch's windows that suits the rewards so far."""
    preprocessor, fraction = policy.world_model.preprocessor, settings.run.promising_fraction
    if preprocessor.costs != Costs.STEADY:
        scaled = partial(scaled_rewards, preprocessor, normalization, settings.world_model.reward_transform)
        return partial(near_windows, replay, scaled=scaled)
    # Where episodes can be lost, what counts is to survive.
    can_lose = preprocessor.rewards is not None and preprocessor.rewards.terminal_step < 0
    if not fraction or can_lose or changes_goals or LATENT not in replay.streams.layout:
        return replay.choose
    next_rewards = speed_up(partial(_next_rewards, policy, settings))

    def promise(latents: np.ndarray) -> np.ndarray:  # it waits for the device
        return next_rewards(to_device(latents, policy.device)).cpu().numpy()

    return partial(promising_windows, replay, fraction=fraction, promise=promise)


@torch.no_grad()
def _next_rewards(policy: DreamerPolicy, settings: Settings, latents: Tensor) -> Tensor:
    """Predict what the actor's next step would earn (N,) from each of replay's latents."""
    model = policy.world_model
    state = model.rssm.unpack(latents)
    after = model.imagine_step(state, policy.actor_critic.act(state.features, None)[0], None)
    return model.outcomes(after.features, settings.world_model)[0]


def promising_windows(
    replay: SequenceReplayBuffer, count: int, fraction: float, promise: Callable[[np.ndarray], np.ndarray]
) -> Windows:
    """Choose windows, a ``fraction`` of them for the promise of the state that they start from.

    An agent with a poor habit fills replay with it. What it did better, by chance, would be too rare to learn from.
    A received reward would be a cheaper guide, but may show luck that lasts and that the model cannot see.

    :param promise: Judges replay's latents (N, latent_size), giving (N,)
    """

    def ranks(found: Windows) -> np.ndarray:
        return -promise(replay.streams.read(LATENT, found.streams, found.rows[0] - 1))

    return _with_best(replay, count, fraction, ranks)


def near_windows(replay: SequenceReplayBuffer, count: int, scaled: Callable[[np.ndarray], np.ndarray]) -> Windows:
    """Choose windows, with a weight that falls as the square of the cost before them once that is large.

    Where costs grow (see survey/runaway.py), the networks would otherwise spend themselves on the far states.

    :param scaled: Turns replay's rewards into the networks' units
    """

    def ranks(found: Windows) -> np.ndarray:
        streams, first = found.streams, found.rows[0]
        before = np.maximum(first - 1, replay.streams.oldest[streams])
        cost = -scaled(replay.streams.read("reward", streams, before))
        is_start = replay.streams.read("is_first", streams, np.stack([before, first])).any(0)
        distance = np.where(is_start, 1, np.maximum(1, cost / _NEAR))
        # The winners of a race of exponential times are a weighted sample without replacement.
        return np.sqrt(replay.rng.exponential(size=len(distance))) * distance

    return _with_best(replay, count, 1.0, ranks)


def _with_best(
    replay: SequenceReplayBuffer, count: int, fraction: float, ranks: Callable[[Windows], np.ndarray]
) -> Windows:
    """Choose windows, and swap a ``fraction`` for the lowest in rank of a random pool. Those of new rows stay."""
    was_new = replay.first_new_rows()
    streams, rows = replay.choose(count)
    first_new = replay.first_new_rows()
    is_queued = (was_new[streams] <= rows[0]) & (rows[0] < first_new[streams])
    if not len(replaced := np.flatnonzero(~is_queued)[::-1][: round(fraction * count)]):
        return Windows(streams, rows)
    has_queue = replay.sampler is new_rows_first
    found = replay.choose(_CANDIDATES_PER_WINDOW * len(replaced), uniform if has_queue else None)
    # Rows that still wait in the queue are the only fair test of the model's heads.
    waits = has_queue & (found.rows[-1] >= first_new[found.streams])
    best = np.lexsort([ranks(found), waits])[: len(replaced)]
    streams[replaced], rows[:, replaced] = found.streams[best], found.rows[:, best]
    return Windows(streams, rows)
