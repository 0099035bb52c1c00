"""Hidden layers for a reward, which is often made of a few distances: to a goal, from a set point, of an effort from 0.

From few episodes, ordinary layers learn it from whatever goes with it, such as a speed or the last action. The actor
then seeks that in place of the reward.
"""

from torch import Tensor, nn

from sb3_dreamer.models.blocks.layers import LayerFactory, SparseLinear

# No norm follows these layers, as it would hide how large a distance is. The gains let small weights learn as fast.
_FIRST_SCALE, _FIRST_GAIN = 0.1, 8.0
_LATER_SCALE, _LATER_GAIN = 0.125, 4.0
_ROUNDING = 0.5  # of the corner at a distance of 0


class Distance(nn.Module):
    """A rounded absolute value."""

    def forward(self, x: Tensor) -> Tensor:
        return ((_FIRST_GAIN * x.float()).square() + _ROUNDING**2).sqrt() - 1


class Gain(nn.Module):
    """Stands where a norm would."""

    def forward(self, x: Tensor) -> Tensor:
        return _LATER_GAIN * x


def distance_layers(layers: LayerFactory, shrinkage: Tensor, width: int, depth: int) -> list[nn.Module]:
    """Stack ``depth`` hidden layers, of which the first measures distances along sparse directions."""
    first = SparseLinear(shrinkage, width)
    layers.initialize(first.weight, len(shrinkage), width, _FIRST_SCALE)
    nn.init.zeros_(first.bias)
    stack: list[nn.Module] = [first, Distance()]
    for _ in range(depth - 1):
        stack += [layers.linear(width, width, scale=_LATER_SCALE), Gain(), layers.activation(width)[-1]]
    return stack
