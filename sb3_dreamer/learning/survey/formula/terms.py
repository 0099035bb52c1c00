"""The terms of a formula, and the steps that they are fitted to."""

from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

NONE = -1  # the column of zeros that the variables end with

_DREAM_ERROR = 0.01  # of a sensor's usual change


class Sample(NamedTuple):
    """n steps, each described by U variables in the networks' units."""

    values: np.ndarray  # (n, U + 1): the sensors after the step, those before it, the action, any one-hots, and 0
    reward: np.ndarray  # (n,)
    weight: np.ndarray  # (n,), of each error
    scale: np.ndarray  # (U + 1,). A value times this, plus its ``center``, is in the env's units
    center: np.ndarray
    sensors: int
    actions: int

    @property
    def varying(self) -> np.ndarray:
        """The columns that are not constant."""
        return np.flatnonzero(np.ptp(self.values, axis=0))

    def in_env_units(self) -> np.ndarray:
        """Give the values as the env's own code sees them."""
        return self.values * self.scale + self.center


class Tier(IntEnum):
    """What a search may use. Each allows all that those before it do."""

    NUMBERS = 0  # terms of single numbers
    VECTORS = 1  # also sums of squares, and the lengths of short vectors
    LOOSE = 2  # also those of long ones, and any move of a line


class Kind(IntEnum):
    """What a term makes of its D lines."""

    PRODUCT = 0  # of two
    SQUARE = 1  # of their length
    DISTANCE = 2  # |length - knot|
    STEP = 3  # 1 where length > knot


class Term(NamedTuple):
    """A function of D lines, each the weighted sum of two variables and a constant."""

    kind: Kind
    columns: np.ndarray  # (D, 2)
    factors: np.ndarray  # (D, 3), the two weights and the constant
    knot: float = 0.0

    def lines(self, values: np.ndarray) -> np.ndarray:
        """Give (n, D)."""
        first, second = (values[:, self.columns[:, side]] * self.factors[:, side] for side in (0, 1))
        return first + second + self.factors[:, 2]

    def length(self, values: np.ndarray) -> np.ndarray:
        """Give that of the lines as a vector, (n,)."""
        return np.sqrt(np.square(self.lines(values)).sum(1))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Give the term (n,)."""
        if self.kind == Kind.PRODUCT:
            return self.lines(values).prod(1)
        gap = self.length(values) - self.knot
        return np.square(gap) if self.kind == Kind.SQUARE else np.abs(gap) if self.kind == Kind.DISTANCE else gap > 0

    def freedom(self, tier: Tier) -> np.ndarray:
        """Flag which of the factors and the knot (3 D + 1,) may move. Unless loose, only a set point may."""
        is_used, is_loose = self.columns != NONE, tier == Tier.LOOSE
        weights = is_used & is_loose
        weights[0, 0] = False  # its weight in the formula scales it already
        free = np.append(np.c_[weights, is_loose | ~is_used[:, 1]], self.knot > 0)
        return free & (self.kind == Kind.DISTANCE or (self.kind == Kind.SQUARE and is_loose))

    def slopes(self, values: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Give its derivatives (n, P) by the ``free`` numbers."""
        lines, length = self.lines(values), self.length(values)[:, None]
        by_length = 2 * length if self.kind == Kind.SQUARE else np.sign(length - self.knot)
        by_line = by_length * lines / length.clip(min=1e-12)
        inputs = np.dstack([values[:, self.columns], np.ones_like(lines)])
        return np.hstack([(inputs * by_line[..., None]).reshape(len(values), -1), -by_length])[:, free]

    def moved(self, step: np.ndarray, free: np.ndarray) -> Self:
        """Add a ``step`` (P,) to the ``free`` numbers."""
        numbers = np.append(self.factors, self.knot)
        numbers[free] += step
        return self._replace(factors=numbers[:-1].reshape(-1, 3), knot=max(numbers[-1], 0.0))


class Formula(NamedTuple):
    """A linear function of the variables, plus weighted terms."""

    terms: list[Term]
    weights: np.ndarray  # (K,)
    linear: np.ndarray  # (U + 1,), with the constant last

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Give the rewards (n,)."""
        of_terms = sum(weight * term(values) for term, weight in zip(self.terms, self.weights, strict=True))
        return values @ self.linear + self.linear[NONE] + of_terms

    def share_of_distances(self, sample: Sample) -> float:
        """Give the share of the rewards' variance that is the cost of lengths of sensors alone."""
        costs = np.zeros(len(sample.reward))
        for term, weight in zip(self.terms, self.weights, strict=True):
            is_length = term.kind in (Kind.SQUARE, Kind.DISTANCE) and not term.knot
            if is_length and weight < 0 and term.columns.max() < 2 * sample.sensors:
                costs += weight * term(sample.values)
        return 1 - (sample.reward - costs).var() / sample.reward.var().clip(min=1e-12)

    def fragility(self, sample: Sample) -> float:
        """Give the root mean square by which it moves if the next sensors are dreamt with a very small error."""
        after, before = np.split(sample.values[:, : 2 * sample.sensors], 2, axis=1)
        error = _DREAM_ERROR * np.sqrt(np.square(after - before).mean(0)).clip(min=_DREAM_ERROR)
        dreamt = sample.values.copy()
        dreamt[:, : sample.sensors] += error * np.random.default_rng(0).normal(size=after.shape)
        return float(np.sqrt(np.square(sample.weight * (self(dreamt) - self(sample.values))).mean()))
