"""Predicting the next map with one small network that all cells share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_dreamer.models.blocks.layers import LayerFactory
from sb3_dreamer.spaces.maps import MapLayout

_SIDE, _WIDTH = 5, 32  # of the square that a cell sees, and of the network
_FAR_WIDTH = 64
_FLAGS_IN_SIGHT = 10  # as a fan-in, since most of the inputs are 0
_GAIN, _LAST_SCALE = 4.0, 0.1  # the gain is also the logit with which a flag is first expected to stay as it is


class Rules(nn.Module):
    """Gives a logit for each flag of the next map, from the cells around it and a context that all cells share.

    A map with no agent on it may be the agent's view, which turns as a whole. A dense network predicts that. Its
    output counts only on such maps, since it learns chance by heart.

    In a plane that has never held two flags, their chances are those given that at most one is set.
    """

    is_single: Tensor  # (planes,), 1 for such a plane. learning/survey/maps.py keeps it.
    at_edge: Tensor

    def __init__(self, layers: LayerFactory, layout: MapLayout, context_size: int) -> None:
        super().__init__()
        self._layout, (height, width) = layout, layout.sides
        self.nearby = layers.linear(_SIDE**2 * layout.planes, _WIDTH, bias=False, fan_in=_FLAGS_IN_SIGHT)
        self.edges = layers.linear(4, _WIDTH, bias=False)
        self.places = nn.Parameter(torch.zeros(layout.cells, _WIDTH))
        self.context = layers.linear(context_size, 2 * _WIDTH)
        last = layers.linear(_WIDTH, layout.planes, scale=_LAST_SCALE)
        self.change = nn.Sequential(nn.ReLU(), layers.linear(_WIDTH, _WIDTH), nn.ReLU(), last)
        self.from_afar = layers.mlp(layout.flags + context_size, _FAR_WIDTH, 1, layout.flags, scale=0.0)
        self.register_buffer("is_single", torch.ones(layout.planes))
        rows, columns = torch.cartesian_prod(torch.arange(height), torch.arange(width)).T
        at_edge = [rows == 0, rows == height - 1, columns == 0, columns == width - 1]
        self.register_buffer("at_edge", torch.stack(at_edge, -1).float(), persistent=False)

    def forward(self, flat: Tensor, context: Tensor, has_no_agent: Tensor) -> Tensor:
        """Map planes (N, planes * cells) and a context (N, context_size) to logits (N, planes, cells)."""
        planes = flat.unflatten(-1, (self._layout.planes, -1))
        shift, gain = self.context(context).unsqueeze(1).chunk(2, -1)
        local = self.nearby(self._squares(planes)) + (self.places + self.edges(self.at_edge))
        change = self.change(torch.addcmul(shift, local, 1 + gain)).float().mT
        far = self.from_afar(torch.cat([flat, context], -1)).view(change.shape)
        return _GAIN * (2 * planes - 1 + change) + has_no_agent * far

    def sample(self, logits: Tensor, uniform: Tensor | None) -> Tensor:
        """Draw planes (N, planes * cells) with noise (N, planes), or take the likeliest flags.

        The draw is systematic: each flag has its chance, and a plane gets as many as those add up to, give or take a
        fraction. With independent draws, a thing that may go either way would often be in both places, or in neither.
        """
        is_single = self.is_single.unsqueeze(-1) > 0
        if uniform is None:
            is_best = logits.argmax(-1, keepdim=True) == torch.arange(self._layout.cells, device=logits.device)
            return ((logits > 0) & (is_best | ~is_single)).float().flatten(1)
        alone = (logits - F.softplus(logits.logsumexp(-1, keepdim=True))).exp()
        so_far = (alone.where(is_single, logits.sigmoid()).cumsum(-1) + (uniform.unsqueeze(-1) - 0.5)).round()
        return (so_far > F.pad(so_far[..., :-1], (1, 0))).float().flatten(1)

    def surprise(self, logits: Tensor, flat: Tensor) -> Tensor:
        """Give -ln p (N,) of the planes (N, planes * cells)."""
        planes = flat.unflatten(-1, (self._layout.planes, -1))
        # Two flags that the survey has not yet seen would make the single form unbounded.
        is_single = (self.is_single > 0) & (planes.sum(-1) <= 1)
        normalizer = F.softplus(logits.logsumexp(-1)).where(is_single, F.softplus(logits).sum(-1))
        return (normalizer - (logits * planes).sum(-1)).sum(-1)

    def _squares(self, planes: Tensor) -> Tensor:
        """Gather the flags around each cell, (N, cells, side² * planes), with zeros off the map."""
        (height, _), count, reach = self._layout.sides, self._layout.planes, _SIDE // 2
        rows = F.pad(planes.mT.reshape(len(planes), height, -1), (reach * count,) * 2)
        row_size = rows.shape[-1]
        rows = F.pad(rows.flatten(1), (reach * row_size,) * 2).unflatten(-1, (-1, row_size))
        strips = rows.unfold(-1, _SIDE * count, count)
        return torch.cat([strips[:, top : top + height] for top in range(_SIDE)], -1).flatten(1, 2)
