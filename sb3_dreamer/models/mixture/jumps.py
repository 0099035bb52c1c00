"""Finding the sensors that rest until an event makes them jump, as a goal does when it is reached."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sb3_dreamer.maths.running import if_finite

_MOST_MOVING = 0.15  # of steps, before it counts as one. A good agent may then make its events as common as it likes
# A thing that is pushed along rests too, but moves a little at a time. The actor needs the slope of its mean change.
_LEAST_JUMP, _MOST_IN_A_ROW = 0.7, 0.25  # in standard deviations, and as a share of its moves
_SLACK = 2.0  # in both, once it counts as one
_SETTLED_WEIGHT = 0.05  # that of the twentieth batch. Until then a sensor may seem busy by chance
_LEAST_SHARE, _NEVER = 1e-4, -30.0


class Jumps(nn.Module):
    """Running statistics of the changes in V numbers, of which the first ``sensors`` are observed."""

    means: Tensor  # (3, V), for each step: the squared change, whether there was one, and whether the last had one too
    verdict: Tensor  # (V,), 1 for a sensor that jumps, -1 for a number that has moved too often, and 0 for the rest

    def __init__(self, numbers: int, sensors: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(3, numbers))
        self.register_buffer("verdict", -(torch.arange(numbers) >= sensors).float())

    @property
    def applies(self) -> Tensor:
        """Flag those that jump, (V,)."""
        return self.verdict > 0

    @property
    def rest_logit(self) -> Tensor:
        """The log odds (V,) of a step without a jump."""
        return (1 / self.means[1].clamp(_LEAST_SHARE, 1 - _LEAST_SHARE) - 1).log().where(self.applies, _NEVER)

    def follow(self, changes: Tensor, weight: Tensor, pool: Callable[[Tensor], Tensor]) -> Tensor:
        """Move a share ``weight`` towards a batch's ``changes`` (T, B, V), which are 0 at an episode's start.

        :return: The root mean square (V,) of a jump, or for other numbers of a step's change
        """
        moved = (changes != 0).float()
        counted = changes.square(), moved, moved[1:] * moved[:-1]
        batch = torch.stack([pool(each).mean((0, 1)) for each in counted])
        self.means.copy_(if_finite(self.means.lerp(batch, weight), self.means))
        square, moving, in_a_row = self.means
        slack = 1 + (_SLACK - 1) * self.applies
        jumps = (square * slack**2 > _LEAST_JUMP**2 * moving) & (in_a_row < _MOST_IN_A_ROW * slack * moving)
        is_busy = (moving > _MOST_MOVING) & ~self.applies
        never_will = (self.verdict < 0) | (is_busy & (weight <= _SETTLED_WEIGHT))
        self.verdict.copy_((jumps & ~is_busy).float().where(~never_will, -1))
        return (square / moving.where(self.applies, 1)).sqrt()
