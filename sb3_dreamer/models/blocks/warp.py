"""Bending the scales of sensors that no centre and spread can describe. learning/survey/warps.py finds them."""

import torch
from torch import Tensor, nn

from sb3_dreamer.maths.transforms import symexp, symlog


class Warp(nn.Module):
    """A rising function of each of S sensors, in float64. At first it is the identity.

    A sensor that spans decades is read by its logarithm. Stray values, such as -999 for no reading, are drawn in to
    just outside the usual ones, where they can still be told from those.
    """

    knee: Tensor  # (S,), the size above which a sensor is logarithmic, or 0 if it is linear throughout
    ceiling: Tensor  # (S,), a little above all that it has shown, ``by_decades``
    edges: Tensor  # (2, S), below and above its usual values
    slopes: Tensor  # (2, S), beyond each edge: 1 where there are no strays
    gaps: Tensor  # (2, S), from each edge to halfway to the strays. A reading within one is new, and no stray
    has_glitches: Tensor  # (S,), 1 if its strays mean nothing, as learning/survey/glitches.py describes

    def __init__(self, sensors: int) -> None:
        super().__init__()
        self.register_buffer("knee", torch.zeros(sensors, dtype=torch.float64))
        self.register_buffer("ceiling", torch.zeros(sensors, dtype=torch.float64))
        self.register_buffer("edges", torch.zeros(2, sensors, dtype=torch.float64))
        self.register_buffer("slopes", torch.ones(2, sensors, dtype=torch.float64))
        self.register_buffer("gaps", torch.zeros(2, sensors, dtype=torch.float64))
        self.register_buffer("has_glitches", torch.zeros(sensors))

    def forward(self, x: Tensor) -> Tensor:
        return beyond_edges(self.by_decades(x.double()), self.edges, self.slopes)

    def by_decades(self, x: Tensor) -> Tensor:
        """Do the first half, in whose units the edges are."""
        is_linear = self.knee == 0
        return x.where(is_linear, symlog(x / (self.knee + is_linear)))

    def inverse(self, warped: Tensor) -> Tensor:
        """Undo the call. A logarithm is kept near the range seen, since a dream's errors would grow exponentially."""
        x = beyond_edges(warped, self.edges, 1 / self.slopes)
        return x.where(self.knee == 0, self.knee * symexp(x.clamp(min=0).minimum(self.ceiling)))

    def forget_strays(self, sensors: Tensor) -> None:
        """Drop all that is known in the units of :meth:`by_decades`, for the flagged ``sensors`` (S,)."""
        for each in (self.ceiling, self.edges, self.gaps, self.has_glitches):
            each.masked_fill_(sensors, 0)
        self.slopes.masked_fill_(sensors, 1)

    def is_stray(self, x: Tensor) -> Tensor:
        """Flag the strays among raw readings (..., S)."""
        x, (below, above) = self.by_decades(x.double()), self.slopes < 1
        return (below & (x < self.edges[0] - self.gaps[0])) | (above & (x > self.edges[1] + self.gaps[1]))

    def without_glitches(self, scaled: Tensor, raw: Tensor, before: Tensor, is_first: Tensor) -> Tensor:
        """Put the last sound reading in place of each glitch in (T, B, S), or 0 if the episode has had none.

        :param before: The scaled readings (B, S) that came before these.
        """
        is_glitch, held = self.is_stray(raw) & (self.has_glitches > 0), [before]
        sound, keeps = scaled.where(~is_glitch, 0), is_glitch & ~is_first.unsqueeze(-1)
        for readings, keep in zip(sound, keeps, strict=True):
            held.append(held[-1].where(keep, readings))
        return torch.stack(held[1:])


def beyond_edges(x: Tensor, edges: Tensor, slopes: Tensor) -> Tensor:
    """Scale what lies beyond the ``edges`` (2, S) of (..., S) by the ``slopes`` (2, S)."""
    usual = x.maximum(edges[0]).minimum(edges[1])
    return usual + (x - usual) * slopes[0].where(x < usual, slopes[1])
