"""The actor and the critic, and how they learn in imagination."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.settings import BehaviorSettings
from sb3_dreamer.maths import action_distributions as distributions
from sb3_dreamer.maths.gradient_gate import gated
from sb3_dreamer.maths.mixed_actions import Mixed
from sb3_dreamer.maths.pairs import as_large_as, difference_errors
from sb3_dreamer.maths.records import Batch, ImaginationNoise, Loss, Losses, Metrics, State
from sb3_dreamer.maths.returns import Targets, imagined_targets, percentiles, replayed_returns
from sb3_dreamer.maths.running import if_finite
from sb3_dreamer.models.blocks.layers import LayerFactory, SparseLinear, Without, frozen
from sb3_dreamer.models.heads import SCALAR_HEADS, RangedHead
from sb3_dreamer.models.rssm import RSSM
from sb3_dreamer.models.world_model import WorldModel
from sb3_dreamer.spaces.actions import ActionCodec, CompositeActions, DiscreteActions

_CONTINUOUS: dict[str, Callable[[int], distributions.ActionDistribution]] = {
    "gaussian": distributions.Gaussian,
    "clipped_gaussian": distributions.ClippedGaussian,
    "tanh_gaussian": distributions.TanhGaussian,
    "truncated_gaussian": distributions.TruncatedGaussian,
}
_WITH_CLASSES = (distributions.Categorical, Mixed)
_RETURN_RANGE_RATE, _MEMORY_USE_RATE = 0.01, 0.005
_CENTER_RATE, _CENTER_PULL = 0.2, 0.005


class Rollout(NamedTuple):
    """Imagined experience."""

    features: Tensor  # (H + 1, N, F), start included
    actor_output: Tensor  # (H, N, ...)
    draw: Tensor  # (H, N, A)
    to_value: Tensor  # the same numbers as ``features``, with a path of their own for the critic's gradient
    first_seen: Tensor  # (N, F), the starts as the actor saw them


class Returns(NamedTuple):
    """What the losses of a rollout found out about its returns."""

    of_starts: Tensor  # (N,)
    running_range: Tensor  # (2,), the next value of ``return_range``
    center: Tensor  # the next value of ``value_center``
    memory_use: Tensor  # its next value


def _forgets(starts: Tensor, settings: BehaviorSettings) -> Tensor:
    """Flag the rollouts (N,) in which the actor has no memory."""
    return torch.arange(len(starts), device=starts.device) < int(settings.memoryless_fraction * len(starts))


def _scale(return_range: Tensor) -> Tensor:
    return (return_range[1] - return_range[0]).clamp(min=1)  # or sparse reward would amplify noise


def _distribution(architecture: Architecture, actions: ActionCodec) -> distributions.ActionDistribution:
    if isinstance(actions, CompositeActions):
        parts: list[Any] = [_distribution(architecture, codec) for codec in actions.codecs]
        return Mixed(*parts) if len(parts) > 1 else parts[0]
    if isinstance(actions, DiscreteActions):
        places = actions.mask_places.tolist()
        return distributions.Categorical(actions.grouped_classes, architecture.actor_unimix, places)
    return _CONTINUOUS[architecture.actor_distribution](actions.size)


class ActorCritic(nn.Module):
    """Learns to maximise whichever reward it is given for an imagined rollout."""

    return_range: Tensor  # (2,), running 5th and 95th percentiles of the returns
    value_center: Tensor  # the share of the value that all states have in common, or 0; the critic adds the rest
    critic_updates: Tensor
    memory_use: Tensor  # the running share of the returns' range that a rollout loses if the actor has no memory

    def __init__(self, architecture: Architecture, actions: ActionCodec, rssm: RSSM) -> None:
        super().__init__()
        feature_size = rssm.feature_size - len(rssm.for_outcomes)
        self.distribution = _distribution(architecture, actions)
        self.actor = LayerFactory(architecture).mlp(
            feature_size,
            architecture.width,
            architecture.actor_layers,
            self.distribution.input_size,
            architecture.actor_output_scale,
        )
        if architecture.actor_memory_shrinkage:
            is_memory = torch.arange(feature_size) < rssm.cell_size
            self.actor[0] = SparseLinear.in_place_of(self.actor[0], architecture.actor_memory_shrinkage * is_memory)
        self.critic = SCALAR_HEADS[architecture.critic_head](architecture, feature_size, architecture.critic_layers)
        if rssm.for_outcomes:
            for network in (self.actor, self.critic.mlp):
                network.insert(0, Without(rssm.for_outcomes))
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("return_range", torch.zeros(2))
        self.register_buffer("value_center", torch.zeros(()))
        self.register_buffer("memory_use", torch.zeros(()))
        self.register_buffer("critic_updates", torch.zeros((), dtype=torch.float64))  # SB3 expects only floats

    @property
    def return_scale(self) -> Tensor:
        """What the actor's objective was last divided by, under ``scale_returns``."""
        return _scale(self.return_range)

    def act(
        self, features: Tensor, noise: Tensor | None, legality: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Choose an action (N, A), among those that ``legality`` allows. Also give the actor's output and the draw."""
        output = self.actor(features).float()
        if legality is not None:
            output = self.distribution.restricted(output, legality)
        draw = self.distribution.draw(output, noise)
        return self.distribution.action(draw), output, draw

    def imagine(
        self,
        model: WorldModel,
        state: State,
        noise: ImaginationNoise,
        settings: BehaviorSettings,
        legality: Callable[[int, Tensor], Tensor] | None = None,
    ) -> Rollout:
        """Roll the policy out from constant states (N, ...). Under REINFORCE, only the actor builds a graph.

        In the first ``memoryless_fraction`` of the rollouts, the actor sees each state as an episode's first. That is
        all that ``predict(observation)`` shows it, and so it learns to do without memory wherever it can.

        With ``closed_loop_gradient``, an action's gradient allows for how the later ones answer to what it changes.
        Without it they count as fixed, so that in an unstable system each small push seems to end in a fall.

        :param legality: Given a step's number and its features, says which actions may be taken
        """
        steps, forgets = [], _forgets(state.recurrent, settings).unsqueeze(-1)
        is_closed = settings.closes_loop and self._by_dynamics(settings)
        with torch.no_grad():
            first = model.rssm.first_recurrent(noise.action.device) if settings.memoryless_fraction else None
        for step, (action_noise, prior_noise) in enumerate(zip(noise.action, noise.prior, strict=True)):
            features = to_value = seen = state.features
            if is_closed and step:
                to_value, seen = gated(features, settings.gae_lambda)
                state = State(*seen.tensor_split([state.recurrent.shape[-1]], -1))
            if first is not None:
                seen = State(first.where(forgets, state.recurrent), state.stochastic).features
            legal = legality(step, features) if legality else None
            action, output, draw = self.act(seen if is_closed else seen.detach(), action_noise, legal)
            action = action if self._by_dynamics(settings) else action.detach()
            state = model.imagine_step(state, action, prior_noise, noise.asked)
            steps.append((features, output, draw, to_value, seen))
        visited, outputs, draws, valued, (first_seen, *_) = zip(*steps, strict=True)
        features = torch.stack([*visited, last := state.features])
        to_value = torch.stack([*valued, last]) if is_closed else features
        return Rollout(features, torch.stack(outputs), torch.stack(draws), to_value, first_seen)

    def value(self, features: Tensor, settings: BehaviorSettings) -> Tensor:
        """Give the values (...) that returns bootstrap from."""
        critic = self.slow_critic if settings.slow_critic == "bootstrap" else self.critic
        return critic.predict(features) + self.value_center

    def critic_errors(self, features: Tensor, returns: Tensor, settings: BehaviorSettings) -> Tensor:
        """Score the critic against constant ``returns``, and against the slow critic if that regularises it."""
        return self._scored(self.critic(features), features, returns, settings)

    def _scored(self, output: Tensor, features: Tensor, returns: Tensor, settings: BehaviorSettings) -> Tensor:
        anchors = [self.slow_critic.predict(features.detach())] if settings.slow_critic == "regularizer" else []
        return self.critic.loss(output, returns - self.value_center, *anchors)

    def losses(
        self,
        rollout: Rollout,
        reward: Tensor,
        discount: Tensor,
        start_alive: Tensor,
        settings: BehaviorSettings,
        pool: Callable[[Tensor], Tensor] = lambda returns: returns,
    ) -> tuple[Returns, Losses, Metrics]:
        """Score the actor and the critic on a rollout.

        :param reward: At each state of the rollout, (H + 1, N); ``discount`` likewise.
        :param start_alive: 0 where the start was terminal and 1 elsewhere, (N,).
        :param pool: Gives the returns of the whole batch, where this is only a share of it.
        """
        with frozen(self.critic):
            value = self.value(rollout.to_value, settings)
        targets_at = partial(imagined_targets, reward, discount, value, start_alive, settings.gamma)
        targets = targets_at(settings.gae_lambda, settings.value_convention)
        returns = targets.returns.detach()
        running_range, scale = self.return_range, torch.ones_like(self.return_range[0])
        if settings.scale_returns:
            moved = running_range.lerp(percentiles(pool(returns), 0.05, 0.95), _RETURN_RANGE_RATE)
            running_range = if_finite(moved, running_range)
            scale = _scale(running_range)

        # The critic values the actor that has its memory.
        center, memory_use, critic_weight = self.value_center, self.memory_use, targets.critic_weight
        surplus = critic_weight * (returns - value[targets.first_state : -1].detach())
        if settings.memoryless_fraction:
            forgets = _forgets(start_alive, settings).float()
            with_memory, without = (flags / flags.mean().clamp(min=1e-6) for flags in (1 - forgets, forgets))
            lost = pool(surplus[0] * (with_memory - without)).mean() / scale
            memory_use = if_finite(memory_use.lerp(lost, _MEMORY_USE_RATE), memory_use)
            critic_weight, surplus = critic_weight * with_memory, surplus * with_memory
        if settings.center_values:
            # Following the critic's mean error, and not the mean return, keeps the two from overshooting together.
            # Without the pull they would drift apart for ever, and far from its centre the critic is coarse.
            step = _CENTER_RATE * pool(surplus).mean() + _CENTER_PULL * (pool(value.detach()).mean() - center)
            center = if_finite(center + step, center)

        credit = targets.credit
        if settings.advantage_lambda < settings.gae_lambda and isinstance(self.distribution, _WITH_CLASSES):
            # The luck of a rollout's later steps would drown what one choice among many has earned.
            credit = targets_at(settings.advantage_lambda, settings.value_convention).credit
        advantage = (credit - value[: len(credit)]).detach() / scale
        actor_loss, entropy = self._actor_loss(rollout, targets, advantage, scale, settings)
        critic_targets = targets._replace(returns=returns, critic_weight=critic_weight)
        losses = {"actor": Loss(actor_loss)} | self._critic_losses(rollout, critic_targets, settings, pool)
        metrics = {
            "actor_entropy": entropy,
            "imagined_reward": reward[1:],
            "imagined_return": returns,
            "imagined_value": value,
            "return_scale": scale,
        } | ({"memory_use": memory_use} if settings.memoryless_fraction else {})
        return Returns(returns[0], running_range, center, memory_use), losses, metrics

    def _critic_losses(
        self, rollout: Rollout, targets: Targets, settings: BehaviorSettings, pool: Callable[[Tensor], Tensor]
    ) -> Losses:
        features, weight = rollout.features[targets.first_state : -1].detach(), targets.critic_weight
        output = self.critic(features)
        errors = weight * self._scored(output, features, targets.returns, settings)
        if not settings.in_pairs:
            return {"critic": Loss(errors)}
        parted = slice(1 - targets.first_state, None)
        values = self.critic.mean(output)[parted]
        slope = self.critic.slope if isinstance(self.critic, RangedHead) else 1.0
        of_pairs = as_large_as(difference_errors(values, targets.returns[parted], weight[parted], slope), errors, pool)
        return {"critic": Loss(errors), "paired_critic": Loss(of_pairs, settings.paired_critic_coef)}

    def _actor_loss(
        self, rollout: Rollout, targets: Targets, advantage: Tensor, scale: Tensor, settings: BehaviorSettings
    ) -> tuple[Tensor, Tensor]:
        """Give the loss and the entropy for each action that earns a return, both (steps, N)."""
        credited, weight, distribution = len(targets.credit), targets.actor_weight, self.distribution
        output, draw = rollout.actor_output[:credited], rollout.draw[:credited]
        entropy = distribution.entropy(output, draw)
        objective = settings.ent_coef * entropy
        if settings.saturation_coef:
            objective = objective - settings.saturation_coef * distribution.saturation(output)
        if not self._by_dynamics(settings):
            return -weight * (objective + distribution.log_prob(output, draw.detach()) * advantage), entropy
        if isinstance(distribution, Mixed):
            objective = objective + distribution.discrete_log_prob(output, draw.detach()) * advantage
        # A later return holds what an earlier action gained, but not what it cost. Only the first holds both.
        counted = slice(1 if settings.actor_objective == "first_return" else None)
        return -weight * objective - weight[counted] * targets.credit[counted] / scale, entropy

    def replay_errors(
        self, features: Tensor, batch: Batch, starts: Tensor, start_returns: Tensor, settings: BehaviorSettings
    ) -> Tensor:
        """Score the critic on recorded rewards, (T - 1, B). ``features`` stay attached, so this shapes the model.

        It bootstraps from the imagined ``start_returns`` at the states ``starts``, and from the critic elsewhere.
        """
        with frozen(self.critic):
            all_imagined = len(starts) == batch.reward.numel()
            value = torch.zeros_like(batch.reward) if all_imagined else self.value(features.detach(), settings)
        value = value.flatten().index_copy(0, starts, start_returns).view_as(batch.reward)
        returns = replayed_returns(
            batch.reward, batch.is_last, batch.is_terminal, value, settings.gamma, settings.gae_lambda
        )
        return ~batch.is_last[:-1] * self.critic_errors(features[:-1], returns, settings)

    def follow(self, returns: Returns, costs_explode: Tensor | None) -> None:
        """Keep what an update found. learning/survey/runaway.py describes when ``costs_explode``."""
        self.return_range.copy_(returns.running_range)
        self.memory_use.copy_(returns.memory_use)
        center, width = returns.center, returns.running_range[1] - returns.running_range[0]
        if costs_explode is not None:  # such states would make the critic coarse at the ones that matter
            center, width = (each.where(~costs_explode, 0) for each in (center, width))
        self.value_center.copy_(center)
        for critic in (self.critic, self.slow_critic):
            critic.follow_range(width)

    @torch.no_grad()
    def update_slow_critic(self, settings: BehaviorSettings) -> None:
        """Move the slow critic a share ``tau`` towards the critic, at the first update and then at each interval."""
        if settings.slow_critic != "none":
            rate = settings.tau * (self.critic_updates.round() % settings.target_update_interval == 0)
            for slow, live in zip(self.slow_critic.parameters(), self.critic.parameters(), strict=True):
                slow.lerp_(live, rate)
        self.critic_updates += 1

    def _by_dynamics(self, settings: BehaviorSettings) -> bool:
        if settings.actor_gradient == "auto":
            return not isinstance(self.distribution, distributions.Categorical)
        return settings.actor_gradient == "dynamics"
