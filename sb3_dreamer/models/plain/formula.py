"""The reward as a short formula, where one explains it. learning/survey/formula/ looks for that.

Most rewards are a few lines that somebody wrote: a distance to a goal, a price times an amount, a fine past a limit.
From a few dozen episodes a network fits them only along those episodes, and the actor follows its errors. The right
formula holds everywhere, even at a goal that has never been reached.

The heads train as ever, and take over as soon as one reward contradicts it.
"""

from collections.abc import Callable
from enum import IntEnum

import torch
from torch import Tensor, nn

from sb3_dreamer.maths.running import if_finite
from sb3_dreamer.maths.transforms import LINEAR_RANGE, restore_tails
from sb3_dreamer.models.blocks.warp import beyond_edges
from sb3_dreamer.models.plain.new_rows import Tally
from sb3_dreamer.models.preprocessor import Preprocessor, Standardizer

MOST_TERMS, MOST_LINES = 40, 96

_LARGEST_READING = 20.0  # which stands for 3 million standard deviations
_LEAST_SLOPE = 0.05  # of a warp that is undone. A steeper one would magnify a dream's errors
_STEP_WIDTH, _NEAR_THRESHOLD = 0.04, 0.03  # the first is that over which the actor feels a threshold
_LARGEST_LEAD = 4.0  # of one row


class Standing(IntEnum):
    """How well the formula explains the rewards so far."""

    NONE = 0
    CLOSE = 1  # it is used while it predicts new rows better than the heads
    EXACT = 2


