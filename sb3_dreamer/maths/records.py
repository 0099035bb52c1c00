"""Records of tensors, and the legend of axes that the whole package uses.

====  ==========================================================
T     rows in a replayed sequence; time always comes first
B     sequences in a batch, or envs when acting
H     imagined transitions, which join H + 1 states
N     states that imagination starts from
D     size of the recurrent state h
Z     size of the flat stochastic state z
F     D + Z, the features that heads receive
A     size of an action: in [-1, 1], or one-hot if discrete
M     flags in an action mask: one for each discrete class
K, V  classes and variables of a categorical distribution
====  ==========================================================
"""

from typing import NamedTuple

import torch
from torch import Tensor

Observation = dict[str, Tensor]
Metrics = dict[str, Tensor]


class State(NamedTuple):
    """The world model's state s = (h, z)."""

    recurrent: Tensor  # (..., D)
    stochastic: Tensor  # (..., Z)

    @property
    def features(self) -> Tensor:
        """The state as one vector, (..., F)."""
        return torch.cat(self, -1)


class Batch(NamedTuple):
    """Replayed sequences. Row t is the arrival at observation t::

    row           0      1      2 (ends)   3 (next episode)
    observation   x0     x1     x2         x0'
    action        0      a0     a1         0
    reward        0      r1     r2         0
    is_first      1      0      0          1
    is_last       0      0      1          0
    """

    observation: Observation  # each (T, B, ...)
    action: Tensor  # (T, B, A), the action that led here
    reward: Tensor  # (T, B)
    is_first: Tensor  # (T, B), bool
    is_last: Tensor  # (T, B), bool: the episode ended, for whatever reason
    is_terminal: Tensor  # (T, B), bool: all later reward is zero
    context: Tensor | None  # (B, ...), the stored latent of the row before row 0
    extras: dict[str, Tensor] = {}  # noqa: RUF012  # each (T, B, ...), replay's further columns by name
    is_new: Tensor | None = None  # (T, B), bool: not yet served by replay's queue of new rows


class Asked(NamedTuple):
    """The parts of the model that imagination runs. False saves the work of one that would have no say."""

    plain_prior: bool = True
    reward_heads: bool = True
    formula: bool = True


ALL = Asked()


class ImaginationNoise(NamedTuple):
    """All the randomness of an imagined rollout."""

    starts: Tensor  # (N,), indices into the T * B replayed states
    action: Tensor  # (H, N, ...)
    prior: Tensor  # (H, N, ...)
    masks: Tensor | None = None  # (H, N, M)
    asked: Asked = ALL
    seeks_novelty: bool = True  # False saves the work where it would earn nothing


class Loss(NamedTuple):
    """One term of the objective, which adds ``weight * values.mean()``."""

    values: Tensor  # one for each step, unless the loss is defined only on a whole batch
    weight: float = 1.0


Losses = dict[str, Loss]
