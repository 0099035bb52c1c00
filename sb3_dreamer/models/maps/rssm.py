"""The recipes' model, with a map beside whatever else is observed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.maths.mixture import Draw, MixtureLatent
from sb3_dreamer.maths.records import State
from sb3_dreamer.models.blocks.layers import LayerFactory
from sb3_dreamer.models.maps.legend import Legend
from sb3_dreamer.models.maps.rules import Rules
from sb3_dreamer.models.maps.view import View
from sb3_dreamer.models.mixture.rssm import MixtureRSSM
from sb3_dreamer.models.rssm import RSSM, Embedding, Filtered
from sb3_dreamer.spaces.maps import MapLayout

_MAP_WEIGHT = 10.0  # of a map's surprise, beside that of the rest
_ACTION_GAIN = 2.0  # or the rules would be slow to find it among the memory's numbers
_BITS = 16  # flags in one stored number


@dataclass(frozen=True)
class MapLatent:
    """The size and the noise of a z that ends with a map's view and its planes."""

    rest: MixtureLatent
    size: int
    legend: Legend

    def noise(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        """Draw the rest's noise and then the map's. On a CPU a table gets none, which spares it the work on a map."""
        of_rest, layout, is_map = self.rest.noise(shape, device, generator), self.legend.layout, self.legend.is_map
        if is_map.is_cpu and not is_map:  # the answer would make a GPU wait
            return of_rest
        of_map = torch.rand(*shape, layout.planes, device=device, generator=generator)
        return torch.cat([of_rest, of_map], -1)


class MapRSSM(RSSM):
    """z is that of the ``rest``, then the map's view, then its planes, which an embedding ends with.

    To the rest, the last view is a part of the action. So the cell remembers it, other sensors are predicted from it,
    and rewards and endings are read from it too. No gradient passes through a map.
    """

    latent: MapLatent
    bit_values: Tensor

    def __init__(self, architecture: Architecture, embedding: Embedding, action_size: int, legend: Legend) -> None:
        super().__init__()
        self._layout: MapLayout = legend.layout
        self.register_buffer("bit_values", 2.0 ** torch.arange(_BITS), persistent=False)
        self.view = View(legend.layout)
        self.rest = rest = MixtureRSSM(architecture, embedding, action_size + self.view.size)
        self.latent = MapLatent(rest.latent, rest.latent.size + self.view.size + legend.layout.flags, legend)
        self.cell_size, self.recurrent_size, self.for_outcomes = rest.cell_size, rest.recurrent_size, rest.for_outcomes
        self.feature_size, self.redundant_code = rest.recurrent_size + self.latent.size, rest.redundant_code
        self.rules = Rules(LayerFactory(architecture), legend.layout, rest.cell_size + rest.latent.size + action_size)

    def first_recurrent(self, device: torch.device) -> Tensor:
        return self.rest.first_recurrent(device)

    def observe_step(
        self, state: State, embedding: Tensor, action: Tensor, is_first: Tensor, noise: Tensor | None
    ) -> State:
        (before, view, _), (embedding, planes) = self.parts(state), self._without_planes(embedding)
        after = self.rest.observe_step(before, embedding, torch.cat([action, view], -1), is_first, None)
        return self._joined(after, planes)

    def imagine_step(
        self, state: State, action: Tensor, noise: Tensor | None, revise: Callable[..., Draw] | None = None
    ) -> State:
        before, view, planes = self.parts(state)
        of_rest, of_map = (None, None) if noise is None else self._split_noise(noise)
        after = self.rest.imagine_step(before, torch.cat([action, view], -1), of_rest, revise)
        if noise is not None and of_map is None:
            return after._replace(stochastic=torch.cat([after.stochastic, view, planes], -1))
        with torch.no_grad():
            context = self._context(before.stochastic, action, after.recurrent)
            logits = self.rules(planes, context, self.view.has_no_agent)
        return self._joined(after, self.rules.sample(logits, of_map) * self.latent.legend.is_map)

    def observe(self, state: State, embedding: Tensor, action: Tensor, is_first: Tensor, noise: Tensor) -> Filtered:
        (before, last_view, _), (embedding, planes) = self.parts(state), self._without_planes(embedding)
        views, (of_rest, of_map) = self.view(planes), self._split_noise(noise)
        told = torch.cat([action, torch.cat([last_view[None], views[:-1]])], -1)
        rest = self.rest.observe(before, embedding, told, is_first, of_rest)
        memory, codes = rest.states
        filtered = rest._replace(states=State(memory, torch.cat([codes, views, planes], -1)))
        if of_map is None:
            return filtered
        context = self._context(codes[:-1].detach(), action[1:], memory[1:])
        logits = self.rules(planes[:-1].flatten(0, 1), context.flatten(0, 1), self.view.has_no_agent)
        surprise = self.rules.surprise(logits, planes[1:].flatten(0, 1)).view_as(rest.kl_prior)
        surprise = surprise * ~is_first[1:] * self.latent.legend.is_map
        metrics = rest.metrics | {"map_surprise": surprise.detach()}
        return filtered._replace(kl_prior=rest.kl_prior + _MAP_WEIGHT * surprise, metrics=metrics)

    def parts(self, state: State) -> tuple[State, Tensor, Tensor]:
        """Give the state of the rest, the view and the planes."""
        rest, view, planes = state.stochastic.split([self.rest.latent.size, self.view.size, self._layout.flags], -1)
        return state._replace(stochastic=rest), view, planes

    def decodable(self, state: State) -> State:
        return self.rest.decodable(self.parts(state)[0])

    def last_step(self, features: Tensor) -> Tensor:
        return self.rest.last_step(features[..., : -self._layout.flags])

    def follow_changes(self, states: State, is_first: Tensor, pool: Callable[[Tensor], Tensor]) -> None:
        self.rest.follow_changes(states, is_first, pool)

    @property
    def packed_size(self) -> int:
        return self.rest.packed_size + math.ceil(self._layout.flags / _BITS)

    def pack(self, state: State) -> Tensor:
        rest, _, planes = self.parts(state)
        bits = F.pad(planes.detach(), (0, -self._layout.flags % _BITS)).unflatten(-1, (-1, _BITS))
        return torch.cat([self.rest.pack(rest), (bits * self.bit_values).sum(-1)], -1)

    def unpack(self, packed: Tensor) -> State:
        rest, numbers = packed.tensor_split([self.rest.packed_size], -1)
        bits = numbers.unsqueeze(-1).remainder(2 * self.bit_values) >= self.bit_values
        return self._joined(self.rest.unpack(rest), bits.flatten(-2)[..., : self._layout.flags].float())

    def _context(self, previous: Tensor, action: Tensor, recurrent: Tensor) -> Tensor:
        return torch.cat([recurrent[..., : self.cell_size], previous, _ACTION_GAIN * action], -1)

    def _split_noise(self, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        of_rest, of_map = noise.tensor_split([self.rest.latent.noise_size], -1)
        return of_rest, of_map if of_map.shape[-1] else None

    def _without_planes(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        rest, planes = embedding.tensor_split([-self._layout.flags], -1)
        return rest, planes.detach()

    def _joined(self, rest: State, planes: Tensor) -> State:
        return rest._replace(stochastic=torch.cat([rest.stochastic, self.view(planes), planes], -1))
