"""The world model and its loss."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.settings import WorldModelSettings
from sb3_dreamer.maths.records import Batch, Loss, Losses, Metrics, Observation, State
from sb3_dreamer.models.blocks.layers import Averaged, LayerFactory
from sb3_dreamer.models.decoders import REPRESENTATION_LOSSES
from sb3_dreamer.models.encoders import Encoder
from sb3_dreamer.models.heads import SCALAR_HEADS, RobustHead
from sb3_dreamer.models.plain_heads import Opinions, PlainHeads
from sb3_dreamer.models.preprocessor import Preprocessor
from sb3_dreamer.models.rssm import RSSM, RSSMS, Embedding, MixtureRSSM
from sb3_dreamer.models.user_modules import ExtractorEncoder
from sb3_dreamer.spaces.observations import ObservationCodec

_SHRINKAGE_OF_OBSERVED, _SHRINKAGE_OF_THE_REST = 0.1, 0.3


class Replayed(NamedTuple):
    """A batch as the world model has seen it."""

    batch: Batch  # with observations and rewards in the networks' units
    states: State  # (T, B, ...)
    opinions: tuple[Opinions, Opinions] | None  # on rewards and on endings, if there are plain heads


def _shrinkage(rssm: RSSM) -> Tensor:
    """Give each feature's L1 penalty (F,), so that what the observation can explain is not put down to the past."""
    shrinkage = torch.full((rssm.feature_size,), _SHRINKAGE_OF_THE_REST)
    observed = shrinkage[rssm.recurrent_size :]
    observed[:] = _SHRINKAGE_OF_OBSERVED
    observed[rssm.redundant_code] = _SHRINKAGE_OF_THE_REST
    return shrinkage


