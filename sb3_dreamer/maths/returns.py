"""Lambda-returns, and which return belongs to which state and action."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor


def lambda_returns(reward: Tensor, discount: Tensor, next_value: Tensor, lambda_: Tensor | float) -> Tensor:
    """R_i = reward_i + discount_i ((1 - lambda_i) next_value_i + lambda_i R_{i+1}), ending on the last next_value.

    All tensors, and the result, are (steps, ...).
    """
    carried = discount * lambda_
    immediate = reward + (discount - carried) * next_value
    returns = [next_value[-1]]
    for immediate_i, carried_i in zip(reversed(immediate.unbind()), reversed(carried.unbind()), strict=True):
        returns.append(torch.addcmul(immediate_i, carried_i, returns[-1]))
    return torch.stack(returns[:0:-1])


class Targets(NamedTuple):
    """What the critic and the actor learn from, each (steps, N)."""

    first_state: int  # the critic learns on the states from this one on
    returns: Tensor
    critic_weight: Tensor
    credit: Tensor  # the return that action i earns, from i = 0
    actor_weight: Tensor


def imagined_targets(
    reward: Tensor,
    discount: Tensor,
    value: Tensor,
    start_alive: Tensor,
    gamma: float,
    lambda_: float,
    convention: Literal["future", "arrival", "arrival_after_start"],
) -> Targets:
    """Work out the returns of an imagined rollout.

    ``reward``, ``discount`` and ``value`` are predicted at each of the states, (H + 1, N)::

        s0 --a0--> s1 --a1--> s2
        r0, d0     r1, d1     r2, d2

        "future"               V(s0) = r1 + d1 V(s1), and a0 earns the return of s0
        "arrival"              V(s0) = r0 + d0 V(s1), and a0 earns the return of s1
        "arrival_after_start"  as "arrival", with s0 left out

    :param start_alive: 0 where the replayed start was terminal and 1 elsewhere, (N,).
    """
    if convention == "future":
        returns = lambda_returns(reward[1:], discount[1:], value[1:], lambda_)
        weight = discount[:-1].detach().cumprod(0)
        return Targets(0, returns, weight, returns, weight)

    discount = torch.cat([gamma * start_alive.unsqueeze(0), discount[1:-1]])
    returns = lambda_returns(reward[:-1], discount, value[1:], lambda_)
    if convention == "arrival":
        weight = torch.cat([torch.ones_like(discount[:1]), discount[:-1].detach()]).cumprod(0)
        return Targets(0, returns, weight, returns[1:], weight[:-1])
    weight = torch.cat([start_alive.unsqueeze(0), discount[1:-1].detach()]).cumprod(0)
    return Targets(1, returns[1:], weight, returns[1:], weight)


def replayed_returns(
    reward: Tensor, is_last: Tensor, is_terminal: Tensor, value: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """Lambda-returns (T - 1, B) of recorded rows (T, B). A time limit cuts the return but still bootstraps."""
    return lambda_returns(reward[1:], gamma * ~is_terminal[1:], value[1:], lambda_ * ~is_last[1:])


def percentiles(x: Tensor, *fractions: float) -> Tensor:
    """Interpolate percentiles of all of ``x`` linearly. Unlike ``torch.quantile``, this has no limit on size."""
    ordered = x.flatten().sort().values
    last = len(ordered) - 1
    positions = [fraction * last for fraction in fractions]
    return torch.stack([torch.lerp(ordered[int(p)], ordered[min(int(p) + 1, last)], p % 1) for p in positions])
