"""Between a map's codes and its planes: one grid of flags for each kind of thing on it."""

import math

import torch
from torch import Tensor, nn

from sb3_dreamer.maths.categorical import one_hot
from sb3_dreamer.maths.records import Observation
from sb3_dreamer.models.maps.markers import Markers
from sb3_dreamer.spaces.maps import MapLayout
from sb3_dreamer.spaces.observations import VECTOR, ObservationCodec

MAP = "map"  # the planes in a preprocessed observation, (..., planes * cells)


class Legend(nn.Module):
    """Says what each plane stands for. learning/survey/maps.py fills it in.

    A space does not tell a map from a table of readings. So the networks have room for both, and see one of them as
    a constant: a map's sensors, or a table's planes.
    """

    is_map: Tensor  # 1 once replay has shown that it is
    steps_seen: Tensor  # in the last sample that could change that verdict
    order: Tensor  # which of the layout's ways to read it applies
    channel: Tensor  # (planes, channels), one-hot, or all 0 for a plane that is still free
    code: Tensor  # (planes,)
    orders: Tensor
    covers: Tensor

    def __init__(self, layout: MapLayout, codec: ObservationCodec) -> None:
        super().__init__()
        self.layout, orders = layout, torch.from_numpy(layout.places).flatten(1)
        self._classes, variables = codec.discrete_shapes.get(layout.source, (0, codec.vector_size))
        self._shape = codec.image_shapes.get(layout.source, (variables,))  # of the source, less any axis of classes
        self.markers = Markers(layout, codec.vector_size) if layout.markers else None
        for name in ("is_map", "steps_seen", "order"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("channel", torch.zeros(layout.planes, layout.places.shape[1] + len(layout.markers)))
        self.register_buffer("code", torch.ones(layout.planes))
        covers = torch.zeros(math.prod(self._shape)).index_fill(0, orders[0], 1)
        self.register_buffer("orders", orders, persistent=False)
        self.register_buffer("covers", covers.view(self._shape), persistent=False)

    def values(self, observation: Observation) -> Tensor:
        """Take the map (..., channels, cells) from a raw observation. Its last channels are the markers'."""
        numbers = observation[self.layout.source]
        numbers = numbers.argmax(-2) if self._classes else numbers.flatten(-len(self._shape))
        own = numbers.index_select(-1, self._places).float().unflatten(-1, (-1, self.layout.cells))
        return own if self.markers is None else torch.cat([own, self.markers(observation[VECTOR])], -2)

    def planes(self, observation: Observation) -> Tensor:
        """Give the planes (..., planes, cells) of a raw observation."""
        # A matrix product could round the codes, at a GPU's lower precision.
        of_planes = (self.values(observation).unsqueeze(-3) * self.channel.unsqueeze(-1)).sum(-2)
        return (of_planes == self.code.unsqueeze(-1)) * self.is_map

    def forward(self, observation: Observation, scaled: Observation) -> Observation:
        """Move the map in the ``scaled`` form of a raw observation to its planes, leaving zeros or the first class."""
        if self.markers is not None:
            scaled = scaled | {VECTOR: scaled[VECTOR] * (1 - self.is_map * self.markers.covers())}
        own, hidden = scaled[self.layout.source], self.is_map * self.covers > 0
        blank = one_hot(torch.zeros_like(self.covers), self._classes) if self._classes else 0.0
        return scaled | {self.layout.source: torch.where(hidden, blank, own), MAP: self.planes(observation).flatten(-2)}

    def inverse(self, observation: Observation) -> Observation:
        """Move it back, in raw units. Where a dream has put two codes in one cell, the later plane's shows."""
        rest, source = {name: each for name, each in observation.items() if name != MAP}, self.layout.source
        flags = observation[MAP].unflatten(-1, (self.layout.planes, 1, -1)) * self.channel.unsqueeze(-1)
        is_last = flags.cumsum(-3) == flags.sum(-3, keepdim=True)
        values = (flags * is_last * self.code[:, None, None]).sum(-3)
        values, marks = values.tensor_split([self.layout.places.shape[1]], -2)
        if self.markers is not None:
            rest[VECTOR] = torch.where(
                self.is_map * self.markers.covers() > 0, self.markers.inverse(marks), rest[VECTOR]
            )
        numbers = values.new_zeros(*values.shape[:-2], self.covers.numel()).index_copy(
            -1, self._places, values.flatten(-2)
        )
        # As logits, these leave no chance of another class.
        own = one_hot(numbers, self._classes).log() if self._classes else numbers.unflatten(-1, self._shape)
        return rest | {source: torch.where(self.is_map * self.covers > 0, own, rest[source])}

    @property
    def _places(self) -> Tensor:
        return self.orders[-1].where(self.order > 0, self.orders[0])