class RewardFormula(nn.Module):
    """A linear function of U variables, plus squares of R lines through them, and K lengths of such lines."""

    lines: Tensor  # (R + 1, U), the last of which is the linear part
    offsets: Tensor  # (R + 1,)
    members: Tensor  # (R, K), 1 where a line counts towards a length
    knots: Tensor  # (K,)
    of_squares: Tensor  # (R,), weights
    of_distances: Tensor  # (K,), weights of |length - knot|
    of_steps: Tensor  # (K,), weights of length > knot
    limits: Tensor  # (2,), beyond which no reward is believed
    standing: Tensor
    lead: Tensor  # by how much its squared errors on new rows have been smaller than the heads'
    is_distance: Tensor  # 1 if distances among the sensors make up most of it
    usual_error: Tensor  # its root mean square, when it was found
    rows_checked: Tensor
    next_search: Tensor  # in rows written

    def __init__(self, sensors: int, variables: int) -> None:
        super().__init__()
        # The units in which it was found. The preprocessor's go on moving.
        self.sensor_units, self.reward_units = Standardizer((sensors,)), Standardizer(())
        shapes = dict(lines=(MOST_LINES + 1, variables), offsets=(MOST_LINES + 1,), members=(MOST_LINES, MOST_TERMS))
        shapes |= dict(of_squares=(MOST_LINES,), limits=(2,))
        shapes |= dict.fromkeys(("knots", "of_distances", "of_steps"), (MOST_TERMS,))
        for name, shape in (shapes | dict.fromkeys(("standing", "lead", "is_distance", "usual_error"), ())).items():
            self.register_buffer(name, torch.zeros(shape))
        for name in ("rows_checked", "next_search"):
            self.register_buffer(name, torch.zeros((), dtype=torch.float64))

    @property
    def is_used(self) -> Tensor:
        """Whether it stands in for the heads."""
        return self.standing + (self.lead > 0) >= Standing.EXACT.value

    def forget(self) -> None:
        """Leave the rewards to the heads, until the next survey has searched again."""
        for each in (self.standing, self.lead, self.next_search):
            each.zero_()

    def take_units(self, preprocessor: Preprocessor) -> None:
        """Prepare for a formula in the present units."""
        for own, present in ((self.sensor_units, preprocessor.sensors), (self.reward_units, preprocessor.rewards)):
            assert present is not None
            own.center.copy_(present.center)
            own.scale.copy_(present.scale)

    def forward(self, step: Tensor, preprocessor: Preprocessor) -> Tensor:
        """Give the scaled reward (...) for the variables (..., U) of a step."""
        return self._predict(step, preprocessor)[0]

    def errors(self, step: Tensor, preprocessor: Preprocessor, reward: Tensor) -> Tensor:
        """Give the sizes of its errors (...). Close to a threshold, which is never exact, either side holds."""
        predicted, gaps, gain = self._predict(step, preprocessor)
        doubt = gain * ((gaps.abs() < _NEAR_THRESHOLD) * self.of_steps.abs()).sum(-1)
        return ((predicted - reward).abs() - doubt).clamp(min=0)

    def _predict(self, step: Tensor, preprocessor: Preprocessor) -> tuple[Tensor, Tensor, Tensor]:
        """Also give how far each length lies beyond its knot (..., K), and the size of its own unit of reward."""
        assert preprocessor.rewards is not None
        variables = self.variables(step, preprocessor)
        lines, linear = (_product(variables, self.lines.T) + self.offsets).tensor_split([-1], -1)
        gaps = (_product(squares := lines.square(), self.members) + 1e-12).sqrt() - self.knots
        soft = (gaps / _STEP_WIDTH).sigmoid()
        of_lengths = gaps.abs() * self.of_distances + ((gaps > 0) + (soft - soft.detach())) * self.of_steps
        reward = linear.squeeze(-1) + (squares * self.of_squares).sum(-1) + of_lengths.sum(-1)
        gain, shift = _conversion(self.reward_units, preprocessor.rewards)
        return (reward * gain + shift).maximum(self.limits[0]).minimum(self.limits[1]), gaps, gain

    def variables(self, step: Tensor, preprocessor: Preprocessor) -> Tensor:
        """Put the sensors among a step's variables (..., U) in its own units, which are linear in the env's."""
        sensors, warp = preprocessor.sensors, preprocessor.warp
        assert sensors is not None
        readings, others = step.float().tensor_split([2 * len(sensors.center)], -1)
        readings = readings.unflatten(-1, (2, -1)).clamp(-_LARGEST_READING, _LARGEST_READING)
        readings = restore_tails(readings, LINEAR_RANGE)
        if warp is not None:
            slopes = warp.slopes.where(warp.slopes > _LEAST_SLOPE, 1.0).reciprocal()
            readings = beyond_edges(readings, sensors(warp.edges).float(), slopes.float())
        gain, shift = _conversion(sensors, self.sensor_units)
        return torch.cat([torch.addcmul(shift, readings, gain).flatten(-2), others], -1)

    @staticmethod
    def leads(own: Tensor, heads: Tensor, reward: Tensor) -> Tensor:
        """Give by how much its squared errors are the smaller."""
        return ((heads - reward).square() - (own - reward).square()).clamp(-_LARGEST_LEAD, _LARGEST_LEAD)

    def follow(self, leads: Tensor, tally: Tally, pool: Callable[[Tensor], Tensor]) -> None:
        """Add the ``leads`` (T, B) on the new rows of a batch. ``pool`` joins all ranks' shares of a tensor."""
        added = pool(tally.weight * leads).sum() * (self.standing > 0)
        self.lead.copy_(if_finite(tally.kept.square() * self.lead + added, self.lead))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply in full precision. Half precision, or a GPU's TF32, would move a threshold."""
    dtype = torch.float64 if left.is_cuda else torch.float32
    with torch.autocast("cpu", enabled=False):  # on a GPU it leaves float64 alone
        return (left.to(dtype) @ right.to(dtype)).float()


def _conversion(source: Standardizer, target: Standardizer) -> tuple[Tensor, Tensor]:
    """Give the gain and the shift that take a number from the units of ``source`` to those of ``target``."""
    return (source.divisor / target.divisor).float(), target(source.center).float()
