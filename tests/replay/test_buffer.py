import io
import pickle

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dreamer import DreamerError, SequenceReplayBuffer
from sb3_dreamer.replay.buffer import Windows
from sb3_dreamer.replay.journal import Journal
from sb3_dreamer.replay.schema import Column
from tests.tasks import Echo


class Filler:
    """Fills a buffer from Echo envs as SB3 would. A row's latent is a copy of its observation."""

    def __init__(self, lengths, buffer_size, discrete=False, seed=0, **options):
        self.lengths = lengths
        self.env = DummyVecEnv([lambda i=i: Echo(i, lengths[i], discrete) for i in range(len(lengths))])
        self.buffer = SequenceReplayBuffer(
            buffer_size, self.env.observation_space, self.env.action_space, "cpu", len(lengths), **options
        )
        self.buffer.rng = np.random.default_rng(seed)
        self.env.action_space.seed(seed)
        self.discrete, self.observation = discrete, self.env.reset()

    def step(self, count):
        for _ in range(count):
            action = np.array([self.env.action_space.sample() for _ in self.lengths])
            new, reward, done, infos = self.env.step(action)
            final = np.array([info.get("terminal_observation", row) for info, row in zip(infos, new, strict=True)])
            stored = action if self.discrete else action / 2
            self.buffer.add(self.observation, final, stored, reward, done, infos, self.observation)
            self.observation = new
        return self.buffer

    def check(self, batch):
        env, episode, step, echoed = batch.observation["vector"].unbind(-1)
        length = torch.tensor(
            [
                [self.lengths[int(e)][int(n) % len(self.lengths[int(e)])] for e, n in zip(*row, strict=True)]
                for row in zip(env, episode, strict=True)
            ]
        )
        assert (env == env[0]).all()
        assert torch.equal(batch.is_first, step == 0)
        assert torch.equal(batch.is_last, step == length)
        assert torch.equal(batch.is_terminal, batch.is_last & (episode % 2 == 1))
        assert torch.equal(episode[1:], episode[:-1] + batch.is_last[:-1])
        assert torch.equal(step[1:], (step[:-1] + 1) * ~batch.is_last[:-1])
        assert torch.equal(batch.reward, echoed)
        action = (
            (echoed.unsqueeze(-1) == torch.tensor([1, 2, 3])).float() if self.discrete else echoed.unsqueeze(-1) / 2
        )
        assert torch.equal(batch.action, action)
        if batch.context is not None:
            previous = torch.stack([env[0], episode[0], step[0] - 1], -1)
            assert torch.equal(batch.context[~batch.is_first[0], :3], previous[~batch.is_first[0]])


@pytest.mark.parametrize("seed", range(40))
def test_every_window_is_a_true_stretch_of_one_env(seed):
    rng = np.random.default_rng(seed)
    n_envs, length = int(rng.integers(1, 5)), int(rng.integers(2, 12))
    lengths = [rng.choice([1, 1, 2, 3, 7, 30, 10**6], 5).tolist() for _ in range(n_envs)]
    filler = Filler(
        lengths,
        int(rng.integers(n_envs * (length + 1), n_envs * 60)),
        discrete=rng.random() < 0.5,
        seed=seed,
        batch_length=length,
        online_queue=rng.random() < 0.5,
        latent_size=int(rng.choice([0, 4])),
    )
    buffer = filler.step(length)
    for _ in range(15):
        batch = buffer.sample(12)
        assert batch.reward.shape == (length, 12)
        assert buffer.size() <= buffer.buffer_size
        filler.check(batch)
        filler.step(rng.integers(1, 15))


def starts(batch):
    return [tuple(row) for row in batch.observation["vector"][0, :, :3].int().tolist()]


