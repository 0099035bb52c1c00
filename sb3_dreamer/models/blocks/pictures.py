"""Pictures between the env's bytes and what the networks read."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.maths.running import follow_root_mean_square
from sb3_dreamer.maths.transforms import LINEAR_RANGE, squash_tails

Shape = tuple[int, int, int]  # height, width, channels

_TOTAL_VARIANCE = 100.0  # of a centred picture, whatever its size and contrast
_RATE, _SMALLEST_SCALE, _SMALLEST_MOMENT = 0.001, 0.01, 0.02


def shrinkage(architecture: Architecture, shape: Shape) -> int:
    """Give the side of the squares that each become one pixel."""
    return math.ceil(max(shape[:2]) / architecture.largest_image_side)


def shrunk(architecture: Architecture, shape: Shape) -> Shape:
    """Give the shape in which the networks see a picture."""
    factor = shrinkage(architecture, shape)
    return math.ceil(shape[0] / factor), math.ceil(shape[1] / factor), shape[2]


def moment_count(architecture: Architecture, channels: int) -> int:
    """Count the :class:`Moments` of a picture."""
    degree = architecture.image_moments
    return channels * (degree + 1) * (degree + 2) // 2 if degree else 0


class Moments(nn.Module):
    """Weighs each channel of (..., height, width, channels) by the products of Legendre polynomials in x and y.

    Of a thing on a still background they give the place, size and tilt, and they change smoothly as it moves. A code
    that is learned by reconstruction takes thousands of updates to do that, since near pictures share no pixel.

    Each is divided by its running root mean square, so that a change of lighting does not dwarf a small thing's move.
    """

    weights: Tensor
    scale: Tensor
    batches_seen: Tensor

    def __init__(self, degree: int, shape: Shape) -> None:
        super().__init__()
        orders = torch.arange(degree + 1)
        rows, columns = (
            torch.special.legendre_polynomial_p((2 * torch.arange(side)[:, None] + 1) / side - 1, orders)
            * ((2 * orders + 1) / side).sqrt()
            for side in shape[:2]
        )
        planes = [torch.outer(rows[:, i], columns[:, j]) for i in range(degree + 1) for j in range(degree + 1 - i)]
        weights = torch.kron(torch.stack(planes).flatten(1), torch.eye(shape[2]))
        self.register_buffer("weights", weights, persistent=False)
        self.register_buffer("scale", torch.ones(len(weights)))
        self.register_buffer("batches_seen", torch.zeros(()))

    def forward(self, pictures: Tensor) -> Tensor:
        return squash_tails(self._sums(pictures) / self.scale, LINEAR_RANGE)

    def follow(self, pictures: Tensor, pool: Callable[[Tensor], Tensor]) -> None:
        """Move the scales towards those of (T, B, ...) pictures."""
        squares = pool(self._sums(pictures).square().mean((0, 1))[None]).mean(0)
        follow_root_mean_square(self.scale, self.batches_seen, squares, _RATE, _SMALLEST_MOMENT)

    def _sums(self, pictures: Tensor) -> Tensor:
        return F.linear(pictures.flatten(-3), self.weights)


class PictureScaler(nn.Module):
    """Shrinks (..., height, width, channels) bytes by averaging, and scales them to -0.5..0.5.

    With ``center_images`` it then takes away the running mean picture and divides by one running scale. What never
    changes drops out, so a small or faint thing that moves is all that there is to reconstruct.
    """

    center: Tensor
    scale: Tensor
    batches_seen: Tensor

    def __init__(self, architecture: Architecture, shape: Shape) -> None:
        super().__init__()
        self._shape, self._factor, self._centers = shape, shrinkage(architecture, shape), architecture.center_images
        if self._centers:
            self.register_buffer("center", torch.zeros(shrunk(architecture, shape)))
            self.register_buffer("scale", torch.ones(()))
            self.register_buffer("batches_seen", torch.zeros(()))

    def forward(self, pixels: Tensor) -> Tensor:
        scaled = (pixels.float() if self._factor == 1 else self._means(pixels)) / 255 - 0.5
        return (scaled - self.center) / self.scale if self._centers else scaled

    def inverse(self, scaled: Tensor) -> Tensor:
        """Undo the call, giving every pixel of a square the same colour."""
        pixels = ((scaled * self.scale + self.center if self._centers else scaled) + 0.5) * 255
        pixels = pixels.repeat_interleave(self._factor, -3).repeat_interleave(self._factor, -2)
        return pixels[..., : self._shape[0], : self._shape[1], :]

    def follow(self, scaled: Tensor, pool: Callable[[Tensor], Tensor]) -> None:
        """Move the statistics towards those of (T, B, ...) pictures that they have scaled."""
        if not self._centers:
            return
        rows = scaled[0]  # a sequence's other pictures would add little
        mean, squares = pool(rows.mean(0)[None]).mean(0), pool(rows.square().mean(0)[None]).mean(0)
        rate = self.batches_seen.add_(1).reciprocal().clamp(min=_RATE)
        variance = (squares - rate * mean.square()).sum().clamp(min=0) / _TOTAL_VARIANCE
        self.center.add_(rate * self.scale * mean)
        self.scale.copy_((self.scale * (1 - rate + rate * variance).sqrt()).clamp(min=_SMALLEST_SCALE))

    def _means(self, pixels: Tensor) -> Tensor:
        factor, (height, width, _) = self._factor, self._shape
        for axis, side in ((-3, height), (-2, width)):
            if missing := -side % factor:  # the last row or column fills up its squares
                pixels = torch.cat([pixels, *[pixels.narrow(axis, side - 1, 1)] * missing], axis)
        rows = pixels.unflatten(-3, (-1, factor)).unbind(-3)
        summed = sum(rows[1:], rows[0].float()).unflatten(-2, (-1, factor)).unbind(-2)
        return sum(summed[1:], summed[0]) / factor**2
