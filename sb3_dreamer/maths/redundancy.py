"""The redundancy-reduction loss of Barlow Twins, as R2-Dreamer uses it."""

import torch
from torch import Tensor

_OFF_DIAGONAL_WEIGHT = 5e-4
_EPS = 1e-8


def redundancy(x: Tensor, y: Tensor) -> Tensor:
    """sum_i (C_ii - 1)^2 + 5e-4 sum_{i != j} C_ij^2, where C correlates the columns of ``x`` and ``y``, both (N, E)."""
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        x, y = _standardized(x.float()), _standardized(y.float())
        rows, columns = x.shape
        diagonal = (x * y).mean(0)
        # |X'Y|^2 = <XX', YY'>, which is the cheaper side for the wide embedding of an image.
        squares = (x.T @ y).square().sum() if columns <= rows else ((x @ x.T) * (y @ y.T)).sum()
        return (diagonal - 1).square().sum() + _OFF_DIAGONAL_WEIGHT * (squares / rows**2 - diagonal.square().sum())


def _standardized(x: Tensor) -> Tensor:
    return (x - x.mean(0)) / (x.std(0) + _EPS)
