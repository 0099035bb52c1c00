"""Sensors that span decades, and those with stray values or glitches."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from benchmarks.known_sensors import Dosing, Dropouts
from sb3_dreamer import Dreamer
from sb3_dreamer.learning.survey.glitches import find_glitches
from sb3_dreamer.learning.survey.steps import Steps
from sb3_dreamer.learning.survey.warps import find_decades, find_strays
from sb3_dreamer.models.blocks.warp import Warp
from tests.helpers import tiny

COUNT = 2000


def fitted(*columns):
    warp, values = Warp(len(columns)), np.stack(columns, -1).astype(float)
    find_decades(warp, values, is_first_fit=True)
    find_strays(warp, warp.by_decades(torch.tensor(values)).numpy())
    return warp, torch.tensor(values)


def with_strays(values, share, stray, seed=1):
    return np.where(np.random.default_rng(seed).random(len(values)) < share, stray, values)


def wave():
    return np.sin(np.arange(COUNT) / 23)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.normal(350, 2, COUNT),
        lambda rng: rng.uniform(0, 1e6, COUNT),
        lambda rng: rng.exponential(size=COUNT),
        lambda rng: rng.poisson(3, COUNT),
        lambda rng: rng.integers(2, size=COUNT),
        lambda rng: rng.normal(size=COUNT) + 100 * rng.integers(2, size=COUNT),
        lambda rng: np.full(COUNT, 7),
        lambda rng: np.exp(-np.square(rng.uniform(0, 8, COUNT))),
        lambda rng: 1 / (1 + np.exp(rng.normal(0, 8, COUNT))),
    ],
    ids=["normal", "uniform", "exponential", "counts", "flag", "two-levels", "constant", "closeness", "belief"],
)
def test_ordinary_sensors_are_left_exactly_as_they_are(draw):
    warp, values = fitted(draw(np.random.default_rng(0)))
    assert torch.equal(warp(values), values)
    assert not warp.is_stray(values).any()


def test_each_decade_of_a_sensor_that_spans_many_gets_the_same_room():
    warp, _ = fitted(10 ** np.linspace(-8, 0, COUNT))
    decades = 10 ** torch.arange(-4.0, 1, dtype=torch.float64)[:, None]
    assert warp(decades).diff(dim=0).flatten().tolist() == pytest.approx([np.log(10)] * 4, abs=1e-3)


def test_a_target_is_judged_again_once_more_of_its_values_are_known_but_an_error_that_dies_away_is_not():
    targets, dying = np.repeat(10 ** np.linspace(0, -6, 50), 40), 10 ** np.linspace(0, -6, COUNT)
    warp, _ = fitted(np.repeat([1e-6, 2e-6, 3e-6, 4e-6, 5e-6, 1], 40), dying[:240])
    assert warp.is_stray(torch.ones(2)).tolist() == [True, False]
    values = np.stack([targets, dying], -1)
    assert find_decades(warp, values, is_first_fit=False).tolist() == [True, False]
    assert not warp.is_stray(torch.tensor(values)).any()
    assert warp(torch.tensor([[0.01, 0.01], [0.1, 0.1]])).diff(dim=0)[0].tolist() == pytest.approx([2.3, 0.09], 0.01)
    assert not find_decades(warp, values / 10, is_first_fit=False).any()


@pytest.mark.parametrize(("share", "stray"), [(0.01, 1e4), (0.05, -999), (0.7, 9999)])
def test_strays_are_drawn_in_to_just_outside_the_usual_values(share, stray):
    warp, values = fitted(with_strays(wave(), share, stray))
    warped, is_stray = warp(values), values == stray
    assert torch.equal(warp.is_stray(values), is_stray)
    assert_close(warped[~is_stray], values[~is_stray], rtol=0, atol=1e-12)
    assert 1.5 < warped[is_stray].unique().item() * np.sign(stray) < 3


def test_a_warp_can_be_undone():
    warp, values = fitted(10 ** np.linspace(-8, 0, COUNT), with_strays(with_strays(wave(), 0.02, -999), 0.02, 1e6, 2))
    assert (warp(values) != values).any(0).all()
    assert_close(warp.inverse(warp(values)), values, rtol=1e-7, atol=1e-15)


def test_a_wild_dream_of_a_logarithm_stays_near_the_range_seen():
    warp, _ = fitted(10 ** np.linspace(-8, 0, COUNT))
    assert warp.inverse(torch.tensor([[-99.0], [99]])).flatten().tolist() == pytest.approx([0, np.e], rel=1e-5)


def test_a_new_reading_that_is_nearer_to_the_usual_ones_is_no_stray():
    warp, _ = fitted(with_strays(wave(), 0.05, -999))
    assert warp.is_stray(torch.tensor([[-5.0], [-490], [-510]])).flatten().tolist() == [False, False, True]


def test_an_edge_outlasts_a_sample_without_strays_and_gives_way_to_new_usual_values():
    warp, _ = fitted(with_strays(wave(), 0.05, 999))
    assert not find_strays(warp, 10 * wave()[:, None]).any()
    assert warp.is_stray(torch.tensor([[10.0], [999]])).flatten().tolist() == [False, True]


def has_glitches(readings, reward, is_terminal=None):
    warp, values = fitted(readings)
    assert warp.is_stray(values).any()
    rows, never = np.arange(1, COUNT + 1), np.zeros(COUNT, bool)
    steps = Steps(0 * rows, rows, rows, reward, never, never if is_terminal is None else is_terminal)
    find_glitches(warp, values.numpy(), steps)
    return bool(warp.has_glitches)


def test_brief_strays_that_change_nothing_are_glitches():
    readings = with_strays(wave(), 0.05, -999)
    assert has_glitches(readings, -abs(wave()))
    assert has_glitches(readings, np.ones(COUNT), np.arange(COUNT) % 50 == 49)


@pytest.mark.parametrize("usual", [0, -1])
def test_a_pulse_may_be_a_cue_while_rewards_are_sparse(usual):
    readings = with_strays(wave(), 0.05, 999)
    assert not has_glitches(readings, np.full(COUNT, usual))
    assert not has_glitches(readings, np.where(np.arange(COUNT) % 50, usual, 1))


@pytest.mark.parametrize("delay", [0, 1, 20])
def test_spikes_that_rewards_or_endings_follow_are_no_glitches(delay):
    readings = with_strays(wave(), 0.02, 500)
    follows = np.roll(readings == 500, delay)
    assert not has_glitches(readings, wave() - 5 * follows)
    assert not has_glitches(readings, wave(), follows)


def test_strays_that_last_or_interrupt_nothing_steady_are_no_glitches():
    assert not has_glitches(np.where(np.arange(COUNT) % 100 < 8, 9999, wave()), np.cos(np.arange(COUNT)))
    assert not has_glitches(with_strays(np.random.default_rng(0).normal(size=COUNT), 0.05, 9999), wave())


def test_a_glitch_takes_the_last_sound_reading_of_its_own_episode():
    warp, _ = fitted(with_strays(wave(), 0.05, -999))
    raw = torch.tensor([-999, 0.25, -999, -999, -999, -999, 0.5]).view(7, 1, 1)
    arguments = 2 * raw, raw, torch.tensor([[0.75]]), (torch.arange(7) == 4).view(7, 1)
    assert torch.equal(warp.without_glitches(*arguments), 2 * raw)
    warp.has_glitches.fill_(1)
    assert warp.without_glitches(*arguments).flatten().tolist() == [0.75, 0.5, 0.5, 0.5, 0, 0, 1]


def test_an_agent_and_its_file_act_through_a_glitch_as_if_the_reading_had_stayed():
    trained = tiny(env=Dropouts(gym.make("Pendulum-v1")), learning_starts=600).learn(608)
    trained.save(file := io.BytesIO())
    sound = np.array([0.6, 0.8, 1.0], np.float32)
    for model in (trained, Dreamer.load(file)):
        state = model.predict(sound, deterministic=True)[1]
        stayed, glitched, moved = (
            model.predict(np.array([0.6, 0.8, speed], np.float32), state, deterministic=True)[0]
            for speed in (1, -999, -5)
        )
        assert glitched == stayed != moved


def test_an_agent_tells_small_concentrations_apart_and_gives_them_back():
    preprocessor = tiny(env=Dosing(), learning_starts=600).learn(604).policy.world_model.preprocessor
    raw = {"vector": torch.tensor([[1e-4, 1e-4], [1e-3, 1e-3]])}
    scaled = preprocessor(raw)
    assert scaled["vector"].diff(dim=0).min() > 0.3
    assert_close(preprocessor.inverse(scaled)["vector"].float(), raw["vector"], rtol=1e-4, atol=0)
