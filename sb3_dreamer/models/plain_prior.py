"""A second opinion on the next state, from a network that cannot learn chance by heart.

The main prior reads the cell's memory, which tells each replayed step from all others. So it stores the demand, the
price or the slip that happened to follow each one, dreams of a world far more certain than the real one, and the actor
acts on signs that mean nothing. The plain prior has no memory. Each variable is dreamt by whichever of the two has
predicted it better on new rows.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sb3_dreamer.maths.mixture import Mixture
from sb3_dreamer.maths.records import State
from sb3_dreamer.maths.running import if_finite
from sb3_dreamer.models.blocks.layers import LayerFactory, SparseLinear
from sb3_dreamer.models.new_rows import Tally
from sb3_dreamer.models.rssm import MixtureRSSM

_WIDTH, _DEPTH, _LAST_SCALE = 64, 2, 0.1
_STANDARD_ERRORS = 0.5  # fewer than the plain heads ask for, since it must also fit the law behind the noise
_LARGEST_LEAD = 4.0  # of one row, so that one wild prediction decides nothing
_HANDICAP = 0.002  # for each row, so that a tie goes to the main prior, which is run anyway


class PlainPrior(nn.Module):
    """Predicts z from the last observation and action alone, and knows where it is the better prior."""

    lead: Tensor  # (Z,), by how much its squared errors on new rows have been the smaller

    def __init__(self, layers: LayerFactory, rssm: MixtureRSSM, action_size: int) -> None:
        super().__init__()
        self._latent, self._read = rssm.latent, rssm.sensors or rssm.latent.numbers
        self._action_size = action_size  # without the view that follows it where there is a map
        inputs = self._read + self._latent.size - self._latent.numbers + action_size
        self.network = layers.mlp(inputs, _WIDTH, _DEPTH, self._latent.input_size, scale=_LAST_SCALE)
        self.network[0] = SparseLinear.in_place_of(self.network[0], torch.zeros(inputs))
        self.register_buffer("lead", torch.zeros(self._latent.size))

    @property
    def is_chosen(self) -> Tensor:
        """Flag the part (Z,) of z that it dreams."""
        return self.lead > 0

    def forward(self, previous: Tensor, action: Tensor, unit: Tensor) -> Mixture:
        """Predict z from the ``previous`` one (..., Z), with its numbers' changes in ``unit`` (V,)."""
        seen = [previous[..., : self._read], previous[..., self._latent.numbers :], action[..., : self._action_size]]
        output = self.network(torch.cat([part for part in seen if part.shape[-1]], -1))
        return self._latent.parameters(output, previous, unit)

    def revise(self, drawn: Tensor, state: State, action: Tensor, unit: Tensor, noise: Tensor | None) -> Tensor:
        """Draw its part of z anew, with the ``noise`` that the main prior's z (N, Z) was ``drawn`` with."""
        return self._latent.sample(self(state.stochastic, action, unit), noise).where(self.is_chosen, drawn)

    def score(self, rssm: MixtureRSSM, codes: Tensor, action: Tensor, main: Mixture) -> tuple[Tensor, Tensor]:
        """Predict each of ``codes`` (T, B, Z) but the first. Give the loss (T - 1, B) and the :meth:`leads`."""
        own = self(codes[:-1], action[1:], rssm.change_size)
        return rssm.misfit(codes[1:], own), self.leads(own, main, codes[1:])

    def leads(self, own: Mixture, main: Mixture, outcome: Tensor) -> Tensor:
        """Give the constant (..., Z) by which its squared error is the smaller. A variable's classes share one sum."""
        own_errors, main_errors = (self._latent.squared_errors(outcome, each.detach()) for each in (own, main))
        numbers, one_hots = self._latent.split(main_errors - own_errors)
        shared = [each.sum(-2, keepdim=True).expand_as(each).flatten(-2) for each in one_hots]
        return torch.cat([numbers, *shared], -1).clamp(-_LARGEST_LEAD, _LARGEST_LEAD)

    def follow(self, leads: Tensor, tally: Tally, pool: Callable[[Tensor], Tensor]) -> None:
        """Add the ``leads`` (T - 1, B, Z) on the new rows of a batch. ``pool`` joins all ranks' shares of a tensor."""
        added = pool(tally.weight[1:].unsqueeze(-1) * (leads - _HANDICAP)).sum((0, 1))
        self.lead.copy_(if_finite(tally.kept.square() * self.lead + added, self.lead))
        self.network[0].get_buffer("shrinkage").copy_(tally.shrinkage(_STANDARD_ERRORS))
