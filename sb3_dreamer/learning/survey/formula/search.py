"""Building a formula term by term: add the one that explains most, adjust them all, and drop the needless.

Every variable has a linear weight throughout, so the search works on what those leave unexplained.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sb3_dreamer.learning.survey.formula.candidates import Family, axes, corners, families
from sb3_dreamer.learning.survey.formula.terms import NONE, Formula, Kind, Sample, Term, Tier
from sb3_dreamer.models.plain.formula import MOST_LINES, MOST_TERMS

_EXACT = 1e-8  # of the rewards' variance
_LEAST_GAIN = 0.04  # the share of the remaining squared error that a term must explain
_STIFFNESS = 0.01  # the share that is worth a move of one standard deviation
_MOST_LEVERAGE = 0.8  # the share of a row's prediction that its own reward decides
_MOST_ADDED, _ADJUSTMENTS, _GAUGES_TRIED = 60, 4, 6


def find_formula(sample: Sample) -> Formula:
    """Explain as much of the rewards as few terms can.

    A rich term can pass for several plain ones and keep those from being found, so it first tries without.
    """
    search = Search(sample)
    best = search.run(Tier.NUMBERS)
    for tier in (Tier.VECTORS, Tier.LOOSE):
        if best.loss > search.exact:
            best = min(best, search.run(tier), key=search.cost)
    return search.formula(best.terms)


class Fit(NamedTuple):
    """Terms, with the best weights for them."""

    terms: list[Term]
    design: np.ndarray  # (n, K), their values, as ``Search.reduced`` leaves them
    weights: np.ndarray  # (K,)
    errors: np.ndarray  # (n,)

    @property
    def loss(self) -> float:
        """The sum of the squared errors."""
        return float(self.errors @ self.errors)

    @property
    def is_allowed(self) -> bool:
        """Whether the model has room for it, and it has learned no row by heart, as two close thresholds can."""
        has_room = len(self.terms) <= MOST_TERMS and sum(len(term.columns) for term in self.terms) <= MOST_LINES
        return has_room and np.square(np.linalg.qr(self.design)[0]).sum(1).max() < _MOST_LEVERAGE


class Search:
    """What all the searches on one sample share."""

    def __init__(self, sample: Sample) -> None:
        self.sample, self.exact = sample, _EXACT * float(np.square(sample.weight).sum())
        self._linear = np.c_[sample.values[:, sample.varying], np.ones(len(sample.reward))] * sample.weight[:, None]
        basis, sizes, _ = np.linalg.svd(self._linear, full_matrices=False)
        self._basis = basis[:, sizes > 1e-5 * sizes[0]]
        self._target = self.reduced(sample.reward[:, None])[:, 0]
        self._families: list[Family] = []
        self._axes, self._radii = axes(sample), []
        if self._axes:
            self._families.append(self._prepared(corners(sample, self._axes)))
        for family in (each for each in families(sample) if each.values.size):
            self._families.append(self._prepared(family))
            if family.tier < Tier.LOOSE and family.term(0).kind == Kind.DISTANCE:
                # A prize within a radius has too little to do with the length itself for that to be chosen first.
                self._radii.append(family.term(_most_like_steps(family.values.T, self._target * sample.weight)[0]))

    def reduced(self, values: np.ndarray) -> np.ndarray:
        """Weight (n, M), and take out what is linear in the variables."""
        return _beyond(self._basis.astype(values.dtype), values * self.sample.weight[:, None].astype(values.dtype))

    def cost(self, fit: Fit) -> float:
        """Give its loss, with a charge for each term."""
        return (fit.loss + self.exact) / (1 - _LEAST_GAIN) ** len(fit.terms)

    def run(self, tier: Tier) -> Fit:
        """Add terms for as long as that pays."""
        best = self._fitted([])
        for _ in range(_MOST_ADDED):
            if best.loss <= self.exact or not self._axes:
                break
            term = min(self._tries(best, tier), key=lambda each: each[0])[1]
            fit = self._adjusted(self._fitted([*best.terms, term]), tier)
            fit = self._fitted([fit.terms[each] for each in _needed(fit.design, self._target, self.exact)])
            if not fit.is_allowed or self.cost(fit) >= self.cost(best) * (1 - _LEAST_GAIN / 4):
                break
            best = fit
        return best

    def formula(self, terms: list[Term]) -> Formula:
        """Give ``terms`` their weights, and those variables that are needed beside them."""
        sample, count = self.sample, self._linear.shape[1]
        design = np.c_[self._linear, self._values(terms) * sample.weight[:, None]]
        target = sample.reward * sample.weight
        kept, weights = _needed(design, target, self.exact), np.zeros(design.shape[1])
        weights[kept], linear = _solved(design[:, kept], target), np.zeros(sample.values.shape[1])
        linear[np.append(sample.varying, NONE)] = weights[:count]
        return Formula(terms, weights[count:], linear)

    def _values(self, terms: list[Term]) -> np.ndarray:
        return np.array([term(self.sample.values) for term in terms], float).reshape(-1, len(self._target)).T

    def _fitted(self, terms: list[Term]) -> Fit:
        weights = _solved(design := self.reduced(self._values(terms)), self._target)
        return Fit(terms, design, weights, self._target - design @ weights)

    def _prepared(self, family: Family) -> Family:
        """Reduce its values to a length of 1, or of 0 where little but rounding is left."""
        centered = (family.values - family.values.mean(0)).astype(np.float32, copy=False)
        size = np.linalg.norm(values := self.reduced(centered), axis=0)
        return family._replace(values=values / np.where(size > 1e-3 * np.linalg.norm(centered, axis=0), size, np.inf))

    def _tries(self, fit: Fit, tier: Tier) -> Iterator[tuple[float, Term]]:
        """Give the best new term of each family, with the loss that it would leave."""
        basis = np.linalg.qr(fit.design)[0]
        both = np.c_[fit.errors, basis].astype(np.float32).T
        lengths = [
            term._replace(kind=Kind.DISTANCE) for term in fit.terms if term.kind != Kind.PRODUCT and not term.knot
        ]
        bent = [self._prepared(corners(self.sample, lengths))] if lengths and tier == Tier.LOOSE else []
        for family in self._families + bent:
            if family.tier <= tier:
                shares = np.square(both @ family.values)
                term = family.term(int(np.argmax(shares[0] / (1 - shares[1:].sum(0)).clip(min=1e-4))))
                yield self._settled(term, basis, fit.errors, tier)
        yield from self._steps(self._axes + self._radii + lengths, np.c_[self._basis, basis], fit.errors)

    def _steps(self, along: list[Term], basis: np.ndarray, errors: np.ndarray) -> Iterator[tuple[float, Term]]:
        """Give the best threshold along each of the gauges where the ``errors`` most resemble one."""
        weight, lengths = self.sample.weight, np.array([gauge.length(self.sample.values) for gauge in along])
        rows = np.c_[weight, errors, basis] * weight[:, None]
        for index in _most_like_steps(lengths, errors * weight)[:_GAUGES_TRIED]:
            order = lengths[index].argsort()
            sums, rising = rows[order].cumsum(0)[:-1], lengths[index, order]
            unknown = (sums[:, 0] - np.square(sums[:, 2:]).sum(1)).clip(min=1e-4 * sums[:, 0])
            place = (gains := (np.diff(rising) > 1e-4) * sums[:, 1] ** 2 / unknown).argmax()
            knot = rising[place : place + 2].mean()
            yield errors @ errors - gains[place], along[index]._replace(kind=Kind.STEP, knot=knot)

    def _settled(self, term: Term, basis: np.ndarray, errors: np.ndarray, tier: Tier) -> tuple[float, Term]:
        """Adjust one new term to the ``errors``, while the others, which span ``basis``, keep their shapes."""
        values, free = self.sample.values, term.freedom(tier)
        best, moved = (np.inf, term), np.zeros(free.sum())
        for _ in range(_ADJUSTMENTS):
            own = _beyond(basis, self.reduced(self._values([term])))
            left = errors - own @ (weight := _solved(own, errors, 1e-6))
            if (loss := left @ left * (1 + _STIFFNESS * moved @ moved)) >= best[0]:
                break
            best = loss, term
            if not free.any():
                break
            slopes = _beyond(basis, self.reduced(weight * term.slopes(values, free)))
            step = _solved(np.c_[own, slopes], left, np.r_[1e-6, np.full(len(moved), _STIFFNESS * left @ left)])[1:]
            term, moved = term.moved(step, free), moved + step
        return best

    def _adjusted(self, fit: Fit, tier: Tier) -> Fit:
        """Move the lines and knots of all terms by Gauss and Newton's method, for as long as that pays."""
        for _ in range(_ADJUSTMENTS):
            parts = [(term, term.freedom(tier)) for term in fit.terms]
            slopes = [
                each * term.slopes(self.sample.values, free)
                for (term, free), each in zip(parts, fit.weights, strict=True)
            ]
            sizes = [free.sum() for _, free in parts]
            stiffness = np.r_[np.zeros(len(parts)), np.full(sum(sizes), _STIFFNESS * fit.loss)]
            step = _solved(np.c_[fit.design, self.reduced(np.hstack(slopes))], fit.errors, stiffness)
            steps = np.split(step[len(parts) :], np.cumsum(sizes)[:-1])
            moved = self._fitted([term.moved(each, free) for (term, free), each in zip(parts, steps, strict=True)])
            if moved.loss > fit.loss * (1 - _LEAST_GAIN):
                break
            fit = moved
        return fit


