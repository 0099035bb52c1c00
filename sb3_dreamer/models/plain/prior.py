"""A second opinion on the next state, from a network that cannot learn chance by heart.

The main prior reads the cell's memory, which tells each replayed step from all others. So it stores the demand, the
price or the slip that happened to follow each one, dreams of a world far more certain than the real one, and the actor
acts on signs that mean nothing. The plain prior has no memory. Each variable is dreamt by whichever of the two has
predicted it better on new rows.

Whether a resting sensor moves is an event, such as reaching a goal. There are few of those to learn from, so they have
a still smaller network, which measures distances.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.maths.mixture import Changes, Draw, Mixture
from sb3_dreamer.maths.records import State
from sb3_dreamer.maths.running import if_finite
from sb3_dreamer.models.blocks.distances import distance_layers
from sb3_dreamer.models.blocks.layers import LayerFactory, SparseLinear
from sb3_dreamer.models.mixture.rssm import MixtureRSSM
from sb3_dreamer.models.plain.new_rows import Tally

_WIDTH, _DEPTH, _LAST_SCALE = 64, 2, 0.1
_STANDARD_ERRORS = 0.5  # fewer than the plain heads ask for, since it must also fit the law behind the noise
_LARGEST_LEAD = 4.0  # of one row, so that one wild prediction decides nothing
_HANDICAP = 0.002  # for each row, so that a tie goes to the main prior, which is run anyway
_EVENT_WIDTH, _EVENT_SHRINKAGE, _EVENT_LAST_SCALE = 32, 0.1, 0.01


class PlainPrior(nn.Module):
    """Predicts z from the last observation and action alone, and knows where it is the better prior."""

    lead: Tensor  # (Z,), by how much its squared errors on new rows have been the smaller

    def __init__(self, layers: LayerFactory, rssm: MixtureRSSM, action_size: int) -> None:
        super().__init__()
        self._latent, self._read = rssm.latent, rssm.sensors or rssm.latent.numbers
        self._action_size = action_size  # without the view that follows it where there is a map
        inputs = self._read + self._latent.size - self._latent.numbers + action_size
        self._if_moved = replace(self._latent, may_rest=False)
        self.network = layers.mlp(inputs, _WIDTH, _DEPTH, self._if_moved.input_size, scale=_LAST_SCALE)
        self.network[0] = SparseLinear.in_place_of(self.network[0], torch.zeros(inputs))
        self.events = None
        if self._latent.may_rest:
            hidden = distance_layers(layers, torch.full((inputs,), _EVENT_SHRINKAGE), _EVENT_WIDTH, _DEPTH)
            last = layers.linear(_EVENT_WIDTH, self._latent.numbers, scale=_EVENT_LAST_SCALE)
            self.events = nn.Sequential(*hidden, last)
        self.register_buffer("lead", torch.zeros(self._latent.size))

    @property
    def is_chosen(self) -> Tensor:
        """Flag the part (Z,) of z that it dreams."""
        return self.lead > 0

    def forward(self, previous: Tensor, action: Tensor, changes: Changes) -> Mixture:
        """Predict z from the ``previous`` one (..., Z)."""
        seen = [previous[..., : self._read], previous[..., self._latent.numbers :], action[..., : self._action_size]]
        inputs = torch.cat([part for part in seen if part.shape[-1]], -1)
        mixture = self._if_moved.parameters(self.network(inputs), previous, changes)
        if self.events is None:
            return mixture
        output = self.events(inputs).float().unsqueeze(-2)
        return mixture._replace(rests=changes.rests(output, previous[..., : self._latent.numbers]))

    def revise(self, drawn: Draw, state: State, action: Tensor, changes: Changes, noise: Tensor | None) -> Draw:
        """Draw its part of z anew, with the ``noise`` that the main prior's z (N, Z) was ``drawn`` with."""
        own = self._latent.sample(self(state.stochastic, action, changes), noise)
        code = own.code.where(is_chosen := self.is_chosen, drawn.code)
        if own.moved is None or drawn.moved is None:
            return Draw(code)
        return Draw(code, own.moved.where(is_chosen[: self._latent.numbers], drawn.moved))

    def score(self, rssm: MixtureRSSM, codes: Tensor, action: Tensor, main: Mixture) -> tuple[Tensor, Tensor]:
        """Predict each of ``codes`` (T, B, Z) but the first. Give the loss (T - 1, B) and the :meth:`leads`."""
        own = self(codes[:-1], action[1:], rssm.changes)
        leads = self.leads(own, main, codes[1:])
        if own.rests is not None:  # in a tie on few events, the main prior is the one that has them by heart
            leads = leads + F.pad(2 * _HANDICAP * own.rests.applies, (0, self._latent.size - self._latent.numbers))
        return rssm.misfit(codes[1:], own), leads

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
