"""Showing a continuous actor the better actions that its gradient cannot reach.

That gradient knows only the slope at the actor's own action. A fixed cost, a threshold or a rounded action makes a
plateau or a second peak, and the actor stays there although the model knows better. So the model also tries each
action at levels across its whole range, and a head learns the mean gain of each level. A single try would not do: its
best level is the one that suits that dream's luck.

The model in turn knows a far action only if it is sometimes taken. So a few real steps probe one, unless the head
expects that to cost much, as it would where the agent can fall.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.settings import Settings
from sb3_dreamer.maths.records import Asked, Loss, Losses, Metrics, State
from sb3_dreamer.maths.transforms import signed_square
from sb3_dreamer.models.actor_critic import ActorCritic, Rollout
from sb3_dreamer.models.blocks.layers import LayerFactory, Without
from sb3_dreamer.models.heads import relative_errors
from sb3_dreamer.models.rssm import RSSM
from sb3_dreamer.models.world_model import WorldModel

MOST_STARTS = 24

_LEVELS, _DEPTH, _LAST_SCALE = 9, 2, 0.01
_NUDGE = 0.1  # the actor's least noise
_NUDGE_WEIGHT = 4.0  # the head would neglect gains so small
_MARGIN = 0.1  # of the mean size of an action's gains; less may be the head's error
_CLOSE_TO_BOUND = 0.25
_LARGEST_TARGET = 0.98  # a tanh never reaches 1
_PULL = 30.0
_YOUNG_CRITIC = 200  # updates, in which the gradient through a whole rollout knows more than one step and the critic
_PROBED_SHARE, _FULL_PROBING = 0.1, 3000  # of steps; and the updates after which it falls as their inverse
_PROBE_REACH = 1.15  # so that some probes are at a bound, which often means "off"
_BEARABLE_LOSS = 2.0  # in the networks' units of reward; a probe that costs more is as much rarer


class SearchNoise(NamedTuple):
    """All the randomness of a search from up to S starts."""

    varied: Tensor  # (S, C), a one-hot of the continuous action that is tried at each level
    prior: Tensor  # (S, ...), the same for all tries from one start


class ActionSearch(nn.Module):
    """Predicts what each of C continuous actions would gain at each of L levels, over the actor's own choice."""

    levels: Tensor  # (L,)
    outputs: Tensor  # (L,), by which the actor would choose them
    weights: Tensor  # (L + 2,), of the gains in what it predicts
    updates: Tensor

    def __init__(self, architecture: Architecture, rssm: RSSM, size: int) -> None:
        super().__init__()
        self.size, inputs = size, rssm.feature_size - len(rssm.for_outcomes)
        self.mlp = LayerFactory(architecture).mlp(inputs, architecture.width, _DEPTH, size * (_LEVELS + 2), _LAST_SCALE)
        if rssm.for_outcomes:
            self.mlp.insert(0, Without(rssm.for_outcomes))
        self.register_buffer("levels", torch.linspace(-1, 1, _LEVELS), persistent=False)
        self.register_buffer("outputs", (_LARGEST_TARGET * self.levels).atanh(), persistent=False)
        self.register_buffer("weights", torch.tensor([1.0] * _LEVELS + [_NUDGE_WEIGHT] * 2), persistent=False)
        self.register_buffer("updates", torch.zeros((), dtype=torch.float64))

    def forward(self, features: Tensor) -> Tensor:
        """Give the signed roots (S, C, L + 2) of the gains at the levels, and of the weighted ones of both nudges."""
        return self.mlp(features).float().unflatten(-1, (self.size, -1))

    def losses(
        self,
        model: WorldModel,
        agent: ActorCritic,
        rollout: Rollout,
        start_alive: Tensor,
        noise: SearchNoise,
        asked: Asked,
        settings: Settings,
    ) -> tuple[Losses, Metrics]:
        """Score the head on new tries from some of a rollout's starts, and the actor by the head."""
        starts = slice(None, None, math.ceil(len(start_alive) / MOST_STARTS))
        output, alive = rollout.actor_output[0][starts], start_alive[starts]
        varied, prior = (each[: len(alive)] for each in noise)
        with torch.no_grad():
            mode = agent.distribution.action(agent.distribution.draw(output, None))
            tries = self.tries(mode, varied)
            features, prior = (_for_each(tries, each) for each in (rollout.features[0][starts], prior))
            state = State(*features.tensor_split([model.rssm.recurrent_size], -1))
            after = model.imagine_step(state, tries.flatten(0, 1), prior, asked)
            worth = _worth(model, agent, after.features, settings, asked).view(tries.shape[:2])
        tried = (worth[:, 1:] - worth[:, :1]) * self.weights
        roots = (self(rollout.first_seen[starts].detach()) * varied.unsqueeze(-1)).sum(1)
        # Errors count relative to the gain, or the ruinous levels would take all of the head's care.
        errors = relative_errors(roots.unsqueeze(-1), [tried]).square().mean((1, 2))
        # An action's mean is read before its tanh, which may be saturated.
        own, mean = (
            (each * varied).sum(-1) for each in (mode[:, -self.size :], output[:, -2 * self.size : -self.size])
        )
        target, gain = self.best_far(signed_square(roots.detach()), tried, own)
        gain = gain * alive * self._trust(model) / agent.return_scale
        pull = self.size * gain * (mean - target).abs()
        return {"search": Loss(alive * errors), "search_pull": Loss(pull, _PULL)}, {"search_gain": gain}

    def tries(self, mode: Tensor, varied: Tensor) -> Tensor:
        """Give (S, L + 3, A): the actor's ``mode`` (S, A), and then that with one action at each level, and nudged."""
        is_varied, mode = nn.functional.pad(varied, (mode.shape[-1] - self.size, 0)).unsqueeze(1), mode.unsqueeze(1)
        nudged = [(mode + sign * _NUDGE * is_varied).clamp(-1, 1) for sign in (-1, 1)]
        return torch.cat([mode, mode.lerp(self.levels.unsqueeze(-1), is_varied), *nudged], 1)

    def best_far(self, predicted: Tensor, tried: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """Give the actor's output (S,) for the best level beyond a nudge from its ``own``, and any clear gain there.

        The ``predicted`` gains (S, L + 2) choose the level, and its gain is at most the one that was just ``tried``.
        What a nudge's slope already promises does not count: the gradient, which looks a whole rollout ahead, is the
        better guide to that. But a bound that is close counts in full. Where none and much both beat a little, the
        actor's noise grows to span them, and its mean would stay at the little, which ``predict`` then takes.
        """
        gains, down, up = predicted.split([_LEVELS, 1, 1], -1)
        nudges = (self.levels - own.unsqueeze(-1)) / _NUDGE
        promised = up.where(nudges > 0, down).clamp(min=0) * nudges.abs() / _NUDGE_WEIGHT
        is_close_bound = (self.levels.abs() == 1) & (nudges.abs() < _CLOSE_TO_BOUND / _NUDGE)
        clear = gains.where(is_close_bound, (gains - promised) * (nudges.abs() > 1))
        clear = clear - _MARGIN * gains.abs().mean(-1, keepdim=True)
        is_best = clear == clear.amax(-1, keepdim=True)
        gain = clear.minimum(tried[:, :_LEVELS]).clamp(min=0) * is_best
        return self.outputs.where(is_best, -math.inf).amax(-1), gain.amax(-1)

    @torch.no_grad()
    def probed(self, state: State, action: Tensor, rng: np.random.Generator) -> Tensor:
        """Give each env's ``action`` (B, A), now and then with one continuous number drawn from its whole range."""
        if not len(envs := np.flatnonzero(rng.random(len(action)) < _PROBED_SHARE)):
            return action
        action, gains = action.clone(), signed_square(self(state.features)).cpu().numpy()
        for env in envs:
            varied, value = rng.integers(self.size), np.clip(rng.uniform(-_PROBE_REACH, _PROBE_REACH), -1, 1)
            loss = -np.interp(value, np.linspace(-1, 1, _LEVELS), gains[env, varied, :_LEVELS])
            if rng.random() * max(loss / _BEARABLE_LOSS, 1) * max(self.updates.item() / _FULL_PROBING, 1) < 1:
                action[env, varied - self.size] = value
        return action

    def _trust(self, model: WorldModel) -> Tensor:
        """Rise from 0 to 1 as the critic matures. It is 0 while that values novelty, which a try does not earn."""
        trust, rewards = (self.updates.float() / _YOUNG_CRITIC - 1).clamp(0, 1), model.preprocessor.rewards
        return trust if rewards is None else trust * ~rewards.show_no_goal


def _for_each(tries: Tensor, values: Tensor) -> Tensor:
    """Repeat each start's ``values`` (S, ...) for its ``tries`` (S, L + 3, A)."""
    return values.unsqueeze(1).expand(*tries.shape[:2], *values.shape[1:]).flatten(0, 1)


def _worth(model: WorldModel, agent: ActorCritic, features: Tensor, settings: Settings, asked: Asked) -> Tensor:
    """Give the return (N,) of the steps that led to ``features``."""
    value = agent.value(features, settings.behavior)
    if settings.behavior.value_convention != "future":  # the value holds the reward on arrival
        return value
    reward, discount = model.outcomes(features, settings.world_model, asked)
    return model.preprocessor.as_earned(reward) + discount * value
