"""Symlog and two-hot: targets of any magnitude on a fixed scale."""

import torch
from torch import Tensor

TWOHOT_BINS = 255
LINEAR_RANGE = 5.0  # of a standardised input, beyond which a spike grows only by its logarithm


def symlog(x: Tensor) -> Tensor:
    """sign(x) ln(1 + |x|)."""
    return x.sign() * x.abs().log1p()


def signed_square(x: Tensor, slope: Tensor | float = 1.0) -> Tensor:
    """x (slope + |x|), which is linear near 0 and quadratic far from it."""
    return x * (slope + x.abs())


def symexp(x: Tensor) -> Tensor:
    """sign(x) (exp|x| - 1), the inverse of :func:`symlog`."""
    # sign() would make the slope 0 at x = 0, where a zeroed output layer starts.
    sign = torch.ones_like(x).copysign(x.detach())
    return sign * (sign * x).expm1()


def squash_tails(x: Tensor, limit: float) -> Tensor:
    """Keep x as it is within the limit, and take the symlog of what lies beyond."""
    inner = x.clamp(-limit, limit)
    return inner + symlog(x - inner)


def restore_tails(x: Tensor, limit: float) -> Tensor:
    """Undo :func:`squash_tails`."""
    inner = x.clamp(-limit, limit)
    return inner + symexp(x - inner)


def twohot_bins() -> Tensor:
    """Place 255 bins at symexp(-20) ... symexp(20), mirrored exactly around 0."""
    upper = torch.linspace(0, 20, TWOHOT_BINS // 2 + 1, dtype=torch.float64).expm1().float()
    return torch.cat([-upper[1:].flip(0), upper])


def twohot_loss(logits: Tensor, targets: Tensor, bins: Tensor) -> Tensor:
    """Cross-entropy of ``logits`` (..., 255) against raw ``targets`` (..., n), summed over those, giving (...).

    A target is shared between its two nearest bins, so only those are read.
    """
    below = (torch.bucketize(targets.contiguous(), bins, right=True) - 1).clamp(0, len(bins) - 2)
    share_above = ((targets - bins[below]) / (bins[below + 1] - bins[below])).clamp(0, 1)
    at_below, at_above = logits.log_softmax(-1).gather(-1, torch.cat([below, below + 1], -1)).chunk(2, -1)
    return -torch.lerp(at_below, at_above, share_above).sum(-1)


def twohot_mean(logits: Tensor, bins: Tensor) -> Tensor:
    """Average the bins under ``logits`` (..., 255), giving (...)."""
    middle = len(bins) // 2
    lower, _, upper = logits.softmax(-1).split([middle, 1, middle], -1)
    # Mirrored bins cancel before the sum, or rounding in the huge outer ones would swamp it.
    return ((upper - lower.flip(-1)) * bins[middle + 1 :]).sum(-1)
