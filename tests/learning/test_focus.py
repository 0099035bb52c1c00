"""Training prefers some sequences, but never for the rewards within them."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from sb3_dreamer.learning.focus import near_windows, rewarding_windows
from sb3_dreamer.replay.buffer import SequenceReplayBuffer
from tests.helpers import tiny
from tests.tasks import AnySpaces

SPACE = Box(-1, 1, (1,))


def filled(rewards, episode_length=10**6, batch_length=1, **options):
    """Give a replay whose rewards are drawn from ``rewards``, each step anew."""
    replay = SequenceReplayBuffer(9000, SPACE, SPACE, "cpu", batch_length=batch_length, **options)
    replay.rng, zero = np.random.default_rng(0), np.zeros((1, 1))
    for step, reward in enumerate(replay.rng.choice(rewards, 4000), 1):
        replay.add(zero, zero, zero, np.array([reward]), np.array([step % episode_length == 0]), [{}])
    return replay


def shares(replay, windows, rewards, offset):
    found = replay.streams.read("reward", windows.streams, windows.rows[0] + offset)
    return [np.mean(found == reward) for reward in rewards]


def test_a_window_is_preferred_for_a_low_cost_before_it():
    replay = filled(rewards := [3, -5, -10, -1e4])
    windows = near_windows(replay, 2000, lambda reward: reward)
    assert shares(replay, windows, rewards, -1) == pytest.approx([4 / 9, 4 / 9, 1 / 9, 0], abs=0.03)
    assert shares(replay, windows, rewards, 0) == pytest.approx([0.25] * 4, abs=0.04)


@pytest.mark.parametrize("latent_size", [0, 2])
@pytest.mark.parametrize(("fraction", "of_the_best"), [(0.5, 5 / 8), (1, 1)])
def test_a_fraction_of_the_windows_follow_the_highest_reward(fraction, of_the_best, latent_size):
    replay = filled(rewards := [7, 2, 1, -3], latent_size=latent_size)
    windows = rewarding_windows(replay, 2000, fraction)
    assert shares(replay, windows, rewards, -1) == pytest.approx([of_the_best, *[(1 - of_the_best) / 3] * 3], abs=0.03)
    assert shares(replay, windows, rewards, 0) == pytest.approx([0.25] * 4, abs=0.04)


def test_a_shift_of_the_rewards_changes_no_choice():
    below, above = (rewarding_windows(filled(np.arange(4) + shift, 5), 100, 0.5) for shift in (-10, 10))
    assert below.rows.tolist() == above.rows.tolist()


def test_every_window_of_the_online_queue_is_still_served():
    replay = filled([0, 1], batch_length=400, online_queue=True)
    starts = [rewarding_windows(replay, 6, 1).rows[0].tolist() for _ in range(2)]
    assert starts[0] + starts[1][:4] == list(range(0, 4000, 400))
    assert replay.streams.read("reward", 0, np.array(starts[1][4:]) - 1).tolist() == [1, 1]


@pytest.mark.parametrize("terminates", [False, True])
def test_an_agent_prefers_high_rewards_unless_it_has_to_survive(terminates, monkeypatch):
    model = tiny(env=AnySpaces(SPACE, SPACE), promising_fraction=1, replay_buffer_kwargs=dict(online_queue=False))
    for length in (9, 12) * 10:
        zeros, ended = np.zeros((length + 1, 1), np.float32), np.arange(1, length + 1) == length
        ends = dict(terminations=ended & terminates, truncations=ended & (not terminates))
        model.add_episodes(dict(observations=zeros, actions=zeros[1:], rewards=np.arange(length) % 3, **ends))
    model.learn_offline(1)
    replay, before = model.replay_buffer, []
    read = replay.read

    def watched(windows, *arguments):
        before.extend(replay.streams.read("reward", windows.streams, windows.rows[0] - 1))
        return read(windows, *arguments)

    monkeypatch.setattr(replay, "read", watched)
    model.train(20)
    assert np.mean(before) == (pytest.approx(0.9, abs=0.4) if terminates else 2)
