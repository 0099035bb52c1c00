"""The RSSM whose z is the observation, or a code for it, and whose prior is the mixture of maths/mixture.py."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.maths.mixture import Changes, Draw, Mixture, MixtureLatent
from sb3_dreamer.maths.records import State
from sb3_dreamer.maths.running import follow_root_mean_square
from sb3_dreamer.models.blocks.layers import LayerFactory
from sb3_dreamer.models.mixture.jumps import Jumps
from sb3_dreamer.models.rssm import CellRSSM, Embedding, Filtered

_CHANGE_RATE, _SMALLEST_CHANGE = 0.005, 0.01
_JUMP_FLAG = 3.0  # a rare flag of 1 would be lost among inputs with a spread of 1
_ROUNDING = 0.02  # of a jump. A state from replay has been rounded, and scaled by older statistics


class MixtureRSSM(CellRSSM):
    """The recipes' model. z stands for the present observation alone, and h for all that came before it.

    So z is as good at an episode's first step as at any other. If the embedding begins with ``sensors``, z does too:
    no learned code is as exact as they are, or stays the same as the weights change. Any rest of z is learned,
    but for any one-hots that the embedding ends with. In place of their change, h holds their last value.

    With ``latent_velocity``, h ends with the last change of z. A picture shows no speeds, and a cell is slow to learn
    to subtract one code from the next.

    With ``step_features``, h ends with that change and the last action, for the reward and the ending to be read from:
    many envs pay for progress and charge for effort. The actor is not shown them, so it can act without its state.
    With ``resting_sensors`` a flag follows for each sensor that has just jumped.
    """

    latent: MixtureLatent
    change_size: Tensor  # (V,), the running root mean square of each sensor's change in one step, and 1 for the rest
    changes_seen: Tensor

    def __init__(self, architecture: Architecture, embedding: Embedding, action_size: int) -> None:
        self.sensors, classes = embedding.sensors, sum(map(math.prod, embedding.groups))
        learned = embedding.size - self.sensors - classes
        self._embedding_parts = [self.sensors, learned, classes]
        numbers = self.sensors if self.sensors and not learned else architecture.latent_size
        may_rest = architecture.resting_sensors and self.sensors > 0
        self.latent = MixtureLatent(numbers, architecture.latent_components, embedding.groups, may_rest)
        self._keeps_action, self._fits_mean = architecture.step_features, architecture.fit_prior_mean
        self._keeps_change = architecture.latent_velocity or architecture.step_features
        beside_cell = self.latent.size * self._keeps_change + (action_size + numbers * may_rest) * self._keeps_action
        super().__init__(architecture, action_size, beside_cell)
        self.for_outcomes = range(self.cell_size + numbers * architecture.latent_velocity, self.recurrent_size)
        self.redundant_code = slice(self.sensors, numbers if self.sensors else 0)
        layers, width = LayerFactory(architecture), architecture.rssm_width
        inputs = self.feature_size - len(self.for_outcomes) + action_size
        self.prior_net = layers.mlp(inputs, width, architecture.prior_layers, self.latent.input_size, scale=0.1)
        # Beside sensors the code starts small, or the heads would learn rewards by heart from its random numbers.
        scale = 0.1 if self.sensors else 1.0
        self.posterior_net = layers.linear(learned, numbers - self.sensors, scale=scale) if learned else None
        self.linear_path = None
        if architecture.linear_dynamics:  # the hidden layers' norms make a plain linear law hard for them to fit
            self.linear_path = layers.linear(self.latent.size + action_size, numbers, scale=0.0, bias=False)
        self.register_buffer("change_size", torch.ones(numbers))
        self.register_buffer("changes_seen", torch.zeros(()))
        self.jumps = Jumps(numbers, self.sensors) if may_rest else None

    @property
    def changes(self) -> Changes:
        """How z's numbers usually change."""
        if self.jumps is None:
            return Changes(self.change_size)
        return Changes(self.change_size, self.jumps.applies, self.jumps.rest_logit)

    def prior(self, memory: Tensor, previous: State, action: Tensor) -> Mixture:
        """Predict z from the cell's new ``memory``, and from the state and the action before it."""
        end = self.for_outcomes.start
        velocity = [previous.recurrent[..., self.cell_size : end]] if end > self.cell_size else []
        output = self.prior_net(torch.cat([memory, *velocity, previous.stochastic, action], -1))
        mixture = self.latent.parameters(output, previous.stochastic, self.changes)
        if self.linear_path is None:
            return mixture
        change = self.linear_path(torch.cat([previous.stochastic, action], -1)).float()
        return mixture._replace(origin=torch.addcmul(mixture.origin, mixture.unit, change))

    def observe_step(
        self, state: State, embedding: Tensor, action: Tensor, is_first: Tensor, noise: Tensor | None
    ) -> State:
        embedded, keep = self._prepare(action, is_first)
        memory = self._advance(self._of_cell(state), embedded, keep)
        return self._state(memory, state.stochastic, action, Draw(self._code(embedding)), keep)

    def imagine_step(
        self, state: State, action: Tensor, noise: Tensor | None, revise: Callable[..., Draw] | None = None
    ) -> State:
        """``revise`` is a second opinion on the draw, as in plain/prior.py."""
        memory = self.cell(*self._of_cell(state), self.cell.embed_action(action))
        drawn = self.latent.sample(self.prior(memory, state, action), noise)
        if revise is not None:
            drawn = revise(drawn, state, action, self.changes, noise)
        return self._state(memory, state.stochastic, action, drawn)

    def observe(self, state: State, embedding: Tensor, action: Tensor, is_first: Tensor, noise: Tensor) -> Filtered:
        codes, (embedded, keep), latent = self._code(embedding), self._prepare(action, is_first), self.latent
        steps = [self._of_cell(state)]
        for code, *inputs in zip(codes, embedded, keep, strict=True):
            steps.append(State(self._advance(steps[-1], *inputs), code))
        memory = torch.stack([step.recurrent for step in steps[1:]])
        states = self._state(memory, torch.cat([state.stochastic[None], codes[:-1]]), action, Draw(codes), keep)
        # Row 0 follows a stored state, which older weights made. An episode's first row follows nothing.
        prior, follows = self.prior(memory[1:], State(*(part[:-1] for part in states)), action[1:]), ~is_first[1:]
        fixed_prior = prior.detach()
        kl_prior = follows * self.misfit(codes[1:].detach(), prior)
        kl_posterior = (
            kl_prior.detach() if self.posterior_net is None else follows * self.misfit(codes[1:], fixed_prior)
        )
        # Without this noise the codes would shrink until any prediction of them was right.
        to_decode = self.decodable(states._replace(stochastic=latent.blurred(codes, noise)))
        metrics = {"prior_entropy": latent.entropy(fixed_prior)}
        return Filtered(states, to_decode, kl_prior, kl_posterior, metrics, fixed_prior)

    def decodable(self, state: State) -> State:
        return state._replace(recurrent=torch.zeros_like(state.recurrent))

    def last_step(self, features: Tensor) -> Tensor:
        # A code that is learned beside the sensors adds nothing to them but what training has stored in it.
        numbers, read = self.latent.numbers, self.sensors or self.latent.numbers
        beside, code = features[..., self.cell_size : self.recurrent_size], super().last_step(features)
        parts = [code[..., :read], code[..., numbers:]]
        if self._keeps_change:
            change = beside[..., :read]
            parts += [change, code[..., :read] - change * self.change_size[:read], beside[..., numbers:]]
        return torch.cat([part for part in parts if part.shape[-1]], -1)

    def readings(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Give the sensors (..., S) before and after the step that led to ``features``. It needs ``step_features``."""
        change, after = (features[..., start : start + self.sensors] for start in (self.cell_size, self.recurrent_size))
        return after - change * self.change_size[: self.sensors], after

    def step_variables(self, features: Tensor) -> Tensor:
        """Give the sensors after and before that step, its action, and the one-hots after and before it."""
        (before, after), latent = self.readings(features), self.latent
        one_hots, action = self.cell_size + latent.numbers, self.cell_size + latent.size
        parts = [after, before, features[..., action : action + self._action_size]]
        parts += [features[..., self.recurrent_size + latent.numbers :], features[..., one_hots:action]]
        return torch.cat([part for part in parts if part.shape[-1]], -1)

    def follow_changes(self, states: State, is_first: Tensor, pool: Callable[[Tensor], Tensor]) -> None:
        numbers, size = states.stochastic[..., : self.latent.numbers], self.change_size[: self.sensors]
        changes = (numbers[1:] - numbers[:-1]) * ~is_first[1:, :, None]
        if self.jumps is None:
            squares = pool(changes[..., : self.sensors].square()).mean((0, 1))
            follow_root_mean_square(size, self.changes_seen, squares, _CHANGE_RATE, _SMALLEST_CHANGE)
        else:
            weight = self.changes_seen.add_(1).reciprocal().clamp(min=_CHANGE_RATE)
            size.copy_(self.jumps.follow(changes, weight, pool)[: self.sensors].clamp(min=_SMALLEST_CHANGE))

    def misfit(self, codes: Tensor, prior: Mixture) -> Tensor:
        """Score a prediction of ``codes`` (..., Z), giving (...)."""
        surprise = self.latent.surprise(codes, prior)
        return surprise + self.latent.error_of_mean(codes, prior) if self._fits_mean else surprise

    def _of_cell(self, state: State) -> State:
        return state._replace(recurrent=state.recurrent[..., : self.cell_size]) if self._keeps_change else state

    def _state(
        self, memory: Tensor, previous: Tensor, action: Tensor, drawn: Draw, keep: Tensor | None = None
    ) -> State:
        code, moved = drawn
        if not self._keeps_change:
            return State(memory, code)
        if keep is not None:  # an all-zero state has seen nothing to take a change from
            keep = keep & (previous.abs().sum(-1, keepdim=True) > 0)
        (numbers, _), (before, one_hots) = self.latent.split(code), self.latent.split(previous)
        change = (numbers - before) / self.change_size
        step = [change, *(each.flatten(-2) for each in one_hots)]
        step += [action] * self._keeps_action
        if self._keeps_action and self.jumps is not None:
            step += [(change.abs() > _ROUNDING if moved is None else moved) * (_JUMP_FLAG * self.jumps.applies)]
        return State(torch.cat([memory, *(part if keep is None else part.where(keep, 0) for part in step)], -1), code)

    def _code(self, embedding: Tensor) -> Tensor:
        if self.posterior_net is None:  # where the observation is all discrete, the numbers are 0
            return F.pad(embedding.float(), (self.latent.size - embedding.shape[-1], 0))
        sensors, encoded, one_hots = embedding.float().split(self._embedding_parts, -1)
        parts = sensors, self.posterior_net(encoded).float(), one_hots
        return torch.cat([part for part in parts if part.shape[-1]], -1)
