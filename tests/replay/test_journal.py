import json

import numpy as np
import pytest
import torch

from sb3_dreamer import DreamerError
from sb3_dreamer.replay.journal import Journal
from tests.replay.test_buffer import Filler


def held(buffer):
    streams = buffer.streams
    walk = list(streams.chunks(streams.oldest, streams.written))
    return {name: np.concatenate([streams.read(name, *rows) for rows in walk]) for name in streams.layout}


def train(buffer, rng):
    windows = buffer.choose(2)
    buffer.refresh_latents(windows, torch.from_numpy(rng.random((*windows.rows.shape, 4), np.float32)))


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("seed", range(10))
def test_each_save_restores_every_row_through_wraps_edits_pruning_and_restarts(seed, tmp_path):
    rng = np.random.default_rng(seed)
    arguments = dict(lengths=[[1], [3, 50]], buffer_size=int(rng.integers(20, 150)), seed=seed)
    arguments |= dict(batch_length=4, latent_size=4, online_queue=True)
    filler, journal, kept = Filler(**arguments), Journal(tmp_path), []
    filler.step(5)
    for _ in range(12):
        buffer = filler.step(rng.choice([0, 1, 5, 60]))
        for _ in range(rng.integers(8)):
            train(buffer, rng)
        if rng.random() < 0.3:
            buffer.end_episodes()
        kept = [*kept[-1:], (json.loads(json.dumps(journal.save(buffer))), held(buffer))]
        journal.prune(index for index, _ in kept)
        for index, expected in kept:
            restored, reader = Filler(**arguments).buffer, Journal(tmp_path)
            reader.load(restored, index)
            np.testing.assert_equal(held(restored), expected)
        np.testing.assert_equal(restored.contents[1:], buffer.contents[1:])
        if rng.random() < 0.3:
            filler.buffer, journal, restored.rng = restored, reader, buffer.rng


def test_a_save_writes_what_is_new_and_the_folder_does_not_grow_once_the_buffer_is_full(tmp_path):
    rng = np.random.default_rng(0)
    filler, journal = Filler([[10**6]], 3000, batch_length=50, latent_size=4), Journal(tmp_path)
    journal.save(filler.step(3000))
    whole = size(tmp_path)
    journal.save(filler.step(30))
    assert size(tmp_path) - whole < 0.01 * whole + 4000  # a file has about 2 kB of headers
    for _ in range(30):
        for _ in range(10):
            train(filler.step(30), rng)
        journal.prune([journal.save(filler.buffer)])
        assert size(tmp_path) < 3 * whole


def test_a_missing_file_is_named(tmp_path):
    buffer = Filler([[5]], 100, batch_length=4).step(9)
    index = Journal(tmp_path).save(buffer)
    next(tmp_path.iterdir()).unlink()
    with pytest.raises(DreamerError, match=r"rows-\w+\.npz is missing"):
        Journal(tmp_path).load(buffer, index)
    assert buffer.size() == 11
