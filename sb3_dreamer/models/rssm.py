"""The recurrent state-space model: h_t = f(h, z, a), a posterior that reads z from x, and a prior that predicts it."""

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
from sb3_dreamer.models.blocks.cells import CELLS, Cell
from sb3_dreamer.models.blocks.layers import LayerFactory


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
