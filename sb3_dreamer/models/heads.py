"""Heads that predict one number, a reward or a value, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.maths.transforms import (
    TWOHOT_BINS,
    signed_square,
    symexp,
    symlog,
    twohot_bins,
    twohot_loss,
    twohot_mean,
)
from sb3_dreamer.models.blocks.distances import distance_layers
from sb3_dreamer.models.blocks.layers import LayerFactory

_LARGEST_PULL = 0.25  # of one target on the usual value's output; standardised rewards have a spread of 1
_SLOPE_PER_ROOT = 1.5
_PRIOR_ROWS = 300.0  # the rows at which the ridge has weight 1


class ScalarHead(nn.Module, ABC):
    """Maps features (..., F) to an output (..., outputs). Targets and means are always in raw units."""

    outputs = 1

    def __init__(self, architecture: Architecture, feature_size: int, depth: int, count: int = 1) -> None:
        """With a ``count``, the outputs for that many numbers lie side by side."""
        super().__init__()
        layers, outputs = LayerFactory(architecture), count * self.outputs
        self.mlp = layers.mlp(feature_size, architecture.width, depth, outputs, architecture.head_output_scale)

    def forward(self, features: Tensor) -> Tensor:
        return self.mlp(features).float()

    def measure_distances(self, architecture: Architecture, shrinkage: Tensor, depth: int) -> None:
        """Put :func:`distance_layers` in place of the hidden layers."""
        hidden = distance_layers(LayerFactory(architecture), shrinkage, architecture.width, depth)
        self.mlp = nn.Sequential(*hidden, self.mlp[-1])

    def follow_range(self, width: Tensor) -> None:
        """Take note of how far apart the usual targets lie."""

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


def relative_errors(output: Tensor, targets: Sequence[Tensor], slope: Tensor | float = 1.0) -> Tensor:
    """Give the errors (..., targets) of ``signed_square(output, slope)``, divided by its slope."""
    return (signed_square(output, slope) - torch.stack(list(targets), -1)) / (slope + 2 * output.detach().abs())


def capped_loss(errors: Tensor) -> Tensor:
    """Give Huber's loss, under which an outlier pulls no harder than any other large error."""
    pull = errors.detach().clamp(-_LARGEST_PULL, _LARGEST_PULL)
    return pull * (errors - 0.5 * pull)


class SquareHead(GaussianHead):
    """Predicts y (1 + |y|) from an output y, and is scored by half the squared error, relative to that slope.

    The slope does not depend on the target, so it settles on the targets' mean, where the symlog head all but ignores
    rare large ones. An exponential would span a wider range, but it makes enormous values of states that it has not
    seen, and the actor then seeks those out.
    """

    slope: Tensor  # at an output of 0

    def __init__(self, architecture: Architecture, feature_size: int, depth: int, count: int = 1) -> None:
        super().__init__(architecture, feature_size, depth, count)
        self.register_buffer("slope", torch.ones(()), persistent=False)

    def mean(self, output: Tensor) -> Tensor:
        return signed_square(output, self.slope).squeeze(-1)

    def loss(self, output: Tensor, *targets: Tensor) -> Tensor:
        return 0.5 * relative_errors(output, targets, self.slope).square().sum(-1)


class RangedHead(SquareHead):
    """Predicts y (c + |y|), with a c that grows as the root of the targets' range.

    So it is nearly linear over that range, and errors count alike throughout. With c = 1, an error at 50 counts for
    200 times less than one at 0, though that may be where an episode is won or lost.
    """

    def __init__(self, architecture: Architecture, feature_size: int, depth: int, count: int = 1) -> None:
        super().__init__(architecture, feature_size, depth, count)
        self.register_buffer("slope", self.slope)  # to be saved

    def follow_range(self, width: Tensor) -> None:
        self.slope.copy_((_SLOPE_PER_ROOT * width.clamp(min=0).sqrt()).clamp(min=1))


class RobustHead(SquareHead):
    """Predicts the mean of noisy targets as their usual value plus a correction.

    Under squared error a network learns each rare penalty by heart, and predicts the usual value everywhere else. Here
    the hidden layers, and all before them, learn only the usual value, on which an outlier pulls no harder than any
    other target. The correction is linear in the last hidden layer, so it can only average outliers over like states.
    """

    def __init__(self, architecture: Architecture, feature_size: int, depth: int, count: int = 1) -> None:
        super().__init__(architecture, feature_size, depth, count)
        inputs = architecture.width if depth else feature_size
        self.correction = LayerFactory(architecture).linear(inputs, count, scale=0.0)

    def forward(self, features: Tensor) -> Tensor:
        """Give the usual value, the correction, and the correction again with no gradient to the hidden layers."""
        *layers, last = self.mlp
        for layer in layers:
            features = layer(features)
        outputs = last(features), self.correction(features), self.correction(features.detach())
        return torch.stack(outputs, -1).flatten(-2).float()

    def mean(self, output: Tensor) -> Tensor:
        return super().mean(output[..., :1] + output[..., 1:2])

    def loss(self, output: Tensor, *targets: Tensor) -> Tensor:
        usual, _, correction = output.chunk(3, -1)
        # In the targets' own units, the cap would all but stop large rewards from being learned.
        return capped_loss(relative_errors(usual, targets)).sum(-1) + super().loss(
            usual.detach() + correction, *targets
        )

    def ridge(self, rows: Tensor) -> Tensor:
        """Give a penalty that keeps the correction small until there are ``rows`` enough to support it."""
        return 0.5 * self.correction.weight.square().sum() * _PRIOR_ROWS / rows.clamp(min=_PRIOR_ROWS)


class TwoHotHead(ScalarHead):
    """Cross-entropy over exponentially spaced bins."""

    outputs = TWOHOT_BINS
    bins: Tensor

    def __init__(self, architecture: Architecture, feature_size: int, depth: int, count: int = 1) -> None:
        super().__init__(architecture, feature_size, depth, count)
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
    "ranged": RangedHead,
    "robust": RobustHead,
    "twohot": TwoHotHead,
}
