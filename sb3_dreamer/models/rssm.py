"""The recurrent state-space model: h_t = f(h, z, a), the posterior q(z | h, x) and the prior p(z | h)."""

import torch
from torch import Tensor, nn

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.maths.latents import CategoricalLatent, GaussianLatent, Latent
from sb3_dreamer.maths.records import State
from sb3_dreamer.models.cells import CELLS, Cell
from sb3_dreamer.models.layers import LayerFactory


class RSSM(nn.Module):
    """One step that observes, one that imagines, and the scan over replayed sequences."""

    def __init__(self, architecture: Architecture, embedding_size: int, action_size: int) -> None:
        super().__init__()
        layers, size, width = LayerFactory(architecture), architecture.recurrent_size, architecture.rssm_width
        self.latent: Latent = (
            GaussianLatent(architecture.latent_size, architecture.latent_std)
            if architecture.latent == "gaussian"
            else CategoricalLatent(architecture.latent_size, architecture.latent_classes, architecture.latent_unimix)
        )
        self.recurrent_size = size
        self.feature_size = size + self.latent.size
        self.packed_size = size + self.latent.variables
        self.cell: Cell = CELLS[architecture.cell](layers, size, self.latent.size, action_size, width)
        self.prior_net = layers.mlp(size, width, architecture.prior_layers, self.latent.input_size)
        # The posterior's first layer maps [h, embedding]. It is split so that the second half can leave the scan.
        self.from_recurrent = layers.linear(size, width, bias=False, fan_in=size + embedding_size)
        self.from_embedding = layers.linear(embedding_size, width, fan_in=size + embedding_size)
        self.posterior_net = nn.Sequential(*layers.activation(width), layers.linear(width, self.latent.input_size))

    def initial(self, count: int, device: torch.device) -> State:
        """Make ``count`` all-zero states."""
        return State(*(torch.zeros(count, size, device=device) for size in (self.recurrent_size, self.latent.size)))

    def prior(self, recurrent: Tensor) -> Tensor:
        """Give the parameters of p(z | h)."""
        return self.latent.parameters(self.prior_net(recurrent))

    def prepare(self, embedding: Tensor, action: Tensor, is_first: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the inputs of :meth:`observe_step`, for one step or for many at once."""
        keep = ~is_first.unsqueeze(-1)
        return self.from_embedding(embedding), self.cell.embed_action(action.where(keep, 0)), keep

    def observe_step(
        self, state: State, evidence: Tensor, action: Tensor, keep: Tensor, noise: Tensor | None
    ) -> tuple[State, Tensor]:
        """Advance (B, ...) states with an observation. Also give the posterior's parameters."""
        recurrent = self.cell(state.recurrent.where(keep, 0), state.stochastic.where(keep, 0), action)
        posterior = self.latent.parameters(self.posterior_net(self.from_recurrent(recurrent) + evidence))
        return State(recurrent, self.latent.sample(posterior, noise)), posterior

    def imagine_step(self, state: State, action: Tensor, noise: Tensor | None) -> State:
        """Advance (N, ...) states with no observation."""
        recurrent = self.cell(*state, self.cell.embed_action(action))
        return State(recurrent, self.latent.sample(self.prior(recurrent), noise))

    def observe(
        self, state: State, embedding: Tensor, action: Tensor, is_first: Tensor, noise: Tensor
    ) -> tuple[State, Tensor]:
        """Filter (T, B, ...) sequences from ``state``. Give all their states and posteriors."""
        steps = []
        for inputs in zip(*self.prepare(embedding, action, is_first), noise, strict=True):
            state, posterior = self.observe_step(state, *inputs)
            steps.append((*state, posterior))
        recurrent, stochastic, posterior = map(torch.stack, zip(*steps, strict=True))
        return State(recurrent, stochastic), posterior

    def pack(self, state: State) -> Tensor:
        """Shrink states to (..., packed_size) for replay to store."""
        return torch.cat([state.recurrent, self.latent.compress(state.stochastic)], -1).detach()

    def unpack(self, packed: Tensor) -> State:
        """Undo :meth:`pack`."""
        recurrent, compressed = packed.split([self.recurrent_size, self.latent.variables], -1)
        return State(recurrent, self.latent.expand(compressed))
