"""Pairs of rollouts that part at their first action, and teach the critic what an action changes.

The actor follows the critic's slope. On the actor's own states, though, a speed or a remembered action tells how far
the goal is, and a critic that reads it so values going slowly. Within a pair only the action differs, so the difference
of the two returns is that action's true effect.

Rollouts 2i and 2i + 1 are a pair.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_LARGEST_WEIGHT = 1e4


def paired(values: Tensor) -> Tensor:
    """Give both rollouts of a pair the same values: (steps, pairs, ...) to (steps, 2 * pairs, ...)."""
    return values.repeat_interleave(2, 1)


def parting(normal: Tensor) -> Tensor:
    """Pair normal noise, with opposite signs at the first step."""
    noise = paired(normal)
    noise[0, 1::2] *= -1
    return noise


def difference_errors(value: Tensor, target: Tensor, weight: Tensor, slope: Tensor | float = 1.0) -> Tensor:
    """Score the difference in each pair's values, (steps, 2 * pairs) to (steps, pairs). What they share costs nothing.

    As in the critic's own loss, an error counts for less where the value is far from 0, at which the critic has
    that ``slope``.
    """
    (error, other_error), weights, sizes = map(_halves, (value - target, weight, value.detach().abs()))
    return 0.5 * torch.minimum(*weights) * (error - other_error).square() / (slope**2 + 2 * torch.add(*sizes))


def as_large_as(errors: Tensor, reference: Tensor, pool: Callable[[Tensor], Tensor]) -> Tensor:
    """Scale ``errors`` to the mean of ``reference``: by much where they are exact, and little where they are noisy."""
    own, wanted = (pool(each.detach()).mean() for each in (errors, reference))
    return errors * wanted / (own + wanted / _LARGEST_WEIGHT).clamp(min=1e-12)


def _halves(values: Tensor) -> tuple[Tensor, ...]:
    return values.unflatten(-1, (-1, 2)).unbind(-1)
