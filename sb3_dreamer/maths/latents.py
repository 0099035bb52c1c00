"""The families of stochastic state.

A family holds no tensors. ``parameters`` turns a layer's output into one tensor that describes a distribution,
and the other methods take that tensor.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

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


class Mixture(NamedTuple):
    """K Gaussians with one standard deviation between them, over (z - origin) / unit."""

    log_weights: Tensor  # (..., K)
    means: Tensor  # (..., K, V)
    std: Tensor  # (..., V)
    origin: Tensor  # (..., V)
    unit: Tensor  # (V,)


@dataclass(frozen=True)
class MixtureLatent:
    """A latent that an observation fixes exactly, and whose change is predicted as a mixture of Gaussians.

    No sampling noise enters the state while observing, so none drowns what it remembers. In imagination the
    components stand for a random env's distinct futures, and their spread for its noise.
    """

    variables: int
    components: int

    @property
    def size(self) -> int:
        """Z."""
        return self.variables

    @property
    def input_size(self) -> int:
        """The width of the layer that describes the distribution."""
        return (3 + self.components) * self.variables + self.components

    def parameters(self, output: Tensor, previous: Tensor, unit: Tensor) -> Mixture:
        """Read a layer's output (..., input_size) as a change to the ``previous`` latent (..., V), in ``unit`` (V,)."""
        sizes = [self.variables] * 3 + [self.components * self.variables, self.components]
        forget, change, raw_std, offsets, logits = output.float().split(sizes, -1)
        # The components share most of their mean, so one that has no weight yet stays near the data.
        shared = torch.addcmul(change, (forget - 2).sigmoid(), previous, value=-1)
        means = shared.unsqueeze(-2) + offsets.unflatten(-1, (self.components, self.variables))
        return Mixture(logits.log_softmax(-1), means, F.softplus(raw_std - 1), previous, unit)

    def noise(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        """Draw the noise for ``shape`` samples: V normal numbers, and a uniform one that picks the component."""
        normal = torch.randn(*shape, self.variables, device=device, generator=generator)
        return torch.cat([normal, torch.rand(*shape, 1, device=device, generator=generator)], -1)

    def sample(self, mixture: Mixture, noise: Tensor | None) -> Tensor:
        """Draw z (..., Z), or take the likeliest component's mean if ``noise`` is ``None``."""
        choice = categorical.sample(mixture.log_weights.exp().unsqueeze(-1), None if noise is None else noise[..., -1:])
        mean = (choice.unsqueeze(-1) * mixture.means).sum(-2)
        change = mean if noise is None else torch.addcmul(mean, mixture.std, noise[..., :-1])
        return torch.addcmul(mixture.origin, mixture.unit, change)

    def blurred(self, stochastic: Tensor, noise: Tensor) -> Tensor:
        """Add noise at the resolution that :meth:`surprise` works at."""
        return stochastic + MIN_STD * noise[..., :-1]

    def surprise(self, stochastic: Tensor, mixture: Mixture) -> Tensor:
        """-ln p(z) (...) at a resolution of 0.1 units, shifted so that a sure and right prediction scores 0."""
        variance = mixture.std.square() + MIN_STD**2
        change = (stochastic - mixture.origin) / mixture.unit
        distances = ((change.unsqueeze(-2) - mixture.means).square() / variance.unsqueeze(-2)).sum(-1)
        return 0.5 * (variance / MIN_STD**2).log().sum(-1) - (mixture.log_weights - 0.5 * distances).logsumexp(-1)

    def entropy(self, mixture: Mixture) -> Tensor:
        """The entropy (...) at that resolution, if the components do not overlap."""
        spread = 0.5 * (mixture.std.square() + MIN_STD**2).log() + UNIT_GAUSSIAN_ENTROPY
        return spread.sum(-1) - (mixture.log_weights.exp() * mixture.log_weights).sum(-1)

    def compress(self, stochastic: Tensor) -> Tensor:
        """Reduce z to one number a variable, (..., V)."""
        return stochastic

    def expand(self, compressed: Tensor) -> Tensor:
        """Undo :meth:`compress`."""
        return compressed
