"""The search finds rewards as people write them, and the formula then holds far from the data."""

import numpy as np
import pytest
from numpy.linalg import norm

from sb3_dreamer.learning.survey.formula.search import find_formula
from sb3_dreamer.learning.survey.formula.terms import NONE, Formula, Kind, Sample, Term, Tier

SENSORS, ACTIONS = 8, 2

# Of the sensors after the step, those before it, and the action.
REWARDS = {
    "a stock's value": lambda x, old, a: 3 * (old[:, 0] - x[:, 0]) - a[:, 1],
    "a set point": lambda x, old, a: -abs(x[:, 2] - 0.7),
    "a goal and an effort": lambda x, old, a: -norm(x[:, :3] - x[:, 5:], axis=1) - 0.01 * (a**2).sum(1),
    "a goal that is not shown": lambda x, old, a: -norm(x[:, 1:3] - [0.5, -0.8], axis=1),
    "progress": lambda x, old, a: norm(old[:, :2] - old[:, 4:6], axis=1) - norm(x[:, :2] - x[:, 4:6], axis=1),
    "a quadratic cost": lambda x, old, a: -(x**2) @ np.arange(1, 9) - 0.1 * (a**2).sum(1),
    "four rooms": lambda x, old, a: -abs(x[:, :4] - x[:, 4:]).sum(1),
    "a price for what was sold": lambda x, old, a: old[:, 3] * (old[:, 0] - x[:, 0]),
    "a fine past a limit": lambda x, old, a: x[:, 0] - 5 * np.maximum(x[:, 1] - 0.6, 0),
    "a goal in other units": lambda x, old, a: -abs(x[:, 0] - 2 * x[:, 6]),
}


def draw(rng, count, spread=1.0):
    return spread * rng.normal(size=(count, 2 * SENSORS + ACTIONS))


def pay(reward, raw):
    return reward(*np.split(raw, [SENSORS, 2 * SENSORS], axis=1))


def fit(raw, rewards, unit=1.0, offset=0.0):
    """Give the formula and its function of ``raw``. The env shows its sensors as ``unit * raw + offset``."""
    scale, center = np.r_[np.tile(np.linspace(0.5, 2, SENSORS), 2), 1, 1, 1], np.r_[[0.3] * 2 * SENSORS, 0, 0, 0]
    is_sensor = np.arange(len(scale)) < 2 * SENSORS

    def values(raw):
        return (np.pad(raw, [(0, 0), (0, 1)]) - center) / scale

    units = np.where(is_sensor, unit * scale, scale), np.where(is_sensor, unit * center + offset, center)
    formula = find_formula(Sample(values(raw), rewards / rewards.std(), np.ones(len(raw)), *units, SENSORS, ACTIONS))
    return formula, lambda raw: rewards.std() * formula(values(raw))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", REWARDS)
def test_a_reward_is_recovered_and_holds_twice_as_far_out(name, seed):
    rng = np.random.default_rng(seed)
    seen, new = draw(rng, 400), draw(rng, 400, spread=2)
    _, found = fit(seen, rewards := pay(REWARDS[name], seen))
    assert abs(found(new) - pay(REWARDS[name], new)).max() < 0.01 * rewards.std()


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1e6, 0), (1, 1e9), (1e30, 0)])
def test_a_distance_is_found_in_any_units(unit, offset):
    rng, reward = np.random.default_rng(0), REWARDS["a goal and an effort"]
    seen, new = draw(rng, 400), draw(rng, 400)
    _, found = fit(seen, pay(reward, seen), unit, offset)
    assert found(new) == pytest.approx(pay(reward, new), abs=0.01)


@pytest.mark.parametrize(("radius", "cost"), [(0.8, 1), (0.4, 0)], ids=["beside a cost", "rare and alone"])
def test_a_bonus_within_a_radius_is_a_step_along_the_distance(radius, cost):
    def reward(x, old, a):
        distance = norm(x[:, :2] - x[:, 2:4], axis=1)
        return (distance < radius) - cost * distance

    seen, new = (draw(np.random.default_rng(seed), 600) for seed in (0, 1))
    formula, found = fit(seen, pay(reward, seen))
    is_clear = abs(norm(new[:, :2] - new[:, 2:4], axis=1) - radius) > 0.05
    assert found(new[is_clear]) == pytest.approx(pay(reward, new[is_clear]), abs=0.01)
    assert Kind.STEP in [term.kind for term in formula.terms]


@pytest.mark.parametrize("seed", range(3))
def test_noise_is_not_explained(seed):
    rng = np.random.default_rng(seed)
    seen, new, reward = draw(rng, 704), draw(rng, 400), REWARDS["a set point"]
    formula, found = fit(seen, pay(reward, seen) + 0.2 * rng.normal(size=704))
    assert len(formula.terms) == 1
    assert found(new) == pytest.approx(pay(reward, new), abs=0.1)


@pytest.mark.parametrize(("kind", "knot"), [(Kind.SQUARE, 0.0), (Kind.DISTANCE, 0.0), (Kind.DISTANCE, 1.3)])
def test_slopes_match_finite_differences(kind, knot):
    rng = np.random.default_rng(0)
    values, term = (
        rng.normal(size=(30, 4)) * [1, 1, 1, 0],
        Term(kind, np.array([[0, 1], [2, NONE]]), rng.normal(size=(2, 3)), knot),
    )
    free = term.freedom(Tier.LOOSE)
    differences = [(term.moved(1e-7 * each, free)(values) - term(values)) / 1e-7 for each in np.eye(free.sum())]
    assert free.sum() == 4 + (knot > 0)
    assert term.slopes(values, free) == pytest.approx(np.transpose(differences), abs=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_degenerate_steps_give_a_finite_formula_that_is_no_worse_than_the_mean(seed):
    rng = np.random.default_rng(seed)
    seen = draw(rng, 300)
    kinds = [
        seen,
        seen * 0,
        seen > 2,
        seen[:, :1] + 1e-7 * seen,
        np.exp(4 * seen).clip(max=3e6),
        seen[np.arange(300) // 100],
    ]
    seen = np.choose(rng.integers(len(kinds), size=seen.shape[1]) * (seed > 0) + (seed == 0), kinds).astype(float)
    rewards = [rng.normal(size=300), 1.0 * (np.arange(300) == 7), np.arange(300.0) // 100][seed % 3]
    _, found = fit(seen, rewards)
    assert np.square(found(seen) - rewards).mean() <= 1.05 * np.square(rewards).mean()


@pytest.mark.parametrize("seed", range(6))
def test_the_rounding_of_a_clock_is_no_variable(seed):
    rng = np.random.default_rng(seed)
    seen, hour = draw(rng, 480), np.arange(480) % 24
    seen[:, 0], seen[:, SENSORS] = np.float32((hour + 1) / 24), np.float32(hour / 24)
    tariff = 1e5 * (seen[:, 0] - seen[:, SENSORS] - 1 / 24)  # which only the rounding explains
    _, found = fit(seen, -abs(seen[:, 1] - seen[:, 2]) + tariff)
    dreamt = seen + 1e-3 * (np.arange(seen.shape[1]) == 0)
    assert abs(found(dreamt) - found(seen)).mean() < 0.01


def test_fragility_is_the_effect_of_an_error_of_a_hundredth_of_a_change():
    values = np.tile([2.0, 0, 0], (4000, 1))
    sample = Sample(values, np.zeros(4000), np.ones(4000), np.ones(3), np.zeros(3), sensors=1, actions=0)
    assert Formula([], np.zeros(0), np.array([50.0, -50, 0])).fragility(sample) == pytest.approx(1, rel=0.05)
