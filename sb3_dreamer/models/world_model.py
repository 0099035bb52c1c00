"""The world model and its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.settings import WorldModelSettings
from sb3_dreamer.maths.records import Batch, Metrics, Observation, State
from sb3_dreamer.models.decoders import REPRESENTATION_LOSSES
from sb3_dreamer.models.encoders import Encoder
from sb3_dreamer.models.heads import SCALAR_HEADS
from sb3_dreamer.models.layers import LayerFactory
from sb3_dreamer.models.rssm import RSSM
from sb3_dreamer.spaces.observations import ObservationCodec


class WorldModel(nn.Module):
    """Tracks a state from observations, and predicts observations, rewards and endings from it."""

    def __init__(self, architecture: Architecture, codec: ObservationCodec, action_size: int) -> None:
        super().__init__()
        self.encoder = Encoder(architecture, codec)
        self.rssm = RSSM(architecture, self.encoder.size, action_size)
        features = self.rssm.feature_size
        self.decoder = REPRESENTATION_LOSSES[architecture.representation](architecture, codec, self.encoder, features)
        self.reward_head = SCALAR_HEADS[architecture.reward_head](architecture, features, architecture.reward_layers)
        self.continue_head = LayerFactory(architecture).mlp(
            features, architecture.width, architecture.continue_layers, 1
        )

    def observe(
        self, state: State, action: Tensor, observation: Observation, is_first: Tensor, noise: Tensor | None
    ) -> State:
        """Advance (B, ...) states by one real step: ``action`` led to ``observation``."""
        embedding = self.encoder(observation)
        return self.rssm.observe_step(state, *self.rssm.prepare(embedding, action, is_first), noise)[0]

    def outcomes(self, features: Tensor, settings: WorldModelSettings) -> tuple[Tensor, Tensor]:
        """Predict the reward, and gamma times the probability of going on, both (...)."""
        goes_on = self._continue_logit(features).sigmoid()
        return self.reward_head.predict(features), goes_on * (1.0 if settings.discount_in_continue else settings.gamma)

    def embed(self, observation: Observation) -> Tensor:
        """Embed replayed observations."""
        return self.encoder(observation)

    def loss(self, batch: Batch, noise: Tensor, settings: WorldModelSettings) -> tuple[Tensor, State, Metrics]:
        """Give the weighted loss, the posterior states (T, B, ...) and the metrics of a batch."""
        rssm, latent = self.rssm, self.rssm.latent
        start = rssm.initial(noise.shape[1], noise.device) if batch.context is None else rssm.unpack(batch.context)
        embedding = self.embed(batch.observation)
        states, posterior = rssm.observe(start, embedding, batch.action, batch.is_first, noise)
        prior, features = rssm.prior(states.recurrent), states.features

        def floored(kl: Tensor) -> Tensor:
            return (kl if settings.free_nats_per_step else kl.mean()).clamp(min=settings.free_nats).mean()

        kl = latent.kl(posterior.detach(), prior)
        goes_on = ~batch.is_terminal * (settings.gamma if settings.discount_in_continue else 1.0)
        losses = {
            self.decoder.loss_name: self.decoder.loss(states, batch.observation, embedding),
            "reward": self.reward_head.loss(self.reward_head(features), batch.reward).mean(),
            "continue": F.binary_cross_entropy_with_logits(self._continue_logit(features), goes_on),
            "kl_prior": floored(kl),
            "kl_posterior": floored(latent.kl(posterior, prior.detach())),
        }
        total = torch.stack([getattr(settings, f"{name}_coef") * loss for name, loss in losses.items()]).sum()
        metrics = {
            "world_model_loss": total,
            **{f"{name}_loss": loss for name, loss in losses.items()},
            "kl": kl.mean(),
            "prior_entropy": latent.entropy(prior.detach()).mean(),
            "posterior_entropy": latent.entropy(posterior.detach()).mean(),
        }
        return total, states, metrics

    def _continue_logit(self, features: Tensor) -> Tensor:
        return self.continue_head(features).float().squeeze(-1)
