"""The recurrent state-space model: h_t = f(h, z, a), a posterior that reads z from x, and a prior that predicts it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.maths.latents import CategoricalLatent, GaussianLatent
from sb3_dreamer.maths.mixture import Mixture, MixtureLatent
from sb3_dreamer.maths.records import Metrics, State
from sb3_dreamer.maths.running import follow_root_mean_square
from sb3_dreamer.models.blocks.cells import CELLS, Cell
from sb3_dreamer.models.blocks.layers import LayerFactory

_CHANGE_RATE, _SMALLEST_CHANGE = 0.005, 0.01


class Embedding(NamedTuple):
    """The layout of an encoder's output."""

    size: int
    sensors: int = 0  # the observed numbers that it begins with
    groups: tuple[tuple[int, int], ...] = ()  # the observed one-hots (classes, variables) that it ends with


class Filtered(NamedTuple):
    """What the model makes of replayed sequences."""

    states: State  # (T, B, ...)
    to_decode: State  # (T, B, ...), what the decoder learns from
    kl_prior: Tensor  # for each step; its gradient moves the prior
    kl_posterior: Tensor  # the same numbers; their gradient moves the posterior
    metrics: Metrics
    prior: Mixture | None = None  # (T - 1, B, ...), of the mixture latent


class Latent(Protocol):
    """What all kinds of z have."""

    @property
    def size(self) -> int:
        """Z."""

    def noise(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        """Draw the noise for that many states."""


class RSSM(nn.Module, ABC):
    """One step that observes, one that imagines, and the scan over replayed sequences."""

    latent: Latent
    cell_size: int  # the numbers of h that are the cell's own, and come first
    recurrent_size: int
    feature_size: int
    for_outcomes = range(0)  # the features that the actor and the critic do not read
    redundant_code = slice(0)  # the part of z that is learned from sensors that z also holds

    def initial(self, count: int, device: torch.device) -> State:
        """Make ``count`` all-zero states."""
        return State(*(torch.zeros(count, size, device=device) for size in (self.recurrent_size, self.latent.size)))

    @abstractmethod
    def first_recurrent(self, device: torch.device) -> Tensor:
        """Give the h (1, D) that every episode begins with."""

    @abstractmethod
    def observe_step(
        self, state: State, embedding: Tensor, action: Tensor, is_first: Tensor, noise: Tensor | None
    ) -> State:
        """Advance (B, ...) states by one real step: ``action`` led to the observation behind ``embedding``."""

    @abstractmethod
    def imagine_step(self, state: State, action: Tensor, noise: Tensor | None) -> State:
        """Advance (N, ...) states with no observation."""

    @abstractmethod
    def observe(self, state: State, embedding: Tensor, action: Tensor, is_first: Tensor, noise: Tensor) -> Filtered:
        """Filter (T, B, ...) sequences from ``state``."""

    def decodable(self, state: State) -> State:
        """Give the part of a state that the decoder reads."""
        return state

    def last_step(self, features: Tensor) -> Tensor:
        """Give what features (..., F) hold of the step that led to them, with none of the cell's memory."""
        return features[..., self.recurrent_size :]

    def follow_changes(self, states: State, is_first: Tensor, pool: Callable[[Tensor], Tensor]) -> None:
        """Move any running statistics towards those of replayed (T, B) states. ``pool`` joins all ranks' shares."""

    @property
    @abstractmethod
    def packed_size(self) -> int:
        """The numbers in a packed state."""

    @abstractmethod
    def pack(self, state: State) -> Tensor:
        """Shrink states to (..., packed_size) for replay to store. No later state depends on ``for_outcomes``."""

    @abstractmethod
    def unpack(self, packed: Tensor) -> State:
        """Undo :meth:`pack`, with zeros for what it left out."""


class CellRSSM(RSSM):
    """One whose cell reads all of z."""

    latent: GaussianLatent | CategoricalLatent | MixtureLatent

    def __init__(self, architecture: Architecture, action_size: int, beside_cell: int = 0) -> None:
        """``beside_cell`` counts the numbers of h that follow the cell's own."""
        super().__init__()
        self.cell_size, self._action_size = architecture.recurrent_size, action_size
        self.recurrent_size = self.cell_size + beside_cell
        self.feature_size = self.recurrent_size + self.latent.size
        layers = LayerFactory(replace(architecture, norm_gain=1.0))  # a louder input would drown what the cell recalls
        self.cell: Cell = CELLS[architecture.cell](
            layers, self.cell_size, self.latent.size, action_size, architecture.rssm_width
        )

    def first_recurrent(self, device: torch.device) -> Tensor:
        nothing, action = self.initial(1, device), torch.zeros(1, self._action_size, device=device)
        memory, beside = nothing.recurrent.tensor_split([self.cell_size], -1)
        first = self.cell(memory, nothing.stochastic, self.cell.embed_action(action))
        return torch.cat([first, beside], -1)

    @property
    def packed_size(self) -> int:
        return self.recurrent_size - len(self.for_outcomes) + self.latent.variables

    def pack(self, state: State) -> Tensor:
        recurrent = state.recurrent[..., : self.recurrent_size - len(self.for_outcomes)]
        return torch.cat([recurrent, self.latent.compress(state.stochastic)], -1).detach()

    def unpack(self, packed: Tensor) -> State:
        recurrent, compressed = packed.tensor_split([-self.latent.variables], -1)
        return State(F.pad(recurrent, (0, len(self.for_outcomes))), self.latent.expand(compressed))

    def _prepare(self, action: Tensor, is_first: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the inputs of :meth:`_advance`, for one step or for many at once."""
        keep = ~is_first.unsqueeze(-1)
        return self.cell.embed_action(action.where(keep, 0)), keep

    def _advance(self, state: State, action: Tensor, keep: Tensor) -> Tensor:
        return self.cell(state.recurrent.where(keep, 0), state.stochastic.where(keep, 0), action)


class SampledRSSM(CellRSSM):
    """The published model, in which z is a sample from the posterior q(z | h, x) or from the prior p(z | h)."""

    latent: GaussianLatent | CategoricalLatent

    def __init__(self, architecture: Architecture, embedding: Embedding, action_size: int) -> None:
        self.latent = (
            GaussianLatent(architecture.latent_size, architecture.latent_std)
            if architecture.latent == "gaussian"
            else CategoricalLatent(architecture.latent_size, architecture.latent_classes, architecture.latent_unimix)
        )
        super().__init__(architecture, action_size)
        layers, size, width = LayerFactory(architecture), architecture.recurrent_size, architecture.rssm_width
        self.prior_net = layers.mlp(size, width, architecture.prior_layers, self.latent.input_size)
        # The posterior's first layer maps [h, embedding]. It is split so that the second half can leave the scan.
        self.from_recurrent = layers.linear(size, width, bias=False, fan_in=size + embedding.size)
        self.from_embedding = layers.linear(embedding.size, width, fan_in=size + embedding.size)
        self.posterior_net = nn.Sequential(*layers.activation(width), layers.linear(width, self.latent.input_size))

    def prior(self, recurrent: Tensor) -> Tensor:
        """Give the parameters of p(z | h)."""
        return self.latent.parameters(self.prior_net(recurrent))

    def observe_step(
        self, state: State, embedding: Tensor, action: Tensor, is_first: Tensor, noise: Tensor | None
    ) -> State:
        return self._step(state, self.from_embedding(embedding), *self._prepare(action, is_first), noise)[0]

    def imagine_step(self, state: State, action: Tensor, noise: Tensor | None) -> State:
        recurrent = self.cell(*state, self.cell.embed_action(action))
        return State(recurrent, self.latent.sample(self.prior(recurrent), noise))

    def observe(self, state: State, embedding: Tensor, action: Tensor, is_first: Tensor, noise: Tensor) -> Filtered:
        steps, latent = [], self.latent
        for inputs in zip(self.from_embedding(embedding), *self._prepare(action, is_first), noise, strict=True):
            state, posterior = self._step(state, *inputs)
            steps.append((*state, posterior))
        recurrent, stochastic, posterior = map(torch.stack, zip(*steps, strict=True))
        states, prior = State(recurrent, stochastic), self.prior(recurrent)
        kls = latent.kl(posterior.detach(), prior), latent.kl(posterior, prior.detach())
        entropies = dict(
            prior_entropy=latent.entropy(prior.detach()), posterior_entropy=latent.entropy(posterior.detach())
        )
        return Filtered(states, states, *kls, entropies)

    def _step(
        self, state: State, evidence: Tensor, action: Tensor, keep: Tensor, noise: Tensor | None
    ) -> tuple[State, Tensor]:
        recurrent = self._advance(state, action, keep)
        posterior = self.latent.parameters(self.posterior_net(self.from_recurrent(recurrent) + evidence))
        return State(recurrent, self.latent.sample(posterior, noise)), posterior


class MixtureRSSM(CellRSSM):
    """The recipes' model. z stands for the present observation alone, and h for all that came before it.

    So z is as good at an episode's first step as at any other. If the embedding begins with ``sensors``, z does too:
    no learned code is as exact as they are, or stays the same as the weights change. Any rest of z is learned,
    but for any one-hots that the embedding ends with. In place of their change, h holds their last value.

    With ``latent_velocity``, h ends with the last change of z. A picture shows no speeds, and a cell is slow to learn
    to subtract one code from the next.

    With ``step_features``, h ends with that change and the last action, for the reward and the ending to be read from:
    many envs pay for progress and charge for effort. The actor is not shown them, so it can act without its state.
    """

    latent: MixtureLatent
    change_size: Tensor  # (V,), the running root mean square of each sensor's change in one step, and 1 for the rest
    changes_seen: Tensor

    def __init__(self, architecture: Architecture, embedding: Embedding, action_size: int) -> None:
        self.sensors, classes = embedding.sensors, sum(map(math.prod, embedding.groups))
        learned = embedding.size - self.sensors - classes
        self._embedding_parts = [self.sensors, learned, classes]
        numbers = self.sensors if self.sensors and not learned else architecture.latent_size
        self.latent = MixtureLatent(numbers, architecture.latent_components, embedding.groups)
        self._keeps_action, self._fits_mean = architecture.step_features, architecture.fit_prior_mean
        self._keeps_change = architecture.latent_velocity or architecture.step_features
        beside_cell = self.latent.size * self._keeps_change + action_size * self._keeps_action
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

    def prior(self, memory: Tensor, previous: State, action: Tensor) -> Mixture:
        """Predict z from the cell's new ``memory``, and from the state and the action before it."""
        end = self.for_outcomes.start
        velocity = [previous.recurrent[..., self.cell_size : end]] if end > self.cell_size else []
        output = self.prior_net(torch.cat([memory, *velocity, previous.stochastic, action], -1))
        mixture = self.latent.parameters(output, previous.stochastic, self.change_size)
        if self.linear_path is None:
            return mixture
        change = self.linear_path(torch.cat([previous.stochastic, action], -1)).float()
        return mixture._replace(origin=torch.addcmul(mixture.origin, mixture.unit, change))

    def observe_step(
        self, state: State, embedding: Tensor, action: Tensor, is_first: Tensor, noise: Tensor | None
    ) -> State:
        embedded, keep = self._prepare(action, is_first)
        memory = self._advance(self._of_cell(state), embedded, keep)
        return self._state(memory, state.stochastic, action, self._code(embedding), keep)

    def imagine_step(
        self, state: State, action: Tensor, noise: Tensor | None, revise: Callable[..., Tensor] | None = None
    ) -> State:
        """``revise`` is a second opinion on the draw, as in plain_prior.py."""
        memory = self.cell(*self._of_cell(state), self.cell.embed_action(action))
        code = self.latent.sample(self.prior(memory, state, action), noise)
        if revise is not None:
            code = revise(code, state, action, self.change_size, noise)
        return self._state(memory, state.stochastic, action, code)

    def observe(self, state: State, embedding: Tensor, action: Tensor, is_first: Tensor, noise: Tensor) -> Filtered:
        codes, (embedded, keep), latent = self._code(embedding), self._prepare(action, is_first), self.latent
        steps = [self._of_cell(state)]
        for code, *inputs in zip(codes, embedded, keep, strict=True):
            steps.append(State(self._advance(steps[-1], *inputs), code))
        memory = torch.stack([step.recurrent for step in steps[1:]])
        states = self._state(memory, torch.cat([state.stochastic[None], codes[:-1]]), action, codes, keep)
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

    def follow_changes(self, states: State, is_first: Tensor, pool: Callable[[Tensor], Tensor]) -> None:
        sensors, follows = states.stochastic[..., : self.sensors], ~is_first[1:, :, None]
        squares = pool((sensors[1:] - sensors[:-1]).square() * follows).mean((0, 1))
        size = self.change_size[: self.sensors]
        follow_root_mean_square(size, self.changes_seen, squares, _CHANGE_RATE, _SMALLEST_CHANGE)

    def misfit(self, codes: Tensor, prior: Mixture) -> Tensor:
        """Score a prediction of ``codes`` (..., Z), giving (...)."""
        surprise = self.latent.surprise(codes, prior)
        return surprise + self.latent.error_of_mean(codes, prior) if self._fits_mean else surprise

    def _of_cell(self, state: State) -> State:
        return state._replace(recurrent=state.recurrent[..., : self.cell_size]) if self._keeps_change else state

    def _state(
        self, memory: Tensor, previous: Tensor, action: Tensor, code: Tensor, keep: Tensor | None = None
    ) -> State:
        if not self._keeps_change:
            return State(memory, code)
        if keep is not None:  # an all-zero state has seen nothing to take a change from
            keep = keep & (previous.abs().sum(-1, keepdim=True) > 0)
        (numbers, _), (before, one_hots) = self.latent.split(code), self.latent.split(previous)
        step = [(numbers - before) / self.change_size, *(each.flatten(-2) for each in one_hots)]
        step += [action] * self._keeps_action
        return State(torch.cat([memory, *(part if keep is None else part.where(keep, 0) for part in step)], -1), code)

    def _code(self, embedding: Tensor) -> Tensor:
        if self.posterior_net is None:  # where the observation is all discrete, the numbers are 0
            return F.pad(embedding.float(), (self.latent.size - embedding.shape[-1], 0))
        sensors, encoded, one_hots = embedding.float().split(self._embedding_parts, -1)
        parts = sensors, self.posterior_net(encoded).float(), one_hots
        return torch.cat([part for part in parts if part.shape[-1]], -1)


RSSMS: dict[str, type[SampledRSSM | MixtureRSSM]] = {
    "gaussian": SampledRSSM,
    "categorical": SampledRSSM,
    "mixture": MixtureRSSM,
}
