"""The parts of the objective. Each brings its own losses, parameters, noise and work after the step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.config.settings import Settings
from sb3_dreamer.maths.novelty import novelty
from sb3_dreamer.maths.pairs import paired, parting
from sb3_dreamer.maths.records import Asked, Batch, ImaginationNoise, Loss, Losses, Metrics, State
from sb3_dreamer.models.action_search import MOST_STARTS, ActionSearch, SearchNoise
from sb3_dreamer.models.actor_critic import ActorCritic, Returns, Rollout
from sb3_dreamer.models.blocks.layers import frozen
from sb3_dreamer.models.mask_head import MaskHead
from sb3_dreamer.models.plan2explore import Plan2Explore
from sb3_dreamer.models.user_modules import auxiliary_losses
from sb3_dreamer.models.world_model import Replayed, WorldModel
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.spaces.masks import MASKS
from sb3_dreamer.spaces.observations import ObservationCodec

_ROWS_BETWEEN_SEEN = 4  # neighbours in a sequence are too alike to be worth measuring novelty from


class Trained(NamedTuple):
    """Parameters that have an optimiser of their own."""

    module: nn.Module
    rate: Literal["world_model", "actor", "critic"]  # whose learning rate they take


class Terms(NamedTuple):
    """What a component adds to an update."""

    losses: Losses
    metrics: Metrics  # logged as their means
    result: Any = None  # for later components, and for its own ``after_step``


@dataclass
class Forward:
    """One forward pass, as far as it has come."""

    batch: Batch  # as replay gave it
    settings: Settings
    pool: Callable[[Tensor], Tensor]  # joins all ranks' shares of a tensor
    results: dict[str, Any] = field(default_factory=dict)  # of the components so far, by name

    @property
    def replayed(self) -> Replayed:
        """The batch in the networks' units, with its states."""
        return self.results["world_model"]


class Component(ABC):
    """One part of the objective."""

    trains: Mapping[str, Trained] = {}

    def is_active(self, settings: Settings, explores: bool) -> bool:
        """Tell whether it takes part in the next update. ``explores`` says that the explorer is collecting."""
        return True

    def noise(self, batch: Batch, settings: Settings, generator: Generator | None) -> Any:
        """Draw all the randomness that :meth:`terms` needs."""
        return None

    @abstractmethod
    def terms(self, forward: Forward, noise: Any) -> Terms:
        """Compute the losses, and change nothing. Shapes are fixed, and nothing may branch on a tensor's values."""

    def after_step(self, result: Any, settings: Settings) -> None:  # noqa: B027
        """Change, in place, whatever the optimisers do not."""


class WorldModelLearning(Component):
    """Fits the world model to replay."""

    def __init__(self, world_model: WorldModel, pool: Callable[[Tensor], Tensor]) -> None:
        self._model, self._pool = world_model, pool
        self.trains = {"world_model": Trained(world_model, "world_model")}

    def noise(self, batch: Batch, settings: Settings, generator: Generator | None) -> Tensor:
        return self._model.rssm.latent.noise(batch.reward.shape, batch.reward.device, generator)

    def terms(self, forward: Forward, noise: Tensor) -> Terms:
        replayed, losses, metrics = self._model.losses(forward.batch, noise, forward.settings.world_model)
        return Terms(losses, metrics, replayed)

    def after_step(self, result: Replayed, settings: Settings) -> None:
        self._model.follow(result, self._pool)


class MaskLearning(Component):
    """Fits the head that tells imagination which actions are legal."""

    def __init__(self, head: MaskHead) -> None:
        self._head = head
        self.trains = {"mask_head": Trained(head, "world_model")}

    def terms(self, forward: Forward, noise: None) -> Terms:
        errors = self._head.errors(forward.replayed.states.features, forward.batch.extras[MASKS])
        return Terms({"mask": Loss(errors)}, {})


def _may_hold(flags: Tensor) -> bool:
    """Tell whether any flag may be set. Only a CPU is asked, since the answer would make a GPU wait."""
    return not flags.is_cpu or bool(flags.any())


class Imagined(NamedTuple):
    """The result of :class:`BehaviorLearning`."""

    starts: Tensor  # (N,), indices into the T * B replayed states
    rollout: Rollout
    returns: Returns
    start_alive: Tensor  # (N,), 0 where the start was terminal
    asked: Asked


