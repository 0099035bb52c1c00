"""Layers, and one factory that initialises and stacks them as an architecture says."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.config.architecture import BLOCKS, Architecture

Conv = TypeVar("Conv", bound=nn.Conv2d | nn.ConvTranspose2d)

_ACTIVATIONS = {"elu": nn.ELU, "relu": nn.ReLU, "silu": nn.SiLU, "tanh": nn.Tanh}
_NORM_EPS = 1e-4
_TRUNCATION_GAIN = 1.1368  # restores unit variance to a normal cut at two standard deviations


class RMSNorm(nn.RMSNorm):
    """RMSNorm in float32 under any autocast."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    """LayerNorm in float32 under any autocast."""

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input.float(), self.normalized_shape, self.weight, self.bias, self.eps)


class OverChannels(nn.Module):
    """Applies a norm to each pixel of (N, channels, height, width)."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(images.movedim(1, -1)).movedim(-1, 1)


class Without(nn.Module):
    """Leaves a range of numbers out of (..., F)."""

    def __init__(self, left_out: range) -> None:
        super().__init__()
        self.left_out = left_out

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[..., : self.left_out.start], x[..., self.left_out.stop :]], -1)


class SparseLinear(nn.Linear):
    """A linear map whose weights the optimiser also moves towards zero, as an L1 penalty does."""

    shrinkage: Tensor  # (inputs,), each input's share of the learning rate

    def __init__(self, shrinkage: Tensor, outputs: int) -> None:
        super().__init__(len(shrinkage), outputs)
        self.register_buffer("shrinkage", shrinkage)

    @classmethod
    def in_place_of(cls, linear: nn.Module, shrinkage: Tensor) -> Self:
        """Make one that starts with the weights of a plain ``linear`` map."""
        sparse = cls(shrinkage, len(linear.get_parameter("bias")))
        sparse.load_state_dict(linear.state_dict() | {"shrinkage": shrinkage})
        return sparse


class BlockLinear(nn.Module):
    """Eight independent linear maps, each from one eighth of the input to one eighth of the output."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(BLOCKS, outputs // BLOCKS, inputs // BLOCKS))
        self.bias = nn.Parameter(torch.zeros(BLOCKS, outputs // BLOCKS)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, inputs) to (N, 8, outputs / 8)."""
        parts, weight = x.unflatten(-1, (BLOCKS, -1)).transpose(0, 1), self.weight.mT
        return (parts.bmm(weight) if self.bias is None else self.bias[:, None].baddbmm(parts, weight)).transpose(0, 1)


