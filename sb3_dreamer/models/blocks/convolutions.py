"""The families of image network, each an encoder and a decoder for images of any size.

A family works on a *canvas*: the image, padded with grey to sides that its strides divide.
Encoders map (N, channels, *canvas) to features; decoders map a state (N, ...) back. Pixels are x / 255 - 0.5.
"""

import math
from abc import ABC, abstractmethod
from itertools import pairwise

from torch import Tensor, nn

from sb3_dreamer.config.architecture import BLOCKS, Architecture
from sb3_dreamer.maths.records import State
from sb3_dreamer.models.blocks.layers import LayerFactory, TransposedConv, UpsampledConv


class ConvFamily(ABC):
    """Builds the networks for one image shape."""

    canvas: tuple[int, int]
    embedding_size: int

    def __init__(self, architecture: Architecture, shape: tuple[int, int, int]) -> None:
        self.architecture = architecture
        self.layers = LayerFactory(architecture)
        self.height, self.width, self.channels = shape

    @abstractmethod
    def encoder(self) -> nn.Module:
        """Make the encoder."""

    @abstractmethod
    def decoder(self, feature_size: int) -> nn.Module:
        """Make the decoder."""

    def _depths(self, *multiples: int) -> list[int]:
        return [multiple * self.architecture.conv_depth for multiple in multiples]

    def _cells(self, stride: int, at_least: int = 1) -> tuple[int, int]:
        """Set the canvas to a whole number of ``stride``-sized cells, and give their number along each side."""
        rows, columns = (max(at_least, math.ceil(side / stride)) for side in (self.height, self.width))
        self.canvas = rows * stride, columns * stride
        return rows, columns

    def _strided(self, kind: type, channels: list[int], kernels: list[int], padding: int) -> nn.Sequential:
        """Stack stride-2 convolutions. A decoder's last one predicts pixels, so it stays linear."""
        stack = nn.Sequential()
        for index, ((inputs, outputs), kernel) in enumerate(zip(pairwise(channels), kernels, strict=True), 1):
            stack.append(self.layers.conv(kind, inputs, outputs, kernel, 2, padding))
            if kind is nn.Conv2d or index < len(kernels):
                stack.extend(self.layers.conv_activation(outputs))
        return stack


class _LinearStem(nn.Module):
    def __init__(self, layers: LayerFactory, feature_size: int, grid: tuple[int, int], channels: int) -> None:
        super().__init__()
        self.shape = (*grid, channels)
        self.linear = layers.linear(feature_size, math.prod(self.shape))

    def forward(self, state: State) -> Tensor:
        return self.linear(state.features).unflatten(-1, self.shape).movedim(-1, 1)