class BehaviorLearning(Component):
    """Trains an actor and a critic on rollouts that are imagined from the replayed states."""

    prefix = ""

    def __init__(self, world_model: WorldModel, actor_critic: ActorCritic, mask_head: MaskHead | None) -> None:
        self._model, self._agent, self._mask_head = world_model, actor_critic, mask_head
        self.trains = {
            f"{self.prefix}actor": Trained(actor_critic.actor, "actor"),
            f"{self.prefix}critic": Trained(actor_critic.critic, "critic"),
        }

    def noise(self, batch: Batch, settings: Settings, generator: Generator | None) -> ImaginationNoise:
        rows, device, distribution = batch.reward.numel(), batch.reward.device, self._agent.distribution
        count, in_pairs = max(1, round(settings.behavior.imagination_fraction * rows)), settings.behavior.in_pairs
        shape = settings.behavior.horizon, math.ceil(count / 2) if in_pairs else count
        starts = torch.rand(rows, device=device, generator=generator).argsort()[: shape[1]]
        if in_pairs:
            normal = torch.randn(*shape, distribution.noise_size, device=device, generator=generator)
            starts, action = starts.repeat_interleave(2), distribution.noise_from_normal(parting(normal))
        else:
            action = distribution.noise(shape, device, generator)
        sources = self._model.rssm.latent, self._mask_head
        shared = [source.noise(shape, device, generator) for source in sources if source is not None]
        noise = ImaginationNoise(starts, action, *(map(paired, shared) if in_pairs else shared))
        plain, formula, rewards = self._model.plain_prior, self._model.formula, self._model.preprocessor.rewards
        asked = Asked(
            plain_prior=plain is not None and _may_hold(plain.is_chosen),
            reward_heads=formula is None or _may_hold(~self._model.pays_by_formula_alone),
            formula=formula is not None and _may_hold(formula.is_used),
        )
        return noise._replace(asked=asked, seeks_novelty=rewards is not None and _may_hold(rewards.show_no_goal))

    def terms(self, forward: Forward, noise: ImaginationNoise) -> Terms:
        settings = forward.settings
        start = State(*(part.detach().flatten(0, 1)[noise.starts] for part in forward.replayed.states))
        alive = (~forward.batch.is_terminal).flatten()[noise.starts].float()
        legality = None
        if self._mask_head is not None and noise.masks is not None:
            start_masks = forward.batch.extras[MASKS].flatten(0, 1)[noise.starts]
            legality = partial(self._mask_head.imagined_legality, start_masks, noise.masks)
        with frozen(self._model):
            rollout = self._agent.imagine(self._model, start, noise, settings.behavior, legality)
            task_reward, discount = self._model.outcomes(rollout.features, settings.world_model, noise.asked)
        if not settings.world_model.fit_first_rows:  # the model cannot judge a start that is one, but replay knows
            discount = torch.cat([settings.behavior.gamma * alive.unsqueeze(0), discount[1:]])
        reward = self._reward(rollout, self._model.preprocessor.as_earned(task_reward), forward, noise)
        returns, losses, metrics = self._agent.losses(rollout, reward, discount, alive, settings.behavior, forward.pool)
        imagined = Imagined(noise.starts, rollout, returns, alive, noise.asked)
        return Terms(self._prefixed(losses), self._prefixed(metrics), imagined)

    def after_step(self, result: Imagined, settings: Settings) -> None:
        rewards = self._model.preprocessor.rewards
        self._agent.follow(result.returns, None if rewards is None else rewards.costs_explode)
        self._agent.update_slow_critic(settings.behavior)

    def _reward(self, rollout: Rollout, task_reward: Tensor, forward: Forward, noise: ImaginationNoise) -> Tensor:
        """Pay for novelty while the rewards so far show no goal, when there is nothing else to learn."""
        coef, rewards = forward.settings.behavior.novelty_coef, self._model.preprocessor.rewards
        if not coef or rewards is None or not noise.seeks_novelty:
            return task_reward
        seen = forward.replayed.states.stochastic[::_ROWS_BETWEEN_SEEN].detach().flatten(0, 1)
        task_reward = task_reward * ~rewards.only_charges  # or they would outweigh the novelty
        return task_reward + coef * rewards.show_no_goal * novelty(rollout.features[..., -seen.shape[-1] :], seen)

    def _prefixed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self.prefix + name: value for name, value in values.items()}


