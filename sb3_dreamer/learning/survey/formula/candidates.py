"""The terms that people write rewards with, over every choice of variables.

A difference is taken in the env's own units, as its code would: a place less a goal, a temperature less a set point.
A length spans neighbouring variables, since an observation is mostly vectors joined end to end.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from sb3_dreamer.learning.survey.formula.terms import NONE, Kind, Sample, Term, Tier

_MOST_PAIRED = 72  # variables
_SHORT, _LONG = 3, 12  # vectors
_SIZES = range(1, 2), range(2, _SHORT + 1), range(_SHORT + 1, _LONG + 1)  # that each tier adds
_FARTHEST_ZERO = 10.0  # in standard deviations. Beyond that, a product is taken about the mean
_ROUNDING = 1e-4  # of a variable's spread. A clock's change varies by less, and no dream would repeat that
_WIDEST = 1e6  # ratio of units, so that float32 holds every square
_KNOTS = (0.05, 0.2, 0.4, 0.6, 0.8, 0.95)  # quantiles


class Family(NamedTuple):
    """M terms of one form."""

    values: np.ndarray  # (n, M)
    term: Callable[[int], Term]  # makes one of them
    tier: Tier = Tier.NUMBERS


def families(sample: Sample) -> Iterator[Family]:
    """List all terms that depend on no other."""
    paired = _most_telling(sample)
    yield _products(sample, paired)
    numbers, zero = sample.varying[sample.varying < 2 * sample.sensors + sample.actions], np.zeros_like(sample.center)
    alone, among = (numbers, np.full_like(numbers, NONE)), np.intersect1d(numbers, paired)
    pairs = [among[each] for each in np.triu_indices(len(among), 1)]
    for (first, second), point in ((alone, zero), (alone, sample.in_env_units().mean(0)), (pairs, zero)):
        for tier in Tier:
            yield from _lengths(sample, first, second, point, tier)


def axes(sample: Sample) -> list[Term]:
    """Give a gauge for each variable: a length that a corner or a step may lie along. It is from far below."""
    starts = sample.values.min(0) - 10 * np.ptp(sample.values, axis=0)
    return [Term(Kind.DISTANCE, np.array([[each, NONE]]), np.array([[1, 0, -starts[each]]])) for each in sample.varying]


def corners(sample: Sample, gauges: list[Term]) -> Family:
    """List some along each gauge."""
    lengths = np.stack([gauge.length(sample.values) for gauge in gauges], 1)
    knots = np.quantile(lengths, _KNOTS, axis=0)
    values = np.abs(lengths[:, None] - knots).reshape(len(lengths), -1)
    return Family(values, lambda index: gauges[index % len(gauges)]._replace(knot=knots.flat[index]))


def _most_telling(sample: Sample) -> np.ndarray:
    """Give the columns that go most with the reward, in their order."""
    values = sample.values[:, sample.varying]
    both = np.stack([values, np.abs(values - values.mean(0))])
    both -= both.mean(1, keepdims=True)
    likeness = (np.abs(sample.reward @ both) / np.linalg.norm(both, axis=1).clip(min=1e-12)).max(0)
    return np.sort(sample.varying[np.argsort(-likeness, kind="stable")[:_MOST_PAIRED]])


def _lines(sample: Sample, first: np.ndarray, second: np.ndarray, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the columns and the factors of ``first - second - point``, in the env's units."""
    constant = sample.center[first] - sample.center[second] - point[first]
    return np.stack([first, second], 1), np.stack([sample.scale[first], -sample.scale[second], constant], 1)


def _products(sample: Sample, paired: np.ndarray) -> Family:
    """Multiply two variables, or one by a sensor's change, as a price is by what was sold."""
    changed = paired[paired < sample.sensors]
    first, second = np.r_[paired, changed], np.r_[np.full_like(paired, NONE), changed + sample.sensors]
    columns, factors = _lines(sample, first, second, np.zeros_like(sample.center))
    values = Term(Kind.PRODUCT, columns, factors).lines(sample.values)
    moves = values.std(0) > _ROUNDING * sample.scale[first]
    columns, factors, values = columns[moves], factors[moves], values[:, moves]
    mean, spread = values.mean(0), values.std(0)
    factors[:, 2] -= mean * (np.abs(mean) > _FARTHEST_ZERO * spread)
    pairs, values = np.stack(np.triu_indices(len(columns)), 1), ((values - mean) / spread).astype(np.float32)
    return Family(
        values[:, pairs[:, 0]] * values[:, pairs[:, 1]],
        lambda index: Term(Kind.PRODUCT, columns[pairs[index]], (factors / spread[:, None])[pairs[index]]),
    )


def _lengths(sample: Sample, first: np.ndarray, second: np.ndarray, point: np.ndarray, tier: Tier) -> list[Family]:
    """Measure the vectors that begin at ``first`` from those that begin at ``second``, or from a ``point``."""
    sizes = _SIZES[tier]
    starts, size = np.nonzero(_room(sample, first, second)[:, None] >= sizes)
    first, second, size = first[starts], second[starts], size + sizes.start
    stride, squares = second != NONE, np.zeros((len(size), len(sample.reward)), np.float32)
    values, unit = np.ascontiguousarray(sample.values.T, np.float32), sample.scale[first]
    for step in range(sizes[-1]):
        held = np.flatnonzero(size > step)
        columns, factors = _lines(sample, first[held] + step, (second + stride * step)[held], point)
        own, other, constant = (factors.T / unit[held]).clip(-_WIDEST, _WIDEST).astype(np.float32)[..., None]
        squares[held] += np.square(own * values[columns[:, 0]] + other * values[columns[:, 1]] + constant)
    lengths = np.sqrt(squares, out=squares).T
    lengths *= (spread := lengths.std(0).clip(min=_ROUNDING)) > _ROUNDING
    lengths /= spread

    def term(kind: Kind, index: int) -> Term:
        steps = np.arange(size[index])
        columns, factors = _lines(sample, first[index] + steps, second[index] + stride[index] * steps, point)
        return Term(kind, columns, factors / (unit[index] * spread[index]))

    return [
        Family(lengths, partial(term, Kind.DISTANCE), tier),
        Family(np.square(lengths), partial(term, Kind.SQUARE), min(tier, Tier.VECTORS)),
    ]


def _room(sample: Sample, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Give the size of the longest vectors that can begin there. Across a step, or against the action, it is short."""
    blocks = [sample.sensors, sample.sensors, sample.actions]
    ends = np.repeat(np.cumsum(blocks), blocks)
    apart = np.where(ends[first] == ends[second], second - first, _SHORT)
    return np.minimum(ends[first] - first, np.where(second == NONE, _LONG, np.minimum(ends[second] - second, apart)))
