"""Training prefers some sequences, but never for what happens within them."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from sb3_dreamer.learning.focus import near_windows, promising_windows
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from tests.helpers import tiny
from tests.tasks import AnySpaces

SPACE = Box(-1, 1, (1,))


def filled(rewards, batch_length=1, n_envs=1, size=9000, **options):
    """Give a replay whose rewards are drawn from ``rewards``. Each latent holds its stream and its row."""
    replay = SequenceReplayBuffer(size, SPACE, SPACE, "cpu", n_envs, batch_length=batch_length, **options)
    replay.rng, zero = np.random.default_rng(0), np.zeros((n_envs, 1))
    for row, reward in enumerate(replay.rng.choice(rewards, (4000, n_envs))):
        latent = np.column_stack([np.arange(n_envs), np.full(n_envs, row)])
        replay.add(zero, zero, zero, reward, np.zeros(n_envs, bool), [{}] * n_envs, latent)
    return replay


def shares(replay, windows, rewards, offset):
    found = replay.streams.read("reward", windows.streams, np.maximum(windows.rows[0] + offset, 0))
    return [np.mean(found == reward) for reward in rewards]


def test_a_window_is_preferred_for_a_low_cost_before_it():
    replay = filled(rewards := [3, -5, -10, -1e4], online_queue=False)
    windows = near_windows(replay, 2000, lambda reward: reward)
    assert shares(replay, windows, rewards, -1) == pytest.approx([4 / 9, 4 / 9, 1 / 9, 0], abs=0.03)
    assert shares(replay, windows, rewards, 0) == pytest.approx([0.25] * 4, abs=0.04)


@pytest.mark.parametrize(("fraction", "expected"), [(0.5, 1 / 2 + 1 / 12), (1, 1)])
def test_a_fraction_of_the_windows_start_from_the_best_states(fraction, expected):
    replay = filled([0], batch_length=3, n_envs=2, size=3000, latent_size=2)
    streams, rows = promising_windows(replay, 2000, fraction, lambda z: z[:, 0] * (z[:, 1] % 3 == 0))
    assert np.mean((streams == 1) & ((rows[0] - 1) % 3 == 0)) == pytest.approx(expected, abs=0.03)
    assert rows.min() > replay.streams.oldest[0] > 0


def test_the_online_queue_loses_no_window_and_keeps_its_waiting_rows_unseen():
    replay = filled([0], batch_length=699, online_queue=True, latent_size=2)
    first, second = (promising_windows(replay, 4, 1, lambda z: z[:, 1]).rows for _ in range(2))
    assert [*first[0], second[0, 0]] == [1, 701, 1401, 2101, 2801]
    assert 3000 < second[-1, 1:].min() <= second.max() < 3500


def test_new_rows_are_trained_on_once_however_costly():
    replay = filled([0, -1e4], batch_length=99, online_queue=True)
    assert near_windows(replay, 30, lambda reward: reward).rows[0].tolist() == [*range(0, 30 * 99, 99)]


def test_a_users_sampler_also_gives_the_candidates():
    def first_hundred(contents, length, count, rng):
        return np.zeros(count, np.int64), rng.integers(100, size=count)

    rows = promising_windows(filled([0], latent_size=2, sampler=first_hundred), 8, 1, lambda z: z[:, 1]).rows
    assert 80 < rows.min() <= rows.max() <= 100


@pytest.mark.parametrize(
    ("terminates", "has_latents", "is_preferred"), [(False, True, True), (True, True, False), (False, False, False)]
)
def test_an_agent_prefers_the_states_that_pay_unless_it_has_to_survive(
    terminates, has_latents, is_preferred, monkeypatch
):
    options = dict(online_queue=False, store_latents=has_latents)
    networks = dict(watch_deadline=False)  # these places count down like a clock
    model = tiny(
        env=AnySpaces(SPACE, SPACE), promising_fraction=1, replay_buffer_kwargs=options, policy_kwargs=networks
    )
    for length in (9, 12) * 10:
        places = np.linspace(-1, 1, length + 1, dtype=np.float32)[:, None]
        ended = np.arange(1, length + 1) == length
        ends = dict(terminations=ended & terminates, truncations=ended & (not terminates))
        model.add_episodes(dict(observations=places, actions=places[1:], rewards=places[1:, 0], **ends))
    model.learn_offline(100)
    replay, starts = model.replay_buffer, []
    read = replay.read

    def watched(windows, *arguments):
        starts.extend(replay.streams.read("observation0", windows.streams, np.maximum(windows.rows[0] - 1, 0)))
        return read(windows, *arguments)

    monkeypatch.setattr(replay, "read", watched)
    model.train(20)
    assert np.mean(starts) == pytest.approx(0.8 if is_preferred else 0, abs=0.2)