class ExplorerLearning(BehaviorLearning):
    """Trains Plan2Explore's ensemble, and its actor and critic on the ensemble's disagreement."""

    prefix = "explorer_"

    def __init__(self, world_model: WorldModel, explorer: Plan2Explore, mask_head: MaskHead | None) -> None:
        super().__init__(world_model, explorer.actor_critic, mask_head)
        self._explorer = explorer
        self.trains = {"ensemble": Trained(explorer.ensemble, "world_model"), **self.trains}

    def is_active(self, settings: Settings, explores: bool) -> bool:
        return explores

    def terms(self, forward: Forward, noise: ImaginationNoise) -> Terms:
        terms = super().terms(forward, noise)
        terms.losses["ensemble"] = Loss(self._explorer.ensemble_errors(forward.replayed.states, forward.batch))
        return terms

    def _reward(self, rollout: Rollout, task_reward: Tensor, forward: Forward, noise: ImaginationNoise) -> Tensor:
        return self._explorer.reward(rollout, task_reward, forward.settings.exploration)


class ReplayCritic(Component):
    """Also fits the critic to the rewards that were really received."""

    def __init__(self, world_model: WorldModel, actor_critic: ActorCritic) -> None:
        self._model, self._agent = world_model, actor_critic

    def is_active(self, settings: Settings, explores: bool) -> bool:
        return settings.behavior.replay_critic_coef > 0

    def terms(self, forward: Forward, noise: None) -> Terms:
        batch, states, *_ = forward.replayed
        batch = batch._replace(reward=self._model.preprocessor.as_earned(batch.reward))
        imagined, settings = forward.results["behavior"], forward.settings.behavior
        errors = self._agent.replay_errors(
            states.features, batch, imagined.starts, imagined.returns.of_starts, settings
        )
        return Terms({"replay_critic": Loss(errors, settings.replay_critic_coef)}, {})


class SearchLearning(Component):
    """Fits the head that knows which far actions are better, and draws the task's actor towards them."""

    def __init__(self, world_model: WorldModel, actor_critic: ActorCritic, search: ActionSearch) -> None:
        self._model, self._agent, self._search = world_model, actor_critic, search
        self.trains = {"action_search": Trained(search, "world_model")}

    def noise(self, batch: Batch, settings: Settings, generator: Generator | None) -> SearchNoise:
        device, size = batch.reward.device, self._search.size
        varied = torch.randint(size, (MOST_STARTS,), device=device, generator=generator)
        return SearchNoise(
            F.one_hot(varied, size).float(), self._model.rssm.latent.noise(varied.shape, device, generator)
        )

    def terms(self, forward: Forward, noise: SearchNoise) -> Terms:
        _, rollout, _, alive, asked = forward.results["behavior"]
        return Terms(*self._search.losses(self._model, self._agent, rollout, alive, noise, asked, forward.settings))

    def after_step(self, result: None, settings: Settings) -> None:
        self._search.updates += 1


class AuxiliaryLearning(Component):
    """Adds the user's own losses, and trains the module that gives them."""

    def __init__(self, module: nn.Module, codec: ObservationCodec) -> None:
        self._module, self._codec = module, codec
        self.trains = {"auxiliary_loss": Trained(module, "world_model")} if list(module.parameters()) else {}

    def terms(self, forward: Forward, noise: None) -> Terms:
        return Terms(auxiliary_losses(self._module, forward.replayed.states.features, forward.batch, self._codec), {})


def components_of(policy: DreamerPolicy, pool: Callable[[Tensor], Tensor]) -> dict[str, Component]:
    """List what trains a policy. Each component may read the results of those before it."""
    components = {
        "world_model": WorldModelLearning(policy.world_model, pool),
        "behavior": BehaviorLearning(policy.world_model, policy.actor_critic, policy.mask_head),
        "replay_critic": ReplayCritic(policy.world_model, policy.actor_critic),
    }
    if policy.action_search is not None:
        components["search"] = SearchLearning(policy.world_model, policy.actor_critic, policy.action_search)
    if policy.explorer is not None:
        components["explorer"] = ExplorerLearning(policy.world_model, policy.explorer, policy.mask_head)
    if policy.mask_head is not None:
        components["masks"] = MaskLearning(policy.mask_head)
    if policy.auxiliary_loss is not None:
        components["auxiliary"] = AuxiliaryLearning(policy.auxiliary_loss, policy.observations)
    return components
