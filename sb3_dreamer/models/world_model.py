"""The world model and its loss."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.settings import WorldModelSettings
from sb3_dreamer.maths.records import ALL, Asked, Batch, Loss, Losses, Metrics, Observation, State
from sb3_dreamer.models.blocks.layers import LayerFactory
from sb3_dreamer.models.deadline import Deadline, KeptDeadline
from sb3_dreamer.models.decoders import REPRESENTATION_LOSSES
from sb3_dreamer.models.encoders import Encoder
from sb3_dreamer.models.heads import SCALAR_HEADS, RobustHead, capped_loss
from sb3_dreamer.models.maps.legend import MAP
from sb3_dreamer.models.maps.rssm import MapRSSM
from sb3_dreamer.models.mixture.rssm import MixtureRSSM
from sb3_dreamer.models.plain.formula import RewardFormula, Standing
from sb3_dreamer.models.plain.heads import Opinions, PlainHeads
from sb3_dreamer.models.plain.new_rows import NewRows
from sb3_dreamer.models.plain.prior import PlainPrior
from sb3_dreamer.models.preprocessor import Preprocessor
from sb3_dreamer.models.progress import Progress
from sb3_dreamer.models.rssm import RSSM, Embedding, SampledRSSM
from sb3_dreamer.models.user_modules import ExtractorEncoder
from sb3_dreamer.spaces.observations import VECTOR, ObservationCodec

_SHRINKAGE_OF_OBSERVED, _SHRINKAGE_OF_THE_REST = 0.1, 0.3


class Replayed(NamedTuple):
    """A batch as the world model has seen it."""

    batch: Batch  # with observations and rewards in the networks' units
    states: State  # (T, B, ...)
    opinions: tuple[Opinions, Opinions] | None  # on rewards and on endings, if there are plain heads
    leads: Tensor | None  # (T - 1, B, Z), of the plain prior over the main one
    formula_leads: Tensor | None  # (T, B), over the reward heads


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
        self.deadline = KeptDeadline(codec.number_count) if architecture.watch_deadline else None
        encoder = Encoder if architecture.features_extractor_class is None else ExtractorEncoder
        self.encoder: Encoder | ExtractorEncoder = encoder(architecture, codec)
        embedding = Embedding(self.encoder.size, self.encoder.sensors, tuple(self.encoder.held_groups.values()))
        self.rssm: RSSM
        if (legend := self.preprocessor.legend) is None:
            kind = MixtureRSSM if architecture.latent == "mixture" else SampledRSSM
            self.rssm = kind(architecture, embedding, action_size)
        else:
            self.rssm = MapRSSM(architecture, embedding, action_size, legend)
        features, decoded = self.rssm.feature_size, (self._mixture or self.rssm).feature_size
        self.decoder = REPRESENTATION_LOSSES[architecture.representation](architecture, codec, self.encoder, decoded)
        self._reward_cases = 1 + architecture.terminal_rewards  # if the episode goes on, and if it terminates
        has_readings = self._mixture and architecture.step_features and self.encoder.sensors
        self._earlier_sensors = self.encoder.sensors if architecture.reward_context and has_readings else 0
        self.reward_head = SCALAR_HEADS[architecture.reward_head](
            architecture, features + self._earlier_sensors, architecture.reward_layers, self._reward_cases
        )
        if architecture.reward_distances and architecture.reward_layers:
            shrinkage = F.pad(_shrinkage(self.rssm), (0, self._earlier_sensors), value=_SHRINKAGE_OF_OBSERVED)
            self.reward_head.measure_distances(architecture, shrinkage, architecture.reward_layers)
        self.progress = None
        if architecture.reward_progress and has_readings:
            self.progress = Progress(LayerFactory(architecture), self.encoder.sensors)
        self.continue_head = LayerFactory(architecture).mlp(
            features, architecture.width, architecture.continue_layers, 1
        )
        self.plain_heads = None
        if architecture.plain_heads:
            step_size = len(self.rssm.last_step(torch.zeros(features)))
            self.plain_heads = PlainHeads(LayerFactory(architecture), step_size, self._reward_cases)
        self.plain_prior = None
        if architecture.plain_prior and self._mixture:
            self.plain_prior = PlainPrior(LayerFactory(architecture), self._mixture, action_size)
        self.formula = None
        has_units = (
            self.preprocessor.sensors and self.preprocessor.rewards and self.encoder.sensors == codec.vector_size
        )
        if architecture.reward_formula and has_readings and has_units and legend is None:
            self.formula = RewardFormula(codec.vector_size, len(self.step_variables(torch.zeros(features))))
        self.new_rows = NewRows() if self.plain_heads or self.plain_prior or self.formula else None

    @property
    def pays_endings_apart(self) -> bool:
        """Whether the reward for a terminal step has an output of its own."""
        return self._reward_cases > 1

    @property
    def _mixture(self) -> MixtureRSSM | None:
        """The recipes' model of all but a map."""
        rssm = self.rssm.rest if isinstance(self.rssm, MapRSSM) else self.rssm
        return rssm if isinstance(rssm, MixtureRSSM) else None

    def known_deadline(self) -> Deadline | None:
        """Give the env's deadline, if one has been found. Asking waits for the device."""
        return None if self.deadline is None else self.deadline.get()

    def suits_long_dreams(self) -> bool:
        """Tell whether the reward has an exact formula, or a close one of distances. Asking waits for the device."""
        return self.formula is not None and bool(self.formula.standing + self.formula.is_distance >= Standing.EXACT)

    def observe(
        self, state: State, action: Tensor, observation: Observation, is_first: Tensor, noise: Tensor | None
    ) -> State:
        """Advance (B, ...) states by one real step: ``action`` led to ``observation``."""
        row = {name: each.unsqueeze(0) for name, each in observation.items()}
        scaled = {name: each[0] for name, each in self._scaled(row, state, is_first.unsqueeze(0)).items()}
        embedding = self._embed(observation, scaled)
        return self.rssm.observe_step(state, embedding, action, is_first, noise)

    def imagine_step(self, state: State, action: Tensor, noise: Tensor | None, asked: Asked = ALL) -> State:
        """Advance (N, ...) states with no observation."""
        if asked.plain_prior and self.plain_prior is not None and isinstance(self.rssm, MixtureRSSM | MapRSSM):
            return self.rssm.imagine_step(state, action, noise, self.plain_prior.revise)
        return self.rssm.imagine_step(state, action, noise)

    def decode(self, state: State) -> Observation:
        """Predict the observation in the units that :meth:`observe` takes, with logits for its discrete entries."""
        predicted = self.preprocessor.bounded(self.decoder(self.rssm.decodable(state)))
        if isinstance(self.rssm, MapRSSM):
            predicted[MAP] = self.rssm.parts(state)[2]
        return self.preprocessor.inverse(predicted)

    @property
    def pays_by_formula_alone(self) -> Tensor:
        """Whether the reward heads have nothing to add, since the formula is in use and no episode has terminated."""
        assert self.formula is not None
        assert self.preprocessor.rewards is not None
        return self.formula.is_used & (self.preprocessor.rewards.terminal_step == 0)

    def outcomes(self, features: Tensor, settings: WorldModelSettings, asked: Asked = ALL) -> tuple[Tensor, Tensor]:
        """Predict the scaled reward, and gamma times the probability of going on, both (...)."""
        goes_on, step = self.continue_head(features).float().squeeze(-1).sigmoid(), None
        if self.plain_heads is not None:
            goes_on = self.plain_heads.blend_endings(step := self.rssm.last_step(features), goes_on)
        discount = goes_on * (1.0 if settings.discount_in_continue else settings.gamma)
        chance = (goes_on / max(settings.gamma, 1e-6)).clamp(max=1) if settings.discount_in_continue else goes_on
        if self.formula is not None and not asked.reward_heads:
            return self.formula(self.step_variables(features), self.preprocessor), discount
        rewards = self.reward_head.mean(self._reward_output(features).unflatten(-1, (self._reward_cases, -1)))
        if (progress := self._progress(features)) is not None:
            rewards = rewards + F.pad(progress.unsqueeze(-1), (0, self._reward_cases - 1))
        if self.plain_heads is not None and step is not None:
            rewards = self.plain_heads.blend_rewards(step, rewards)
        reward, *if_terminal = rewards.unbind(-1)
        if self.formula is not None and asked.formula:
            reward = self.formula(self.step_variables(features), self.preprocessor).where(self.formula.is_used, reward)
            chance = chance.where(~self.pays_by_formula_alone, 1.0)
        return if_terminal[0].lerp(reward, chance) if if_terminal else reward, discount

    def step_variables(self, features: Tensor) -> Tensor:
        """Give what a formula for the reward may read, (..., U)."""
        assert self._mixture is not None
        return self._mixture.step_variables(features)

    def losses(self, batch: Batch, noise: Tensor, settings: WorldModelSettings) -> tuple[Replayed, Losses, Metrics]:
        """Filter a batch, and score the predictions of it."""
        rssm = self.rssm
        # A first row's reward is a placeholder, which must not be shifted like a real one.
        reward = self.preprocessor.scale_reward(batch.reward, settings.reward_transform).where(~batch.is_first, 0)
        start = rssm.initial(noise.shape[1], noise.device) if batch.context is None else rssm.unpack(batch.context)
        scaled = self._scaled(batch.observation, start, batch.is_first)
        embedding = self._embed(batch.observation, scaled)
        filtered = rssm.observe(start, embedding, batch.action, batch.is_first, noise)
        features = filtered.states.features
        reward_loss, predicted_reward = self._reward_loss(features, reward, batch.is_terminal)

        def floored(kl: Tensor) -> Tensor:
            return (kl if settings.free_nats_per_step else kl.mean()).clamp(min=settings.free_nats)

        goes_on = ~batch.is_terminal * (settings.gamma if settings.discount_in_continue else 1.0)
        continue_logit = self.continue_head(features).float().squeeze(-1)
        errors = {
            self.decoder.loss_name: self.decoder.loss(filtered.to_decode, scaled, embedding[..., : self.encoder.size]),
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
            on_rewards = Opinions(paid, predicted_reward, reward)
            opinions = on_rewards, Opinions(survives, continue_logit.detach().sigmoid(), goes_on)
            metrics |= dict(reward_head_share=plain.reward_blend.share, continue_head_share=plain.continue_blend.share)
            predicted_reward = plain.reward_blend(paid, predicted_reward)
        leads = formula_leads = None
        if (formula := self.formula) is not None:
            own = formula(self.step_variables(features.detach()), self.preprocessor)
            formula_leads = formula.leads(own, predicted_reward, reward) * ~batch.is_terminal
            metrics["formula_share"] = formula.is_used.float()
        if (second := self.plain_prior) is not None and (mixture := self._mixture) and filtered.prior is not None:
            codes = filtered.states.stochastic[..., : mixture.latent.size].detach()
            loss, leads = second.score(mixture, codes, batch.action, filtered.prior)
            losses["plain_prior"] = Loss(loss * ~batch.is_first[1:], settings.kl_prior_coef)
            metrics["plain_prior_share"] = second.is_chosen.float()
        seen = batch._replace(observation=scaled, reward=reward)
        return Replayed(seen, filtered.states, opinions, leads, formula_leads), losses, metrics

    def follow(self, replayed: Replayed, pool: Callable[[Tensor], Tensor]) -> None:
        """Move the running statistics towards those of a batch. ``pool`` joins all ranks' shares of a tensor."""
        self.rssm.follow_changes(replayed.states, replayed.batch.is_first, pool)
        if self.new_rows is not None:
            tally = self.new_rows.count(replayed.batch, pool)
            if self.plain_heads is not None and replayed.opinions is not None:
                self.plain_heads.follow(*replayed.opinions, tally, pool)
            if self.plain_prior is not None and replayed.leads is not None:
                self.plain_prior.follow(replayed.leads, tally, pool)
            if self.formula is not None and replayed.formula_leads is not None:
                self.formula.follow(replayed.formula_leads, tally, pool)
        moments = self.encoder.moments.items() if isinstance(self.encoder, Encoder) else ()
        for name, follower in (*self.preprocessor.pictures.items(), *moments):
            follower.follow(replayed.batch.observation[name], pool)

    def _reward_loss(self, features: Tensor, reward: Tensor, is_terminal: Tensor) -> tuple[Tensor, Tensor]:
        """Give the loss (T, B), and the constant prediction that it scores."""
        output, *if_terminal = self._reward_output(features).chunk(self._reward_cases, -1)
        if if_terminal:
            output = if_terminal[0].where(is_terminal.unsqueeze(-1), output)
        predicted = self.reward_head.mean(output.detach())
        if (progress := self._progress(features)) is None:
            errors = self.reward_head.loss(output, reward)
        else:  # each fits what the other leaves
            progress = progress * ~is_terminal if if_terminal else progress
            errors = self.reward_head.loss(output, reward - progress.detach())
            errors, predicted = errors + capped_loss(progress + predicted - reward), predicted + progress.detach()
        if isinstance(self.reward_head, RobustHead) and self.preprocessor.rewards is not None:
            errors = errors + self.reward_head.ridge(self.preprocessor.rewards.rows_seen.float())
        return errors, predicted

    def _reward_output(self, features: Tensor) -> Tensor:
        """Run the reward head. It could work the sensors before the step out from the features, but is slow to."""
        if self._earlier_sensors and self._mixture:
            features = torch.cat([features, self._mixture.readings(features)[0]], -1)
        return self.reward_head(features)

    def _progress(self, features: Tensor) -> Tensor | None:
        if self.progress is None or self._mixture is None:
            return None
        progress, rewards = self.progress(*self._mixture.readings(features)), self.preprocessor.rewards
        # Runaway costs would bend the potential, whose errors then swamp the small costs that matter.
        return progress if rewards is None else progress * ~rewards.costs_explode

    def _scaled(self, observation: Observation, before: State, is_first: Tensor) -> Observation:
        """Preprocess (T, B, ...) observations that follow a state. If that holds the sensors, it bridges glitches."""
        scaled, warp = self.preprocessor(observation), self.preprocessor.warp
        if warp is None or not self.encoder.sensors:
            return scaled
        last = before.stochastic[..., : len(warp.knee)]
        return scaled | {VECTOR: warp.without_glitches(scaled[VECTOR], observation[VECTOR], last, is_first)}

    def _embed(self, observation: Observation, scaled: Observation) -> Tensor:
        embedding = self.encoder(observation if isinstance(self.encoder, ExtractorEncoder) else scaled)
        return torch.cat([embedding, scaled[MAP]], -1) if MAP in scaled else embedding
