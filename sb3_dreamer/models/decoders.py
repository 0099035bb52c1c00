"""The losses that make a state describe its observation: by decoding it, or with no decoder."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.maths.mixture import numbers_and_one_hots
from sb3_dreamer.maths.records import Observation, State
from sb3_dreamer.maths.redundancy import redundancy
from sb3_dreamer.models.blocks.convolutions import CONV_FAMILIES
from sb3_dreamer.models.blocks.layers import LayerFactory
from sb3_dreamer.models.encoders import Encoder
from sb3_dreamer.models.user_modules import ExtractorEncoder
from sb3_dreamer.spaces.observations import VECTOR, ObservationCodec


class Decoder(nn.Module):
    """The encoder's mirror image. What the state holds as it is needs no network, and has no loss."""

    loss_name = "reconstruction"

    def __init__(
        self,
        architecture: Architecture,
        codec: ObservationCodec,
        encoder: Encoder | ExtractorEncoder,
        feature_size: int,
    ) -> None:
        super().__init__()
        self.held_groups, self.learned_groups = encoder.held_groups, encoder.learned_groups
        self.sensors = min(encoder.sensors, codec.vector_size)
        vector = {VECTOR: (codec.vector_size,)} if codec.vector_size > self.sensors else {}
        self.flat_shapes = {**vector, **self.learned_groups}
        self.flat_sizes = [math.prod(shape) for shape in self.flat_shapes.values()]
        self.image_shapes = encoder.image_shapes
        self.mlp = None
        if self.flat_sizes:
            layers = LayerFactory(architecture)
            self.mlp = layers.mlp(feature_size, architecture.width, architecture.decoder_layers, sum(self.flat_sizes))
        family = CONV_FAMILIES[architecture.conv]
        self.convs = nn.ModuleDict(
            {name: family(architecture, shape).decoder(feature_size) for name, shape in self.image_shapes.items()}
        )

    def forward(self, state: State) -> Observation:
        """Predict the scaled observation, with logits or one-hots for its discrete entries."""
        numbers, one_hots = numbers_and_one_hots(state.stochastic, self.held_groups.values())
        held = dict(zip(self.held_groups, one_hots, strict=True))
        return self._predict(state) | held | ({VECTOR: numbers[..., : self.sensors]} if self.sensors else {})

    def _predict(self, state: State) -> Observation:
        predictions = {}
        if self.mlp is not None:
            outputs = self.mlp(state.features).float().split(self.flat_sizes, -1)
            for (name, shape), output in zip(self.flat_shapes.items(), outputs, strict=True):
                predictions[name] = output.unflatten(-1, shape)
        for name, conv in self.convs.items():
            height, width, _ = self.image_shapes[name]
            images = conv(State(*(part.flatten(0, -2) for part in state))).movedim(1, -1)[:, :height, :width]
            predictions[name] = images.float().unflatten(0, state.recurrent.shape[:-1])
        return predictions

    def loss(self, state: State, scaled: Observation, embedding: Tensor) -> Tensor:
        """Sum the squared errors and cross-entropies of each observation, giving (...)."""
        errors = [
            -prediction.log_softmax(-2) * scaled[name]
            if name in self.learned_groups
            else F.mse_loss(prediction, scaled[name], reduction="none")
            for name, prediction in self._predict(state).items()
        ]
        if not errors:
            return torch.zeros_like(state.recurrent[..., 0])
        return torch.stack([error.flatten(state.recurrent.ndim - 1).sum(-1) for error in errors]).sum(0)


class DecoderFree(nn.Module):
    """R2-Dreamer's stand-in for a decoder: a projection of the state must correlate with the embedding."""

    loss_name = "redundancy"

    def __init__(
        self,
        architecture: Architecture,
        codec: ObservationCodec,
        encoder: Encoder | ExtractorEncoder,
        feature_size: int,
    ) -> None:
        super().__init__()
        self.projection = LayerFactory(architecture).linear(feature_size, encoder.size, bias=False)

    def forward(self, state: State) -> Observation:
        """Refuse."""
        raise DreamerError(
            "This agent was trained with representation='decoder_free', so it has no decoder to predict observations "
            "with. Its latent states, rewards and endings can be predicted; for observations, train one with a decoder."
        )

    def loss(self, states: State, scaled: Observation, embedding: Tensor) -> Tensor:
        """Give the loss of (T, B) states. The encoder learns only through them."""
        return redundancy(self.projection(states.features).flatten(0, 1), embedding.detach().flatten(0, 1))


REPRESENTATION_LOSSES: dict[str, type[Decoder | DecoderFree]] = {"decoder": Decoder, "decoder_free": DecoderFree}
