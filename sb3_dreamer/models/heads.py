"""Heads that predict one number, a reward or a value, behind one interface."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.maths.transforms import TWOHOT_BINS, symexp, symlog, twohot_bins, twohot_loss, twohot_mean
from sb3_dreamer.models.layers import LayerFactory


class ScalarHead(nn.Module, ABC):
    """Maps features (..., F) to an output (..., outputs). Targets and means are always in raw units."""

    outputs = 1

    def __init__(self, architecture: Architecture, feature_size: int, depth: int) -> None:
        super().__init__()
        layers = LayerFactory(architecture)
        self.mlp = layers.mlp(feature_size, architecture.width, depth, self.outputs, architecture.head_output_scale)

    def forward(self, features: Tensor) -> Tensor:
        return self.mlp(features).float()

    def predict(self, features: Tensor) -> Tensor:
        """Give the prediction (...) for ``features``."""
        return self.mean(self(features))

    @abstractmethod
    def mean(self, output: Tensor) -> Tensor:
        """Read an output as a prediction (...)."""

    @abstractmethod
    def loss(self, output: Tensor, *targets: Tensor) -> Tensor:
        """Score an output against each of the constant ``targets`` (...), and sum, giving (...)."""


class GaussianHead(ScalarHead):
    """Half the squared error."""

    def mean(self, output: Tensor) -> Tensor:
        return output.squeeze(-1)

    def loss(self, output: Tensor, *targets: Tensor) -> Tensor:
        return 0.5 * (output - torch.stack(targets, -1)).square().sum(-1)


class SymlogHead(GaussianHead):
    """Half the squared error in symlog space."""

    def mean(self, output: Tensor) -> Tensor:
        return symexp(super().mean(output))

    def loss(self, output: Tensor, *targets: Tensor) -> Tensor:
        return super().loss(output, *map(symlog, targets))


class SquareHead(GaussianHead):
    """Predicts y (1 + |y|) from an output y, and is scored by half the squared error, relative to that slope.

    The slope does not depend on the target, so it settles on the targets' mean, where the symlog head all but ignores
    rare large ones. An exponential would span a wider range, but it makes enormous values of states that it has not
    seen, and the actor then seeks those out.
    """

    def mean(self, output: Tensor) -> Tensor:
        return (output * (1 + output.abs())).squeeze(-1)

    def loss(self, output: Tensor, *targets: Tensor) -> Tensor:
        errors = self.mean(output).unsqueeze(-1) - torch.stack(targets, -1)
        return 0.5 * (errors / (1 + 2 * output.detach().abs())).square().sum(-1)


class TwoHotHead(ScalarHead):
    """Cross-entropy over exponentially spaced bins."""

    outputs = TWOHOT_BINS
    bins: Tensor

    def __init__(self, architecture: Architecture, feature_size: int, depth: int) -> None:
        super().__init__(architecture, feature_size, depth)
        self.register_buffer("bins", twohot_bins(), persistent=False)
        # Only equal logits cancel the outer bins. Any other start predicts values in the millions.
        nn.init.zeros_(self.mlp[-1].get_parameter("weight"))

    def mean(self, output: Tensor) -> Tensor:
        return twohot_mean(output, self.bins)

    def loss(self, output: Tensor, *targets: Tensor) -> Tensor:
        return twohot_loss(output, torch.stack(targets, -1), self.bins)


SCALAR_HEADS: dict[str, type[GaussianHead | TwoHotHead]] = {
    "gaussian": GaussianHead,
    "symlog": SymlogHead,
    "square": SquareHead,
    "twohot": TwoHotHead,
}
