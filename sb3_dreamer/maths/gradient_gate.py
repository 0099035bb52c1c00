"""Keeping the gradient through a dream from exploding where the dynamics are unstable.

A lambda-return has two estimates of how a state's value changes with the state: the critic's slope, and the gradient
through the rest of the dream. It mixes them as 1 - lambda to lambda. Where small errors grow, as when a pole falls,
the second grows with each step back, and is mostly noise. Here its share falls as its square grows, which is how
estimates of unequal variance are best mixed (compare Parmas et al., 2018).
"""

from typing import Any

import torch
from torch import Tensor

_LARGEST_TRUSTED = 2.0  # times the length of the critic's slope
_TINY = 1e-30


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, lambda_: float) -> tuple[Tensor, Tensor]:
        context.lambda_ = lambda_
        return features.view_as(features), features.view_as(features)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        by_critic, by_dream = gradients[0] / (1 - context.lambda_), gradients[1] / context.lambda_
        trusted, found = (each.square().sum(-1, keepdim=True) for each in (by_critic, by_dream))
        share = context.lambda_ * (_LARGEST_TRUSTED**2 * trusted / (found + _TINY)).clamp(max=1)
        return by_critic.lerp(by_dream, share), None


def gated(features: Tensor, lambda_: float) -> tuple[Tensor, Tensor]:
    """Give a state's ``features`` (N, F) twice: for the critic to value, and for the dream to go on from."""
    if lambda_ in (0, 1):  # then a return holds only one of the two estimates
        return features, features
    return _Gate.apply(features, lambda_)