class _BlockStem(nn.Module):
    def __init__(self, layers: LayerFactory, feature_size: int, grid: tuple[int, int], channels: int) -> None:
        super().__init__()
        self.shape = (*grid, channels)
        size, width, outputs = layers.architecture.recurrent_size, layers.architecture.width, math.prod(self.shape)
        self.from_recurrent = layers.block_linear(size, outputs)
        self.from_stochastic = layers.mlp(feature_size - size, 2 * width, 1, outputs)

    def forward(self, state: State) -> Tensor:
        # Block j supplies the j-th eighth of the channels at every position.
        blocks = self.from_recurrent(state.recurrent).unflatten(-1, (*self.shape[:2], self.shape[2] // BLOCKS))
        grid = blocks.movedim(1, -2).flatten(-2) + self.from_stochastic(state.stochastic).unflatten(-1, self.shape)
        return grid.movedim(-1, 1)


class _CenteredSigmoid(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.float().sigmoid() - 0.5


class Unpadded(ConvFamily):
    """Stride-2 convolutions without padding: sides 64, 31, 14, 6, 2 down, and 1, 5, 13, 30, 64 up."""

    def __init__(self, architecture: Architecture, shape: tuple[int, int, int]) -> None:
        super().__init__(architecture, shape)
        rows, columns = self._cells(16, at_least=4)
        self.embedding_size = (rows - 2) * (columns - 2) * 8 * architecture.conv_depth
        self.grid = rows - 3, columns - 3

    def encoder(self) -> nn.Module:
        return self._strided(nn.Conv2d, [self.channels, *self._depths(1, 2, 4, 8)], [4] * 4, 0)

    def decoder(self, feature_size: int) -> nn.Module:
        channels = [*self._depths(32, 4, 2, 1), self.channels]
        stem = _LinearStem(self.layers, feature_size, self.grid, channels[0])
        return nn.Sequential(stem, *self._strided(TransposedConv, channels, [5, 5, 6, 6], 0))


class Strided(ConvFamily):
    """Padded stride-2 convolutions, as many as bring the image down to about 4 x 4."""

    def __init__(self, architecture: Architecture, shape: tuple[int, int, int]) -> None:
        super().__init__(architecture, shape)
        stages = max(1, round(math.log2(max(self.height, self.width) / 4)))
        self.grid = self._cells(2**stages)
        self.depths = self._depths(*(min(2**stage, 8) for stage in range(stages)))
        self.embedding_size = math.prod(self.grid) * self.depths[-1]

    def encoder(self) -> nn.Module:
        return self._strided(nn.Conv2d, [self.channels, *self.depths], [4] * len(self.depths), 1)

    def decoder(self, feature_size: int) -> nn.Module:
        channels = [*reversed(self.depths), self.channels]
        return nn.Sequential(
            _LinearStem(self.layers, feature_size, self.grid, channels[0]),
            *self.layers.conv_activation(channels[0]),
            *self._strided(TransposedConv, channels, [4] * len(self.depths), 1),
        )


class Pooled(ConvFamily):
    """5 x 5 convolutions at full resolution, with max-pooling down and nearest-neighbour upsampling back."""

    def __init__(self, architecture: Architecture, shape: tuple[int, int, int]) -> None:
        super().__init__(architecture, shape)
        self.grid = self._cells(16)
        self.depths = self._depths(2, 3, 4, 4)
        self.embedding_size = math.prod(self.grid) * self.depths[-1]

    def encoder(self) -> nn.Module:
        stack = nn.Sequential()
        for inputs, outputs in pairwise([self.channels, *self.depths]):
            stack.extend([self._conv(nn.Conv2d, inputs, outputs), nn.MaxPool2d(2)])
            stack.extend(self.layers.conv_activation(outputs))
        return stack

    def decoder(self, feature_size: int) -> nn.Module:
        stem = _LinearStem if self.architecture.latent == "mixture" else _BlockStem  # whose blocks are those of h
        stack = nn.Sequential(stem(self.layers, feature_size, self.grid, self.depths[-1]))
        for inputs, outputs in pairwise([*reversed(self.depths), self.channels]):
            stack.extend([*self.layers.conv_activation(inputs), self._conv(UpsampledConv, inputs, outputs)])
        return stack.append(_CenteredSigmoid())

    def _conv(self, kind: type[nn.Conv2d], inputs: int, outputs: int) -> nn.Conv2d:
        return self.layers.conv(kind, inputs, outputs, 5, 1, 2)


class _Regrouping(nn.Module):
    """Moves the pixels of each square of (N, height, width, channels) into channels, or with ``spreads``, back."""

    def __init__(self, side: int, spreads: bool = False) -> None:
        super().__init__()
        self.side, self.spreads = side, spreads

    def forward(self, grid: Tensor) -> Tensor:
        (count, height, width, _), side = grid.shape, self.side
        if self.spreads:
            return grid.unflatten(-1, (side, -1)).transpose(2, 3).reshape(count, height * side, width * side, -1)
        rows = grid.reshape(count, height // side, side, width // side, -1)
        return rows.transpose(2, 3).flatten(-2)


class _MoveChannels(nn.Module):
    def __init__(self, source: int, destination: int) -> None:
        super().__init__()
        self.axes = source, destination

    def forward(self, images: Tensor) -> Tensor:
        return images.movedim(*self.axes)


class _Code(nn.Module):
    def forward(self, state: State) -> Tensor:
        return state.features


class Patches(ConvFamily):
    """Convolutions whose windows do not overlap, 4 x 4 and then 2 x 2, and a dense layer. The cheapest family.

    Each is one matrix product, which a CPU does several times as fast as a convolution with so few channels.
    """

    def __init__(self, architecture: Architecture, shape: tuple[int, int, int]) -> None:
        super().__init__(architecture, shape)
        self.grid = self._cells(8)
        self.fine, self.coarse = self._depths(4, 8)
        self.embedding_size = 2 * architecture.width

    def encoder(self) -> nn.Module:
        return nn.Sequential(
            _MoveChannels(1, -1),
            _Regrouping(4),
            *self.layers.hidden(16 * self.channels, self.fine),
            _Regrouping(2),
            *self.layers.hidden(4 * self.fine, self.coarse),
            nn.Flatten(),
            *self.layers.hidden(math.prod(self.grid) * self.coarse, self.embedding_size // 2),
            *self.layers.hidden(self.embedding_size // 2, self.embedding_size),
        )

    def decoder(self, feature_size: int) -> nn.Module:
        return nn.Sequential(
            _Code(),
            *self.layers.mlp(feature_size, self.architecture.width, 1, math.prod(self.grid) * self.coarse),
            nn.Unflatten(-1, (*self.grid, self.coarse)),
            *self.layers.activation(self.coarse),
            self.layers.linear(self.coarse, 4 * self.fine),
            _Regrouping(2, spreads=True),
            *self.layers.activation(self.fine),
            self.layers.linear(self.fine, 16 * self.channels, scale=0.1),
            _Regrouping(4, spreads=True),
            _MoveChannels(-1, 1),
        )


CONV_FAMILIES: dict[str, type[Unpadded | Strided | Pooled | Patches]] = {
    "unpadded": Unpadded,
    "strided": Strided,
    "pooled": Pooled,
    "patches": Patches,
}
