"""From observations to one embedding."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.maths.records import Observation
from sb3_dreamer.models.blocks.convolutions import CONV_FAMILIES
from sb3_dreamer.models.blocks.layers import LayerFactory
from sb3_dreamer.models.blocks.pictures import Moments, moment_count, shrunk
from sb3_dreamer.spaces.observations import VECTOR, ObservationCodec


class Encoder(nn.Module):
    """One MLP for all vector and discrete entries, and one convolutional network for each image size."""

    def __init__(self, architecture: Architecture, codec: ObservationCodec) -> None:
        super().__init__()
        is_direct = architecture.latent == "mixture" and architecture.discrete_sensors
        # The shapes of the discrete entries that the embedding ends with, as they are, and of those that it encodes.
        self.held_groups, self.learned_groups = (
            (codec.discrete_shapes, {}) if is_direct else ({}, codec.discrete_shapes)
        )
        moments = sum(moment_count(architecture, channels) for *_, channels in codec.image_shapes.values())
        has_room = architecture.latent == "mixture" and codec.vector_size + moments < architecture.latent_size
        self.sensors = codec.vector_size + moments if has_room else 0  # that the embedding begins with, as they are
        needs_code = architecture.learned_code or not has_room or self.learned_groups or codec.image_shapes
        flat_size = codec.vector_size + sum(map(math.prod, self.learned_groups.values())) if needs_code else 0
        layers = LayerFactory(architecture)
        self.mlp = layers.hidden(flat_size, architecture.width, architecture.encoder_layers) if flat_size else None
        self.image_shapes = {name: shrunk(architecture, shape) for name, shape in codec.image_shapes.items()}
        families = {name: CONV_FAMILIES[architecture.conv](architecture, s) for name, s in self.image_shapes.items()}
        self.convs = nn.ModuleDict({name: family.encoder() for name, family in families.items()})
        self.canvases = {name: family.canvas for name, family in families.items()}
        degree, shapes = architecture.image_moments, self.image_shapes
        self.moments = nn.ModuleDict({name: Moments(degree, shape) for name, shape in shapes.items() if degree})
        self.size = (self.sensors or moments) + architecture.width * bool(flat_size)
        self.size += sum(family.embedding_size for family in families.values())
        self.size += sum(map(math.prod, self.held_groups.values()))

    def forward(self, scaled: Observation) -> Tensor:
        """Embed a preprocessed observation as (..., size)."""
        parts = [scaled[VECTOR]] if self.sensors and VECTOR in scaled else []
        parts += [moments(scaled[name]) for name, moments in self.moments.items()]
        if self.mlp is not None:
            flat = [scaled[VECTOR]] if VECTOR in scaled else []
            parts.append(self.mlp(torch.cat(flat + [scaled[name].flatten(-2) for name in self.learned_groups], -1)))
        for name, conv in self.convs.items():
            *leading, height, width, _ = scaled[name].shape
            images = scaled[name].flatten(0, -4).movedim(-1, 1)
            if (canvas := self.canvases[name]) != (height, width):
                images = F.pad(images, (0, canvas[1] - width, 0, canvas[0] - height))
            parts.append(conv(images).movedim(1, -1).reshape(*leading, -1))
        return torch.cat(parts + [scaled[name].flatten(-2) for name in self.held_groups], -1)
