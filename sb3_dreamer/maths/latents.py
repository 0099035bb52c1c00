"""The families of stochastic state.

A family holds no tensors. ``parameters`` turns a layer's output into one tensor that describes a distribution,
and the other methods take that tensor.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from sb3_dreamer.maths import categorical

MIN_STD = 0.1
UNIT_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


def sigmoid_std(raw: Tensor) -> Tensor:
    """2 sigmoid(raw / 2) + 0.1."""
    return (0.5 * raw).sigmoid() * 2 + MIN_STD


@dataclass(frozen=True)
class GaussianLatent:
    """Independent Gaussians. Parameters are (..., 2, V): the means, then the unbounded standard deviations."""

    variables: int
    std: Literal["softplus", "sigmoid"]

    @property
    def size(self) -> int:
        """Z."""
        return self.variables

    @property
    def input_size(self) -> int:
        """The width of the layer that describes the distribution."""
        return 2 * self.variables

    def parameters(self, output: Tensor) -> Tensor:
        """Read a layer's output (..., input_size)."""
        return output.float().unflatten(-1, (2, self.variables))

    def noise(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        """Draw the noise for ``shape`` samples."""
        return torch.randn(*shape, self.variables, device=device, generator=generator)

    def sample(self, parameters: Tensor, noise: Tensor | None) -> Tensor:
        """Draw a reparameterised z (..., Z), or take the mode if ``noise`` is ``None``."""
        mean, std = self._mean_and_std(parameters)
        return mean if noise is None else torch.addcmul(mean, std, noise)

    def kl(self, parameters: Tensor, other: Tensor) -> Tensor:
        """KL(parameters || other), summed over variables."""
        (mean, std), (other_mean, other_std) = self._mean_and_std(parameters), self._mean_and_std(other)
        ratio = std / other_std
        return (0.5 * (ratio.square() + ((mean - other_mean) / other_std).square() - 1) - ratio.log()).sum(-1)

    def entropy(self, parameters: Tensor) -> Tensor:
        """Entropy, summed over variables."""
        return (self._mean_and_std(parameters)[1].log() + UNIT_GAUSSIAN_ENTROPY).sum(-1)

    def compress(self, stochastic: Tensor) -> Tensor:
        """Reduce z to one number a variable, (..., V)."""
        return stochastic

    def expand(self, compressed: Tensor) -> Tensor:
        """Undo :meth:`compress`."""
        return compressed

    def _mean_and_std(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = parameters.unbind(-2)
        return mean, F.softplus(raw) + MIN_STD if self.std == "softplus" else sigmoid_std(raw)


@dataclass(frozen=True)
class CategoricalLatent:
    """Independent categoricals, each mixed with a share ``unimix`` of the uniform one. Parameters are (..., K, V)."""

    variables: int
    classes: int
    unimix: float

    @property
    def size(self) -> int:
        """Z."""
        return self.classes * self.variables

    @property
    def input_size(self) -> int:
        """The width of the layer that describes the distribution."""
        return self.size

    def parameters(self, output: Tensor) -> Tensor:
        """Read a layer's output (..., input_size) as probabilities."""
        probs = output.float().unflatten(-1, (self.classes, self.variables)).softmax(-2)
        return (1 - self.unimix) * probs + self.unimix / self.classes if self.unimix else probs

    def noise(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        """Draw the noise for ``shape`` samples."""
        return torch.rand(*shape, self.variables, device=device, generator=generator)

    def sample(self, parameters: Tensor, noise: Tensor | None) -> Tensor:
        """Draw a straight-through z (..., Z), or take the mode if ``noise`` is ``None``."""
        return categorical.sample(parameters, noise)

    def kl(self, parameters: Tensor, other: Tensor) -> Tensor:
        """KL(parameters || other), summed over variables."""
        return categorical.kl(parameters, other)

    def entropy(self, parameters: Tensor) -> Tensor:
        """Entropy, summed over variables."""
        return categorical.entropy(parameters)

    def compress(self, stochastic: Tensor) -> Tensor:
        """Reduce z to one class index a variable, (..., V)."""
        return stochastic.unflatten(-1, (self.classes, self.variables)).argmax(-2).float()

    def expand(self, compressed: Tensor) -> Tensor:
        """Undo :meth:`compress`."""
        return categorical.one_hot(compressed, self.classes).flatten(-2)