class WorldModel(nn.Module):
    """Tracks a state from observations, and predicts observations, rewards and endings from it."""

    def __init__(self, architecture: Architecture, codec: ObservationCodec, action_size: int) -> None:
        super().__init__()
        self.preprocessor = Preprocessor(architecture, codec)
        encoder = Encoder if architecture.features_extractor_class is None else ExtractorEncoder
        self.encoder: Encoder | ExtractorEncoder = encoder(architecture, codec)
        embedding = Embedding(self.encoder.size, self.encoder.sensors, tuple(self.encoder.held_groups.values()))
        self.rssm: RSSM = RSSMS[architecture.latent](architecture, embedding, action_size)
        # Only where the code is learned from nothing but what a dream predicts.
        self._recodes = architecture.recode_dreams and bool(self.encoder.sensors)
        self._recodes &= not (codec.image_shapes or self.encoder.learned_groups)
        features = self.rssm.feature_size
        self.decoder = REPRESENTATION_LOSSES[architecture.representation](architecture, codec, self.encoder, features)
        self._reward_cases = 1 + architecture.terminal_rewards  # if the episode goes on, and if it terminates
        self.reward_head = SCALAR_HEADS[architecture.reward_head](
            architecture, features, architecture.reward_layers, self._reward_cases
        )
        if architecture.reward_distances and architecture.reward_layers:
            self.reward_head.measure_distances(architecture, _shrinkage(self.rssm), architecture.reward_layers)
        self.continue_head = LayerFactory(architecture).mlp(
            features, architecture.width, architecture.continue_layers, 1
        )
        self.averaged_continue_head = Averaged(self.continue_head) if architecture.averaged_endings else None
        self.averaged_prior = None
        if architecture.averaged_prior and isinstance(self.rssm, MixtureRSSM):
            self.averaged_prior = Averaged(self.rssm.prior_net)
        self.plain_heads = None
        if architecture.plain_heads:
            step_size = len(self.rssm.last_step(torch.zeros(features)))
            self.plain_heads = PlainHeads(LayerFactory(architecture), step_size, self._reward_cases)

    def observe(
        self, state: State, action: Tensor, observation: Observation, is_first: Tensor, noise: Tensor | None
    ) -> State:
        """Advance (B, ...) states by one real step: ``action`` led to ``observation``."""
        embedding = self._embed(observation, self.preprocessor(observation))
        return self.rssm.observe_step(state, embedding, action, is_first, noise)

    def imagine_step(self, state: State, action: Tensor, noise: Tensor | None, averaged: bool = False) -> State:
        """Advance (N, ...) states with no observation. ``averaged`` is as in :meth:`outcomes`."""
        if not isinstance(self.rssm, MixtureRSSM):
            return self.rssm.imagine_step(state, action, noise)
        encoder = self.encoder.get_submodule("mlp") if self._recodes else None
        return self.rssm.imagine_step(state, action, noise, encoder, self.averaged_prior if averaged else None)

    def decode(self, state: State) -> Observation:
        """Predict the observation in the units that :meth:`observe` takes, with logits for its discrete entries."""
        return self.preprocessor.inverse(self.preprocessor.bounded(self.decoder(self.rssm.decodable(state))))

    def outcomes(self, features: Tensor, settings: WorldModelSettings, averaged: bool = False) -> tuple[Tensor, Tensor]:
        """Predict the scaled reward, and gamma times the probability of going on, both (...).

        :param averaged: Use averaged weights if there are any. They lag, and training averages over updates anyway
        """
        head = (averaged and self.averaged_continue_head) or self.continue_head
        goes_on = head(features).float().squeeze(-1).sigmoid()
        rewards = self.reward_head.mean(self.reward_head(features).unflatten(-1, (self._reward_cases, -1)))
        if self.plain_heads is not None:
            rewards, goes_on = self.plain_heads.blend(self.rssm.last_step(features), rewards, goes_on, averaged)
        reward, *if_terminal = rewards.unbind(-1)
        if if_terminal:
            chance = (goes_on / max(settings.gamma, 1e-6)).clamp(max=1) if settings.discount_in_continue else goes_on
            reward = if_terminal[0].lerp(reward, chance)
        return reward, goes_on * (1.0 if settings.discount_in_continue else settings.gamma)

    def losses(self, batch: Batch, noise: Tensor, settings: WorldModelSettings) -> tuple[Replayed, Losses, Metrics]:
        """Filter a batch, and score the predictions of it."""
        rssm, scaled = self.rssm, self.preprocessor(batch.observation)
        # A first row's reward is a placeholder, which must not be shifted like a real one.
        reward = self.preprocessor.scale_reward(batch.reward, settings.reward_transform).where(~batch.is_first, 0)
        start = rssm.initial(noise.shape[1], noise.device) if batch.context is None else rssm.unpack(batch.context)
        embedding = self._embed(batch.observation, scaled)
        filtered = rssm.observe(start, embedding, batch.action, batch.is_first, noise)
        features = filtered.states.features
        reward_loss, reward_output = self._reward_loss(features, reward, batch.is_terminal)

        def floored(kl: Tensor) -> Tensor:
            return (kl if settings.free_nats_per_step else kl.mean()).clamp(min=settings.free_nats)

        goes_on = ~batch.is_terminal * (settings.gamma if settings.discount_in_continue else 1.0)
        continue_logit = self.continue_head(features).float().squeeze(-1)
        errors = {
            self.decoder.loss_name: self.decoder.loss(filtered.to_decode, scaled, embedding),
            "reward": reward_loss,
            "continue": F.binary_cross_entropy_with_logits(continue_logit, goes_on, reduction="none"),
            "kl_prior": floored(filtered.kl_prior),
            "kl_posterior": floored(filtered.kl_posterior),
        }
        if not settings.fit_first_rows:
            errors |= {name: errors[name] * ~batch.is_first for name in ("reward", "continue")}
        losses = {name: Loss(values, getattr(settings, f"{name}_coef")) for name, values in errors.items()}
        metrics, opinions = {"kl": filtered.kl_prior, **filtered.metrics}, None
        if (plain := self.plain_heads) is not None:
            loss, paid, survives = plain.score(rssm.last_step(features.detach()), reward, goes_on, batch.is_terminal)
            losses["plain_heads"] = Loss(loss * ~batch.is_first)
            on_rewards = Opinions(paid, self.reward_head.mean(reward_output), reward)
            opinions = on_rewards, Opinions(survives, continue_logit.detach().sigmoid(), goes_on)
            metrics |= dict(reward_head_share=plain.reward_blend.share, continue_head_share=plain.continue_blend.share)
        return Replayed(batch._replace(observation=scaled, reward=reward), filtered.states, opinions), losses, metrics

    def follow(self, replayed: Replayed, pool: Callable[[Tensor], Tensor]) -> None:
        """Move the running statistics towards those of a batch. ``pool`` joins all ranks' shares of a tensor."""
        self.rssm.follow_changes(replayed.states, replayed.batch.is_first, pool)
        if self.averaged_continue_head is not None:
            self.averaged_continue_head.follow(self.continue_head)
        if self.averaged_prior is not None:
            self.averaged_prior.follow(self.rssm.get_submodule("prior_net"))
        if self.plain_heads is not None and replayed.opinions is not None:
            self.plain_heads.follow(*replayed.opinions, replayed.batch, pool)
        moments = self.encoder.moments.items() if isinstance(self.encoder, Encoder) else ()
        for name, follower in (*self.preprocessor.pictures.items(), *moments):
            follower.follow(replayed.batch.observation[name], pool)

    def _reward_loss(self, features: Tensor, reward: Tensor, is_terminal: Tensor) -> tuple[Tensor, Tensor]:
        """Give the loss (T, B), and the constant output that it scores."""
        output, *if_terminal = self.reward_head(features).chunk(self._reward_cases, -1)
        if if_terminal:
            output = if_terminal[0].where(is_terminal.unsqueeze(-1), output)
        errors = self.reward_head.loss(output, reward)
        if isinstance(self.reward_head, RobustHead) and self.preprocessor.rewards is not None:
            errors = errors + self.reward_head.ridge(self.preprocessor.rewards.rows_seen.float())
        return errors, output.detach()

    def _embed(self, observation: Observation, scaled: Observation) -> Tensor:
        return self.encoder(observation if isinstance(self.encoder, ExtractorEncoder) else scaled)
