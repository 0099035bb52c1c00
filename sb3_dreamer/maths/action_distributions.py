"""The actor's distributions.

Each reads the actor's float32 ``output`` (..., input_size). A *draw* is what the density is defined on; the
*action* is the draw made fit for the world model and the env. Densities and entropies sum over dimensions.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.maths import categorical
from sb3_dreamer.maths.latents import UNIT_GAUSSIAN_ENTROPY, sigmoid_std

_LOG_SQRT_TAU = 0.5 * math.log(2 * math.pi)
FORBIDDEN = -1e9  # the output for a class that a mask rules out


class ActionDistribution(nn.Module, ABC):
    """The interface that all of them share."""

    def __init__(self, input_size: int, noise_size: int) -> None:
        super().__init__()
        self.input_size = input_size
        self.noise_size = noise_size

    def noise(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        """Draw the noise for ``shape`` samples."""
        return torch.rand(*shape, self.noise_size, device=device, generator=generator)

    def noise_from_normal(self, normal: Tensor) -> Tensor:
        """Turn standard normal numbers into such noise."""
        return torch.special.ndtr(normal)

    def random_action(self, uniform: Tensor) -> Tensor:
        """Turn numbers in [0, 1), (..., noise_size), into an action, with every action as likely as any other."""
        return 2 * uniform - 1

    def restricted(self, output: Tensor, legality: Tensor) -> Tensor:
        """Rule out the classes whose ``legality`` (..., M) is negative, but never the best that a variable has."""
        return output

    @abstractmethod
    def draw(self, output: Tensor, noise: Tensor | None) -> Tensor:
        """Sample (..., A) with a gradient to ``output``, or take the mode if ``noise`` is ``None``."""

    def action(self, draw: Tensor) -> Tensor:
        """Turn a draw into an action."""
        return draw

    @abstractmethod
    def log_prob(self, output: Tensor, draw: Tensor) -> Tensor:
        """Score a draw, giving (...)."""

    @abstractmethod
    def entropy(self, output: Tensor, draw: Tensor) -> Tensor:
        """Give the entropy (...), estimated from ``draw`` where it has no closed form."""

    def saturation(self, output: Tensor) -> Tensor:
        """Sum the squares (...) of what enters the tanh or softmax, which passes no gradient once that is large."""
        return output.chunk(2, -1)[0].square().sum(-1)


def _clip_straight_through(x: Tensor, limit: float) -> Tensor:
    constant = x.detach()
    return constant.clamp(-limit, limit) + (x - constant)


def _gaussian_log_prob(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return -0.5 * ((x - mean) / std).square() - std.log() - _LOG_SQRT_TAU


class Gaussian(ActionDistribution):
    """A plain Gaussian with its mean in (-1, 1). The action is clipped; the density is not."""

    def __init__(self, size: int) -> None:
        super().__init__(2 * size, size)

    def mean_and_std(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Read the actor's output."""
        mean, raw = output.chunk(2, -1)
        return mean.tanh(), 0.9 * (raw + 2).sigmoid() + 0.1

    def noise(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        return torch.randn(*shape, self.noise_size, device=device, generator=generator)

    def noise_from_normal(self, normal: Tensor) -> Tensor:
        return normal

    def draw(self, output: Tensor, noise: Tensor | None) -> Tensor:
        mean, std = self.mean_and_std(output)
        return mean if noise is None else torch.addcmul(mean, std, noise)

    def action(self, draw: Tensor) -> Tensor:
        return _clip_straight_through(draw, 1.0)

    def log_prob(self, output: Tensor, draw: Tensor) -> Tensor:
        return _gaussian_log_prob(draw, *self.mean_and_std(output)).sum(-1)

    def entropy(self, output: Tensor, draw: Tensor) -> Tensor:
        return (self.mean_and_std(output)[1].log() + UNIT_GAUSSIAN_ENTROPY).sum(-1)


class ClippedGaussian(Gaussian):
    """The same, but a draw beyond the bounds has no gradient, as it has no effect.

    So the spread narrows where a bound is best, and the policy does not come to rely on noise that evaluation lacks.
    """

    def action(self, draw: Tensor) -> Tensor:
        return draw.clamp(-1, 1)


class TanhGaussian(Gaussian):
    """The tanh of a Gaussian whose standard deviation starts near 5. The draw is the value before the tanh."""

    def mean_and_std(self, output: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = output.chunk(2, -1)
        return 5 * (mean / 5).tanh(), F.softplus(raw + math.log(math.expm1(5))) + 1e-4

    def action(self, draw: Tensor) -> Tensor:
        return draw.tanh()

    def log_prob(self, output: Tensor, draw: Tensor) -> Tensor:
        return super().log_prob(output, draw) - self._log_slope(draw)

    def entropy(self, output: Tensor, draw: Tensor) -> Tensor:
        return super().entropy(output, draw) + self._log_slope(draw)

    @staticmethod
    def _log_slope(draw: Tensor) -> Tensor:
        return 2 * (math.log(2) - draw - F.softplus(-2 * draw)).sum(-1)


class TruncatedGaussian(ActionDistribution):
    """A Gaussian restricted to [-1, 1], sampled through its inverse distribution function."""

    def __init__(self, size: int) -> None:
        super().__init__(2 * size, size)

    def draw(self, output: Tensor, noise: Tensor | None) -> Tensor:
        location, scale, low, high = self._standardized(output)
        if noise is None:
            return location
        quantile = torch.lerp(torch.special.ndtr(low), torch.special.ndtr(high), noise).clamp(1e-6, 1 - 1e-6)
        return _clip_straight_through(location + scale * math.sqrt(2) * (2 * quantile - 1).erfinv(), 1 - 1e-6)

    def log_prob(self, output: Tensor, draw: Tensor) -> Tensor:
        location, scale, low, high = self._standardized(output)
        return (_gaussian_log_prob(draw, location, scale) - self._mass(low, high).log()).sum(-1)

    def entropy(self, output: Tensor, draw: Tensor) -> Tensor:
        _, scale, low, high = self._standardized(output)
        mass = self._mass(low, high)
        low_term, high_term = (bound * (-0.5 * bound.square() - _LOG_SQRT_TAU).exp() for bound in (low, high))
        return (UNIT_GAUSSIAN_ENTROPY + (scale * mass).log() + (low_term - high_term) / (2 * mass)).sum(-1)

    @staticmethod
    def _standardized(output: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Give the location, the scale, and the two bounds in units of the scale."""
        mean, raw = output.chunk(2, -1)
        location, scale = mean.tanh(), sigmoid_std(raw)
        return location, scale, (-1 - location) / scale, (1 - location) / scale

    @staticmethod
    def _mass(low: Tensor, high: Tensor) -> Tensor:
        return torch.special.ndtr(high) - torch.special.ndtr(low)


class Categorical(ActionDistribution):
    """One straight-through one-hot for each discrete variable.

    :param groups: The variables' numbers of classes. Each group is a flat (K, V), padded to its widest variable
    :param mask_places: Where each of the A numbers has its flag in a mask; ``None`` for the same order
    """

    possible: Tensor  # (A,), false for padding
    mask_places: Tensor  # (A,)

    def __init__(self, groups: list[list[int]], unimix: float, mask_places: list[int] | None = None) -> None:
        masks = [torch.arange(max(classes)).unsqueeze(-1) < torch.tensor(classes) for classes in groups]
        super().__init__(sum(mask.numel() for mask in masks), sum(map(len, groups)))
        self.unimix, self._shapes = unimix, [tuple(mask.shape) for mask in masks]
        self.register_buffer("possible", torch.cat([mask.flatten() for mask in masks]), persistent=False)
        self.register_buffer("mask_places", torch.tensor(mask_places or range(self.input_size)), persistent=False)

    def probs(self, output: Tensor) -> list[Tensor]:
        """Read the actor's output as (..., K, V) probabilities for each group."""
        allowed = self._allowed(output)
        pairs = zip(self._by_group(output.where(allowed, -math.inf)), self._by_group(allowed.float()), strict=True)
        return [logits.softmax(-2).lerp(ones / ones.sum(-2, keepdim=True), self.unimix) for logits, ones in pairs]

    def restricted(self, output: Tensor, legality: Tensor) -> Tensor:
        groups = self._by_group(legality.index_select(-1, self.mask_places))
        is_legal = [(group >= group.amax(-2, keepdim=True).clamp(max=0)).flatten(-2) for group in groups]
        return output.where(torch.cat(is_legal, -1), FORBIDDEN)

    def random_action(self, uniform: Tensor) -> Tensor:
        return self.draw(uniform.new_zeros(*uniform.shape[:-1], self.input_size), uniform)

    def draw(self, output: Tensor, noise: Tensor | None) -> Tensor:
        counts = [variables for _, variables in self._shapes]
        # Noise of exactly 0 would pick the first class, even a forbidden one.
        noises = [None] * len(counts) if noise is None else noise.clamp(min=1e-12).split(counts, -1)
        return torch.cat([categorical.sample(*pair) for pair in zip(self.probs(output), noises, strict=True)], -1)

    def log_prob(self, output: Tensor, draw: Tensor) -> Tensor:
        return (categorical.safe_log(self._flat_probs(output)) * draw).sum(-1)

    def entropy(self, output: Tensor, draw: Tensor) -> Tensor:
        return categorical.entropy(self._flat_probs(output).unsqueeze(-1))

    def saturation(self, output: Tensor) -> Tensor:
        return (output * self._allowed(output)).square().sum(-1)

    def _allowed(self, output: Tensor) -> Tensor:
        return self.possible & (output != FORBIDDEN)

    def _flat_probs(self, output: Tensor) -> Tensor:
        return torch.cat([probs.flatten(-2) for probs in self.probs(output)], -1)

    def _by_group(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([math.prod(shape) for shape in self._shapes], -1)
        return [piece.unflatten(-1, shape) for piece, shape in zip(pieces, self._shapes, strict=True)]
