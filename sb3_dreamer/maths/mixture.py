"""The recipes' latent, which an observation fixes exactly, and whose next value is predicted as a mixture.

z holds V numbers, and then C one-hot classes of any discrete variables. No sampling noise enters it while observing, so
none drowns what the state remembers. In imagination the M components stand for a random env's distinct futures.

A number may also *rest*: keep its value exactly, as a goal does until it is reached. A Gaussian would dream it as a
random walk, and the reward head, which knows that the goal moves when it is reached, would pay for every step.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sb3_dreamer.maths import categorical
from sb3_dreamer.maths.latents import MIN_STD, UNIT_GAUSSIAN_ENTROPY

_LEAST_RANDOM_STD = 0.25  # in units of a jump. With a wider spread, where it lands is put down to chance


class Changes(NamedTuple):
    """How the numbers usually change in one step, each (V,)."""

    size: Tensor  # the root mean square of a change
    jumps: Tensor | None = None  # flags the numbers that may rest. Their size is that of a jump
    rest_logit: Tensor | None = None  # of the share of steps in which they do

    def rests(self, output: Tensor, numbers: Tensor) -> "Rests":
        """Read a network's ``output`` (..., M or 1, V) for the step after ``numbers`` (..., V)."""
        assert self.jumps is not None
        assert self.rest_logit is not None
        return Rests(output * self.jumps + self.rest_logit, numbers, self.jumps)


class Rests(NamedTuple):
    """The chance that each number keeps its last value. The Gaussians describe it only where it does not."""

    logits: Tensor  # (..., M or 1, V)
    values: Tensor  # (..., V)
    applies: Tensor  # (V,). The other numbers have no such chance, and their Gaussians describe every step

    def kept(self, numbers: Tensor) -> Tensor:
        """Flag those of the ``numbers`` (..., V) that rested."""
        return (numbers == self.values) & self.applies


class Draw(NamedTuple):
    """A sample of z."""

    code: Tensor  # (..., Z)
    moved: Tensor | None = None  # (..., V), 1 for a number that did not rest, with the gradient of that chance


class Mixture(NamedTuple):
    """In each component the numbers are Gaussian over (z - origin) / unit, and the discrete variables independent."""

    log_weights: Tensor  # (..., M)
    means: Tensor  # (..., M, V)
    std: Tensor  # (..., V), the same in all components
    origin: Tensor  # (..., V), what all components predict in common
    unit: Tensor  # (V,)
    logits: tuple[Tensor, ...] = ()  # (..., M, classes, variables) for each group of discrete variables
    rests: Rests | None = None

    @property
    def weights_if_moved(self) -> Tensor:
        """The components' weights (..., M, V or 1) for a number that does not rest."""
        log_weights = self.log_weights.unsqueeze(-1)
        return log_weights.exp() if self.rests is None else (log_weights - F.softplus(self.rests.logits)).softmax(-2)

    @property
    def mean(self) -> Tensor:
        """That of (z - origin) / unit over all components, for numbers that do not rest, (..., V)."""
        return (self.weights_if_moved * self.means).sum(-2)

    def if_moved(self, errors: Tensor, numbers: Tensor) -> Tensor:
        """Zero the ``errors`` of those of z's ``numbers`` that rested, both (..., V)."""
        return errors if self.rests is None else errors * ~self.rests.kept(numbers)

    def offset(self, numbers: Tensor) -> Tensor:
        """Give (z - origin) / unit for z's ``numbers`` (..., V)."""
        return (numbers - self.origin) / self.unit

    def detach(self) -> "Mixture":
        """Give the same distribution as a constant."""
        *parts, logits, rests = self
        rests = None if rests is None else Rests(*(part.detach() for part in rests))
        return Mixture._make([*(part.detach() for part in parts), tuple(group.detach() for group in logits), rests])


