"""Plan2Explore: a second actor and critic, rewarded where an ensemble disagrees about what comes next."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.settings import ExplorationSettings
from sb3_dreamer.maths.records import Batch, State
from sb3_dreamer.models.actor_critic import ActorCritic, Rollout
from sb3_dreamer.models.blocks.layers import LayerFactory, frozen
from sb3_dreamer.models.rssm import RSSM
from sb3_dreamer.spaces.actions import ActionCodec

_SMALLEST_VARIANCE = 1e-12  # the square root has no gradient at 0


class Ensemble(nn.Module):
    """M independently initialised ELU networks, run as one batched product a layer."""

    def __init__(self, architecture: Architecture, inputs: int, outputs: int) -> None:
        super().__init__()
        members, sizes = architecture.ensemble_size, [inputs, *[architecture.width] * architecture.ensemble_layers]
        shapes = list(itertools.pairwise([*sizes, outputs]))
        self.weights = nn.ParameterList(torch.empty(members, *shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(members, 1, width) for _, width in shapes)
        for weight, shape in zip(self.weights, shapes, strict=True):
            LayerFactory(architecture).initialize(weight, *shape)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Predict a part of the next state from (..., F) and (..., A), giving (M, ..., outputs)."""
        x = torch.cat([features, action], -1).flatten(0, -2).expand(len(self.weights[0]), -1, -1)
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, F.elu(x) if depth else x, weight)
        return x.float().unflatten(1, action.shape[:-1])


class Plan2Explore(nn.Module):
    """The ensemble, and the actor and critic that seek out its disagreement."""

    def __init__(self, architecture: Architecture, actions: ActionCodec, rssm: RSSM) -> None:
        super().__init__()
        self._target = architecture.ensemble_target
        outputs = rssm.latent.size if self._target == "stochastic" else rssm.recurrent_size
        self.ensemble = Ensemble(architecture, rssm.feature_size + actions.size, outputs)
        self.actor_critic = ActorCritic(architecture, actions, rssm)

    def ensemble_errors(self, states: State, batch: Batch) -> Tensor:
        """Score all members on the replayed steps that lie within one episode, (T - 1, B)."""
        predicted = self.ensemble(states.features[:-1].detach(), batch.action[1:])  # a row's action led *to* it
        errors = (predicted - getattr(states, self._target)[1:].detach()).square().sum((0, -1)) / 2
        return errors * ~batch.is_first[1:]

    def reward(self, rollout: Rollout, task_reward: Tensor, settings: ExplorationSettings) -> Tensor:
        """Credit the disagreement about each step on reaching its end, and mix in ``task_reward``, (H + 1, N)."""
        # Under REINFORCE the rollout has no graph, and the reward needs none.
        with frozen(self.ensemble), torch.set_grad_enabled(rollout.features.requires_grad):
            predicted = self.ensemble(rollout.features[:-1], self.actor_critic.distribution.action(rollout.draw))
            variance = (predicted - predicted.mean(0)).square().mean(0)
            disagreement = F.pad((variance + _SMALLEST_VARIANCE).sqrt().mean(-1), (0, 0, 1, 0))
        return settings.disagreement_coef * disagreement + settings.task_reward_coef * task_reward