class UpsampledConv(nn.Conv2d):
    """Nearest-neighbour 2x upsampling and then a padded 5 x 5 convolution, computed at the lower resolution.

    Each of the four pixels that one input pixel becomes sees only 3 x 3 distinct inputs. Summing the taps that fall on
    the same input gives the same result for a third of the work.
    """

    def forward(self, input: Tensor) -> Tensor:
        assert self.bias is not None
        phase, tap = torch.arange(2, device=input.device), torch.arange(5, device=input.device)
        falls_on = ((phase[:, None, None] + tap) // 2 == tap[:3, None]).float()  # (phase, input pixel, tap)
        with torch.autocast("cuda" if input.is_cuda else "cpu", enabled=False):
            kernel = torch.einsum("pak,qbl,oikl->pqoiab", falls_on, falls_on, self.weight).flatten(0, 2)
        phases = F.conv2d(input, kernel, self.bias.repeat(4), padding=1).movedim(1, -1)
        count, height, width, _ = phases.shape
        pixels = phases.unflatten(-1, (2, -1)).transpose(2, 3).reshape(count, 2 * height, 2 * width, -1)
        return pixels.movedim(-1, 1)


class TransposedConv(nn.ConvTranspose2d):
    """A transposed convolution. On a single pixel it is a linear map, which is several times faster."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if input.shape[-2:] != (1, 1) or self.padding != (0, 0):
            return super().forward(input, output_size)
        assert self.bias is not None
        pixels = (input.flatten(1) @ self.weight.flatten(1)).unflatten(-1, self.weight.shape[1:])
        return (pixels + self.bias[:, None, None]).contiguous(memory_format=torch.channels_last)


class LayerFactory:
    """Makes layers with an architecture's initialisation, norm and activation."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture

    @torch.no_grad()
    def initialize(self, weight: Tensor, fan_in: int, fan_out: int, scale: float = 1.0) -> None:
        """Fill ``weight`` in place."""
        if self.architecture.weight_init == "glorot":
            weight.uniform_(-1, 1).mul_(scale * math.sqrt(6 / (fan_in + fan_out)))
        else:
            nn.init.trunc_normal_(weight).mul_(scale * _TRUNCATION_GAIN / math.sqrt(fan_in))

    def linear(
        self, inputs: int, outputs: int, *, scale: float = 1.0, bias: bool = True, fan_in: int | None = None
    ) -> nn.Linear:
        """Make a linear layer. One that is a part of a wider layer takes the ``fan_in`` of the whole."""
        layer = nn.Linear(inputs, outputs, bias)
        self.initialize(layer.weight, fan_in or inputs, outputs, scale)
        if bias:
            nn.init.zeros_(layer.bias)
        return layer

    def block_linear(self, inputs: int, outputs: int, *, bias: bool = True, fan_in: int | None = None) -> BlockLinear:
        """Make a block-linear layer, whose fan-in counts the inputs of all blocks."""
        layer = BlockLinear(inputs, outputs, bias)
        self.initialize(layer.weight, fan_in or inputs, outputs)
        return layer

    def conv(self, kind: type[Conv], inputs: int, outputs: int, kernel: int, stride: int, padding: int) -> Conv:
        """Make a convolution or a transposed one."""
        layer = kind(inputs, outputs, kernel, stride, padding)
        self.initialize(layer.weight, kernel**2 * inputs, kernel**2 * outputs)
        assert layer.bias is not None
        nn.init.zeros_(layer.bias)
        return layer

    def activation(self, width: int) -> list[nn.Module]:
        """Make what follows a hidden linear map: the norm, if any, and the activation."""
        return [*self._norm(width), self._nonlinearity(self.architecture.activation)]

    def conv_activation(self, channels: int) -> list[nn.Module]:
        """Make what follows a hidden convolution."""
        return [*map(OverChannels, self._norm(channels)), self._nonlinearity(self.architecture.conv_activation)]

    def hidden(self, inputs: int, width: int, depth: int = 1) -> nn.Sequential:
        """Stack ``depth`` hidden layers."""
        layers: list[nn.Module] = []
        # A norm undoes the scale, so smaller weights give the same outputs, and training outweighs them sooner.
        scale = 1.0 if self.architecture.norm == "none" else self.architecture.hidden_scale
        for index in range(depth):
            layers += [self.linear(width if index else inputs, width, scale=scale), *self.activation(width)]
        return nn.Sequential(*layers)

    def mlp(self, inputs: int, width: int, depth: int, outputs: int, scale: float = 1.0) -> nn.Sequential:
        """Stack ``depth`` hidden layers and a linear output whose initial weights are multiplied by ``scale``."""
        return self.hidden(inputs, width, depth).append(self.linear(width if depth else inputs, outputs, scale=scale))

    def _nonlinearity(self, name: str) -> nn.Module:
        # These two need only their result for the gradient, so working in place halves what a layer keeps.
        in_place = name in ("elu", "relu") and self.architecture.norm == "none"
        return _ACTIVATIONS[name](inplace=True) if in_place else _ACTIVATIONS[name]()

    def _norm(self, width: int) -> list[nn.Module]:
        if self.architecture.norm == "none":
            return []
        norm = (RMSNorm if self.architecture.norm == "rms" else LayerNorm)(width, eps=_NORM_EPS)
        nn.init.constant_(norm.weight, self.architecture.norm_gain)
        return [norm]


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Let gradients pass through what ``module`` computes in this block, without reaching its parameters."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