@dataclass(frozen=True)
class MixtureLatent:
    """Reads, samples and scores a :class:`Mixture`. It holds no tensors."""

    numbers: int
    components: int
    groups: tuple[tuple[int, int], ...] = ()  # of discrete variables: (classes, variables)
    may_rest: bool = False

    @property
    def size(self) -> int:
        """Z."""
        return self.numbers + sum(map(math.prod, self.groups))

    @property
    def variables(self) -> int:
        """The numbers and the discrete variables."""
        return self.numbers + sum(variables for _, variables in self.groups)

    @property
    def noise_size(self) -> int:
        """The numbers that one draw takes."""
        return 1 + self.variables + self.numbers * self.may_rest

    @property
    def input_size(self) -> int:
        """The width of the layer that describes the distribution."""
        return sum(self._output_sizes)

    @property
    def _output_sizes(self) -> list[int]:
        of_groups = [((1 + self.components) * classes + 1) * variables for classes, variables in self.groups]
        of_rests = [(1 + self.components) * self.numbers] * self.may_rest
        return [self.numbers] * 3 + [self.components * self.numbers, self.components, *of_groups, *of_rests]

    def split(self, stochastic: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Do :func:`numbers_and_one_hots` for this latent's groups."""
        return numbers_and_one_hots(stochastic, self.groups)

    def parameters(self, output: Tensor, previous: Tensor, changes: Changes) -> Mixture:
        """Read a layer's output (..., input_size) as a change to the ``previous`` z."""
        forget, change, raw_std, offsets, weights, *of_groups = output.float().split(self._output_sizes, -1)
        (origin, one_hots), unit, rests = self.split(previous), changes.size, None
        if self.may_rest:
            common, own = of_groups.pop().unflatten(-1, (-1, self.numbers)).tensor_split([1], -2)
            rests = changes.rests(own + common, origin)
        # The components share most of their mean and logits, so one that has no weight yet stays near the data.
        shared = torch.addcmul(change, (forget - 2).sigmoid(), origin, value=-1)
        origin, means = torch.addcmul(origin, unit, shared), offsets.unflatten(-1, (self.components, self.numbers))
        logits = tuple(self._logits(*pair) for pair in zip(of_groups, one_hots, strict=True))
        return Mixture(weights.log_softmax(-1), means, F.softplus(raw_std - 1), origin, unit, logits, rests)

    def _logits(self, output: Tensor, previous: Tensor) -> Tensor:
        classes, variables = previous.shape[-2:]
        stay, shared, offsets = output.unflatten(-1, (-1, variables)).tensor_split([1, 1 + classes], -2)
        return torch.addcmul(shared, stay, previous).unsqueeze(-3) + offsets.unflatten(-2, (self.components, classes))

    def noise(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        """Draw V normal numbers, and uniform ones for the component, each discrete variable and each rest."""
        normal = torch.randn(*shape, self.numbers, device=device, generator=generator)
        uniform = torch.rand(*shape, self.noise_size - self.numbers, device=device, generator=generator)
        return torch.cat([normal, uniform], -1)

    def sample(self, mixture: Mixture, noise: Tensor | None) -> Draw:
        """Draw z, or take the likeliest component's mode if ``noise`` is ``None``."""
        sizes = [self.numbers, 1, *(variables for _, variables in self.groups), *[self.numbers] * self.may_rest]
        normal, uniform, *of_groups = [None] * len(sizes) if noise is None else noise.split(sizes, -1)
        choice = categorical.sample(mixture.log_weights.exp().unsqueeze(-1), uniform).unsqueeze(-1)
        mean = (choice * mixture.means).sum(-2)
        change = mean if normal is None else torch.addcmul(mean, mixture.std, normal)
        numbers, moved = torch.addcmul(mixture.origin, mixture.unit, change), None
        if (rests := mixture.rests) is not None:
            chance, its_noise = (choice * rests.logits).sum(-2).sigmoid(), of_groups.pop()
            does_rest = chance.detach() > (0.5 if its_noise is None else its_noise)
            # Where a jump lands by chance, any slope in its mean is a flaw that the actor would follow.
            numbers = numbers.detach().where(rests.applies & (mixture.std > _LEAST_RANDOM_STD), numbers)
            numbers, moved = rests.values.where(does_rest, numbers), ~does_rest + (chance.detach() - chance)
        one_hots = [
            categorical.sample((choice.unsqueeze(-1) * logits).sum(-3).softmax(-2), its_noise)
            for logits, its_noise in zip(mixture.logits, of_groups, strict=True)
        ]
        return Draw(_joined(numbers, one_hots), moved)

    def blurred(self, stochastic: Tensor, noise: Tensor) -> Tensor:
        """Add noise to the numbers, at the resolution that :meth:`surprise` works at."""
        numbers, one_hots = self.split(stochastic)
        return _joined(numbers + MIN_STD * noise[..., : self.numbers], [each.flatten(-2) for each in one_hots])

    def surprise(self, stochastic: Tensor, mixture: Mixture) -> Tensor:
        """-ln p(z) (...) at a resolution of 0.1 units, shifted so that a sure and right prediction scores 0."""
        numbers, one_hots = self.split(stochastic)
        variance = mixture.std.square() + MIN_STD**2
        costs = 0.5 * (mixture.offset(numbers).unsqueeze(-2) - mixture.means).square() / variance.unsqueeze(-2)
        if (rests := mixture.rests) is not None:
            costs = F.softplus(rests.logits) + costs.where(~rests.kept(numbers).unsqueeze(-2), -rests.logits)
        fits = mixture.log_weights - costs.sum(-1)
        for logits, one_hot in zip(mixture.logits, one_hots, strict=True):
            fits = fits + (logits.log_softmax(-2) * one_hot.unsqueeze(-3)).sum((-2, -1))
        return 0.5 * mixture.if_moved((variance / MIN_STD**2).log(), numbers).sum(-1) - fits.logsumexp(-1)

    def error_of_mean(self, stochastic: Tensor, mixture: Mixture) -> Tensor:
        """Score the whole mixture's mean of the numbers, giving (...).

        The likelihood divides a squared error by the variance, and so gives up on the steps that it finds hard. This
        divides by the spread, as beta-NLL does (Seitzer et al., 2022). The two agree where a prediction is sure.
        """
        # Only the origin learns from it. Its noise would keep the components from parting into distinct futures.
        fixed = mixture.detach()
        weights, numbers = fixed.weights_if_moved, self.split(stochastic)[0]
        mean = (weights * fixed.means).sum(-2)
        between = (weights * (fixed.means - mean.unsqueeze(-2)).square()).sum(-2)
        spread = (between + fixed.std.square() + MIN_STD**2).sqrt()
        return 0.5 * mixture.if_moved((mixture.offset(numbers) - mean).square() / (spread * MIN_STD), numbers).sum(-1)

    def squared_errors(self, stochastic: Tensor, mixture: Mixture) -> Tensor:
        """Square each error (..., Z) of the mixture's mean: a number's in units, a class's or a rest's as a chance."""
        numbers, one_hots = self.split(stochastic)
        weights = mixture.log_weights.exp()[..., None, None]
        of_classes = [
            (one_hot - (weights * logits.softmax(-2)).sum(-3)).flatten(-2)
            for logits, one_hot in zip(mixture.logits, one_hots, strict=True)
        ]
        of_numbers = mixture.if_moved((mixture.offset(numbers) - mixture.mean).square(), numbers)
        if (rests := mixture.rests) is not None:
            chance = (weights.squeeze(-1) * rests.logits.sigmoid()).sum(-2)
            of_numbers = of_numbers + 2 * (chance - rests.kept(numbers).float()).square()
        return _joined(of_numbers, [each.square() for each in of_classes])

    def entropy(self, mixture: Mixture) -> Tensor:
        """The entropy (...) at that resolution, if the components do not overlap and no number rests."""
        spread = 0.5 * (mixture.std.square() + MIN_STD**2).log() + UNIT_GAUSSIAN_ENTROPY
        within = sum(categorical.entropy(logits.softmax(-2)) for logits in mixture.logits)
        return spread.sum(-1) + (mixture.log_weights.exp() * (within - mixture.log_weights)).sum(-1)

    def compress(self, stochastic: Tensor) -> Tensor:
        """Reduce z to one number a variable. Classes count from 1, so that an all-zero z stays all zeros."""
        numbers, one_hots = self.split(stochastic)
        return _joined(numbers, [(each.argmax(-2) + 1) * each.sum(-2) for each in one_hots])

    def expand(self, compressed: Tensor) -> Tensor:
        """Undo :meth:`compress`."""
        numbers, *places = compressed.split([self.numbers, *(variables for _, variables in self.groups)], -1)
        pairs = zip(places, self.groups, strict=True)
        return _joined(numbers, [categorical.one_hot(place - 1, classes).flatten(-2) for place, (classes, _) in pairs])


def numbers_and_one_hots(stochastic: Tensor, groups: Collection[tuple[int, int]]) -> tuple[Tensor, list[Tensor]]:
    """Cut z (..., Z) into its numbers (..., V) and each group's one-hots (..., classes, variables)."""
    if not groups:
        return stochastic, []
    sizes = [math.prod(shape) for shape in groups]
    numbers, *flat = stochastic.split([stochastic.shape[-1] - sum(sizes), *sizes], -1)
    return numbers, [each.unflatten(-1, shape) for each, shape in zip(flat, groups, strict=True)]


def _joined(numbers: Tensor, rest: list[Tensor]) -> Tensor:
    return torch.cat([numbers, *rest], -1) if rest else numbers
