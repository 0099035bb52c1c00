"""Running statistics, which a batch that is not finite leaves as they were."""

from torch import Tensor


def if_finite(moved: Tensor, before: Tensor) -> Tensor:
    """Take ``moved`` wherever it is finite."""
    return moved.where(moved.isfinite(), before)


def follow_root_mean_square(size: Tensor, batches_seen: Tensor, squares: Tensor, rate: float, smallest: float) -> None:
    """Count a batch and move ``size`` towards its mean ``squares``, in place. The first 1 / rate weigh equally."""
    weight = batches_seen.add_(1).reciprocal().clamp(min=rate)
    size.copy_(if_finite(size.square().lerp(squares, weight).sqrt().clamp(min=smallest), size))
