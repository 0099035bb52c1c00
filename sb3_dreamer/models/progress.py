"""The part of a reward that pays for progress: the rise in some function of the sensors, such as minus a distance.

A network that reads the whole step fits it with small errors, and the actor finds a loop along which those add up.
The rises of one function cancel around any loop, whatever its errors.
"""

import torch
from torch import Tensor, nn

from sb3_dreamer.models.blocks.distances import distance_layers
from sb3_dreamer.models.blocks.layers import LayerFactory

_WIDTH, _DEPTH, _LAST_SCALE = 32, 2, 0.01
_GAIN = 3.0  # a step crosses only a small part of the sensors' range


class Progress(nn.Module):
    """A potential over ``sensors`` numbers."""

    def __init__(self, layers: LayerFactory, sensors: int) -> None:
        super().__init__()
        hidden = distance_layers(layers, torch.zeros(sensors), _WIDTH, _DEPTH)
        self.potential = nn.Sequential(*hidden, layers.linear(_WIDTH, 1, scale=_LAST_SCALE, bias=False))

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        """Give its rise (...) between two readings (..., sensors)."""
        start, end = self.potential(torch.stack([before, after])).float().squeeze(-1)
        return _GAIN * (end - start)
