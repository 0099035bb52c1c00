"""The user's own networks: an SB3 features extractor as the encoder, and a module that adds losses."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.maths.records import Batch, Loss, Losses, Observation
from sb3_dreamer.models.blocks.layers import LayerFactory
from sb3_dreamer.models.blocks.pictures import shrunk
from sb3_dreamer.spaces.observations import ObservationCodec


class ExtractorEncoder(nn.Module):
    """Takes the encoder's place. It reads observations that the preprocessor has not touched, as SB3 gives them."""

    sensors = 0

    def __init__(self, architecture: Architecture, codec: ObservationCodec) -> None:
        super().__init__()
        assert architecture.features_extractor_class is not None
        space = copy.deepcopy(codec.space)  # NatureCNN samples from it, which would move the env's generator
        self.extractor = architecture.features_extractor_class(space, **architecture.features_extractor_kwargs or {})
        if (features := getattr(self.extractor, "features_dim", None)) is None:
            raise DreamerError(
                f"{type(self.extractor).__name__} has no features_dim. Derive features_extractor_class from "
                "stable_baselines3.common.torch_layers.BaseFeaturesExtractor."
            )
        self.held_groups: dict[str, tuple[int, int]] = {}
        self.learned_groups = codec.discrete_shapes
        self.image_shapes = {name: shrunk(architecture, shape) for name, shape in codec.image_shapes.items()}
        self._codec, self._features, self.size = codec, int(features), architecture.width
        # Features come on any scale, and those of a frozen network need something that learns after them.
        self.mlp = LayerFactory(architecture).hidden(self._features, self.size, architecture.encoder_layers)

    def forward(self, observation: Observation) -> Tensor:
        """Embed an observation as (..., size)."""
        leading = self._codec.leading_axes(observation)
        flat = {name: values.flatten(0, len(leading) - 1) for name, values in observation.items()}
        features = self.extractor(self._codec.as_in_sb3(flat))
        if features.shape[1:] != (self._features,):
            raise DreamerError(
                f"{type(self.extractor).__name__} gives features of shape {tuple(features.shape)}. Make them "
                f"(batch, features_dim), and features_dim is {self._features}."
            )
        return self.mlp(features.float()).unflatten(0, leading)


class Sequences(NamedTuple):
    """What an auxiliary loss is given. Row t is the arrival at observation t."""

    latents: Tensor  # (T, B, F), with a gradient to the world model
    observations: Any  # (T, B, ...) or a dict of them, as a features extractor gets them
    actions: Tensor  # (T, B, A), that led here
    rewards: Tensor  # (T, B)
    is_first: Tensor  # (T, B)
    is_terminal: Tensor  # (T, B)


def auxiliary_losses(module: nn.Module, latents: Tensor, batch: Batch, codec: ObservationCodec) -> Losses:
    """Call the user's module, and name what it gives for the log."""
    observations = codec.as_in_sb3(batch.observation)
    result = module(Sequences(latents, observations, batch.action, batch.reward, batch.is_first, batch.is_terminal))
    named = {f"auxiliary_{name}": each for name, each in result.items()} if isinstance(result, Mapping) else None
    named = named or {"auxiliary": result}
    if not all(isinstance(each, Tensor) and each.is_floating_point() for each in named.values()):
        raise DreamerError(
            f"{type(module).__name__} gave {result!r:.100}. Return a loss as a float tensor, or a dict of them by name."
        )
    return {name: Loss(values.float()) for name, values in named.items()}


@contextmanager
def in_training_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Turn dropout and batch statistics on for a block, but not in parts whose weights are all frozen."""
    woken = [part for module in modules for part in _unfrozen_parts(module)]
    for part in woken:
        part.training = True
    try:
        yield
    finally:
        for part in woken:
            part.training = False


def _unfrozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    learns = [weight.requires_grad for weight in module.parameters()]
    if any(learns) or not learns:
        yield module
        for child in module.children():
            yield from _unfrozen_parts(child)
