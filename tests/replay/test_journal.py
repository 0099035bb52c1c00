import json

import numpy as np
import pytest
import torch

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


@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_a_damaged_file_costs_only_its_own_rows(harm, tmp_path):
    filler, journal = Filler([[50]], 100, batch_length=4), Journal(tmp_path)
    index = [journal.save(filler.step(9)) for _ in range(3)][-1]  # rows 0 to 9, 10 to 18, and 19 to 27
    content = bytearray((file := tmp_path / index["rows"][1]["file"]).read_bytes())
    content[content.index(b"reward.npy") + 170] ^= 1
    file.unlink() if harm == "remove" else file.write_bytes(content if harm == "flip" else content[:100])
    restored, journal = Filler([[50]], 100, batch_length=4).buffer, Journal(tmp_path)
    with pytest.warns(UserWarning, match=rf"without 9 of its rows.*{file.name} is"):
        journal.load(restored, index)
    np.testing.assert_equal(
        held(restored)["observation0"], np.delete(held(filler.buffer)["observation0"], range(10, 19), 0)
    )
    assert [np.flatnonzero(held(restored)[flag]).tolist() for flag in ("is_first", "is_last")] == [[0, 10], [9, 18]]
    journal.prune([index := journal.save(restored)])
    Journal(tmp_path).load(again := Filler([[50]], 100, batch_length=4).buffer, index)
    np.testing.assert_equal(held(again), held(restored))
    assert file.with_suffix(".damaged").exists() == (harm != "remove")