def _most_like_steps(lengths: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Rank ``lengths`` (M, n) by how much of the ``errors`` (n,) one threshold along each would explain."""
    below, sums = np.arange(1, len(errors), dtype=np.float32), errors.astype(np.float32)[lengths.argsort(1)].cumsum(1)
    return np.argsort(-(np.square(sums[:, :-1]) / (below * below[::-1])).max(1))


def _beyond(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values - basis @ (basis.T @ values)


def _steadied(gram: np.ndarray, stiffness: np.ndarray | float = 0.0) -> np.ndarray:
    return gram + np.diag(1e-11 * gram.diagonal() + stiffness + 1e-12)


def _solved(design: np.ndarray, target: np.ndarray, stiffness: np.ndarray | float = 0.0) -> np.ndarray:
    return np.linalg.solve(_steadied(design.T @ design, stiffness), design.T @ target)


def _needed(design: np.ndarray, target: np.ndarray, exact: float) -> np.ndarray:
    """Give the columns that remain once each that the others make needless is dropped in turn."""
    kept, gram, moments = np.arange(design.shape[1]), _steadied(design.T @ design), design.T @ target
    while len(kept):
        inverse = np.linalg.inv(gram[np.ix_(kept, kept)])
        weights = np.linalg.solve(gram[np.ix_(kept, kept)], moments[kept])
        costs, loss = weights**2 / inverse.diagonal(), np.square(target - design[:, kept] @ weights).sum()
        if costs.min() > _LEAST_GAIN * (loss + exact):
            break
        kept = np.delete(kept, costs.argmin())
    return kept