def test_sampling_is_uniform_over_all_windows_that_remain():
    buffer = Filler([[10**6], [1]], 24, batch_length=4).step(9)  # 10 rows, and the last 12 of 18
    windows, counts = np.unique(starts(buffer.sample(16_000)), axis=0, return_counts=True)
    expected = [[0, 0, step] for step in range(7)] + [[1, row // 2, row % 2] for row in range(6, 15)]
    assert windows.tolist() == expected
    assert counts == pytest.approx(np.full(16, 1000), rel=0.12)


def test_the_online_queue_serves_each_new_window_once_and_oldest_first():
    filler = Filler([[10**6]], 1000, batch_length=4, online_queue=True, latent_size=4)
    buffer = filler.step(101)
    assert starts(buffer.sample(15)) + starts(buffer.sample(9))[:5] == [(0, 0, step) for step in range(1, 100, 5)]
    filler.step(3)
    assert starts(buffer.sample(1)) == [(0, 0, 101)]
    assert len({starts(buffer.sample(1))[0] for _ in range(10)}) > 5


def test_refreshed_latents_land_on_their_own_rows_but_never_in_reused_slots():
    filler = Filler([[10**6]], 10, batch_length=4, online_queue=True, latent_size=4)
    buffer = filler.step(9)
    windows = buffer.choose(1)  # rows 1 to 4
    latents = -buffer.read(windows).observation["vector"]
    latents[3, 0, 0] = float("nan")
    filler.step(2)  # rows 10 and 11 evict rows 0 and 1
    buffer.refresh_latents(windows, latents)
    assert buffer.streams.read("latent", 0, np.arange(2, 12))[:, 2].tolist() == [-2, -3, 4, 5, 6, 7, 8, 9, 10, 0]


def test_a_cut_episode_ends_without_terminating():
    filler = Filler([[10**6]], 100, batch_length=5)
    filler.step(2).end_episodes()
    filler.observation = filler.env.reset()
    batch = filler.step(1).sample(1)
    assert batch.is_first.flatten().tolist() == [1, 0, 0, 1, 0]
    assert batch.is_last.flatten().tolist() == [0, 0, 1, 0, 0]
    assert not batch.is_terminal.any()


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_rows_survive_as_the_storage_fills_and_wraps(storage):
    filler = Filler([[7], [300]], 900, batch_length=20, latent_size=4, storage=storage)
    filler.buffer.streams.chunk_rows = 100
    for _ in range(8):
        filler.check(filler.step(100).sample(50))
    assert filler.buffer.full
    assert filler.buffer.size() == 900


def test_images_are_stored_once_as_bytes_and_memory_grows_with_use():
    space, before = spaces.Box(0, 255, (3, 64, 64), np.uint8), psutil.Process().memory_info().rss
    buffer = SequenceReplayBuffer(10**9, space, spaces.Discrete(2), "cpu", batch_length=2)
    assert len(pickle.dumps(buffer)) < 200_000
    image = space.sample()[None]
    buffer.add(image, image, np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    assert psutil.Process().memory_info().rss - before < 50e6
    assert buffer.streams.row_bytes < 1.01 * image.nbytes
    assert torch.equal(buffer.sample(1).observation["image0"][0], torch.from_numpy(image).permute(0, 2, 3, 1))


def test_sampling_too_early_says_so():
    with pytest.raises(DreamerError, match="no sequence of 4 rows"):
        Filler([[5]], 100, batch_length=4).step(2).sample(1)


MASK = {"mask": Column((2,), np.dtype(bool), default=True), "priority": Column((), np.dtype(float), 1.0, editable=True)}


def test_an_extra_column_has_its_default_until_it_is_given_and_in_files_that_lack_it():
    Filler([[10**6]], 100, batch_length=3).step(2).save(older := io.BytesIO())
    buffer = Filler([[10**6]], 100, batch_length=5, extra_columns=MASK).buffer
    buffer.load(older)
    for extras in ({"mask": np.array([[True, False]])}, {}):
        buffer.add(np.zeros((1, 4)), np.zeros((1, 4)), np.zeros(1), np.zeros(1), np.zeros(1), [{}], **extras)
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert each.sample(1).extras["mask"][:, 0, 1].tolist() == [True, True, False, True, True]


def test_a_sampler_can_read_a_column_that_is_written_back_and_checkpointed(tmp_path):
    def greediest(contents, length, count, rng):
        priorities = contents.streams.read("priority", 0, np.arange(contents.streams.written[0] - length + 1))
        return np.zeros(count, int), np.full(count, priorities.argmax())

    def make():
        return Filler([[10**6]], 100, batch_length=2, extra_columns=MASK, sampler=greediest)

    buffer, journal, resumed = make().step(9), Journal(tmp_path), make().buffer
    journal.save(buffer)
    buffer.write_back("priority", Windows(np.zeros(1, int), np.array([[5], [6]])), np.array([[2.0], [7.0]]))
    journal.load(resumed, journal.save(buffer))
    assert starts(buffer.sample(1)) == starts(resumed.sample(1)) == [(0, 0, 6)]


def test_a_first_row_has_no_action_even_where_zero_is_one():
    buffer = SequenceReplayBuffer(10, spaces.Discrete(2), spaces.Discrete(2), "cpu", batch_length=2)
    buffer.add(*np.zeros((5, 1), int), [{}])
    assert buffer.sample(1).action[:, 0].tolist() == [[0, 0], [1, 0]]


def test_a_saved_queue_goes_on_where_it_was_though_rows_were_evicted():
    filler, other = (Filler([[10**6]], 20, batch_length=4, online_queue=True) for _ in range(2))
    assert starts(filler.step(29).sample(2)) == [(0, 0, 10), (0, 0, 14)]
    filler.buffer.save(file := io.BytesIO())
    other.buffer.load(file)
    assert starts(other.buffer.sample(2)) == [(0, 0, 18), (0, 0, 22)]


def test_the_stamp_lasts_until_a_step_is_added_or_an_episode_is_cut():
    filler, stamps = Filler([[10**6]], 20, batch_length=4), []
    for change in (lambda: filler.step(4), lambda: filler.buffer.sample(1), filler.buffer.end_episodes):
        change()
        stamps.append(filler.buffer.contents.stamp)
    assert (stamps[0] == stamps[1], stamps[1] == stamps[2]) == (True, False)


def test_a_short_run_maps_no_more_than_twice_its_rows():
    streams = Filler([[10**6]], 10**6, batch_length=4).step(44).streams
    assert len(streams._block.bytes) < 2 * 45 * streams.row_bytes + 1000
