"""Categorical variables as (..., K, V) probabilities. With classes on the outer axis, reductions vectorise."""

import torch
from torch import Tensor


def one_hot(index: Tensor, classes: int) -> Tensor:
    """Encode class indices (..., V) as (..., K, V)."""
    return (index.unsqueeze(-2) == torch.arange(classes, device=index.device).unsqueeze(-1)).float()


def sample(probs: Tensor, uniform: Tensor | None) -> Tensor:
    """Draw a flat one-hot (..., K * V) that has the gradient of ``probs``.

    :param uniform: Noise in [0, 1), (..., V). ``None`` takes the likeliest class.
    """
    constant = probs.detach()
    if uniform is None:
        index = constant.argmax(-2)
    else:
        cumulative = constant.cumsum(-2)
        # Scaling by the total keeps rounding from selecting a class past the last possible one.
        index = (cumulative < uniform.unsqueeze(-2) * cumulative[..., -1:, :]).sum(-2)
    draw = one_hot(index, probs.shape[-2])
    return (draw + (probs - constant) if probs.requires_grad else draw).flatten(-2)


def safe_log(probs: Tensor) -> Tensor:
    """Take a logarithm that stays finite, with a finite gradient, at probability 0."""
    return probs.clamp(min=1e-30).log()


def entropy(probs: Tensor) -> Tensor:
    """-sum p ln p over classes and variables, giving (...)."""
    return -(probs * safe_log(probs)).sum((-2, -1))


def kl(probs: Tensor, other: Tensor) -> Tensor:
    """KL(probs || other), summed over variables, giving (...)."""
    return (probs * (safe_log(probs) - safe_log(other))).sum((-2, -1))
