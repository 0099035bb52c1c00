"""Replay finds room in memory or on disk, or refuses."""

import errno
import gc
import os
import re
import resource
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from sb3_dreamer import Dreamer, DreamerError
from sb3_dreamer.replay import placement, room
from tests.helpers import rows, same, tiny, weights
from tests.replay.test_buffer import Filler
from tests.tasks import AnySpaces, PixelCorridor

PICTURES = AnySpaces(spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(2))


@pytest.fixture
def machine(monkeypatch):
    def shrink(memory, disk):
        monkeypatch.setattr(placement, "available_memory", lambda: memory)
        monkeypatch.setattr(placement, "available_disk", lambda folder: disk)

    return shrink


def files_mapped_in(folder):
    return {mapping.path for mapping in psutil.Process().memory_maps() if mapping.path.startswith(str(folder))}


def test_training_from_disk_is_training_from_memory_and_leaves_nothing_behind(tmp_path):
    options = {"storage": "disk", "folder": tmp_path / "made on demand"}
    first, second = (tiny(env=PixelCorridor(), buffer_size=25, replay_buffer_kwargs=options) for _ in range(2))
    second.set_random_seed(1)
    first.learn(20)
    second.learn(20)
    first.learn(20, reset_num_timesteps=False)
    assert len(files_mapped_in(tmp_path)) >= 1
    assert same(weights(first), weights(tiny(env=PixelCorridor(), buffer_size=25).learn(40)))
    del first, second
    gc.collect()
    assert (files_mapped_in(tmp_path), list(options["folder"].iterdir())) == (set(), [])


def test_a_buffer_too_large_for_memory_moves_to_disk_says_so_and_keeps_its_size(machine, tmp_path):
    machine(memory=10**9, disk=10**10)
    with pytest.warns(UserWarning, match=f"needs 2.5 GB for 200,000 rows.*on disk in {tmp_path}"):
        model = tiny(env=PICTURES, buffer_size=200_000, replay_buffer_kwargs={"folder": tmp_path})
    assert (model.replay_buffer.streams.on_disk, model.replay_buffer.streams.capacity) == (True, 200_000)


@pytest.mark.parametrize("storage", ["auto", "memory", "disk"])
def test_a_buffer_that_fits_nowhere_is_refused_with_a_size_that_does(storage):
    options = {"storage": storage}
    with pytest.raises(DreamerError, match=r"Replay needs .* GB for 10,000,000,000,000 rows") as caught:
        tiny(env=PICTURES, buffer_size=10**13, replay_buffer_kwargs=options)
    size = int(re.search(r"buffer_size=(\d+)", str(caught.value))[1])
    with warnings.catch_warnings(action="ignore"):
        assert tiny(env=PICTURES, buffer_size=size, replay_buffer_kwargs=options).learn(3).replay_buffer.size() == 4
    with pytest.raises(DreamerError, match="Replay needs"):
        tiny(env=PICTURES, buffer_size=2 * size, replay_buffer_kwargs=options)


def test_a_presets_buffer_needs_room_only_for_the_run_and_a_loaded_agent_none_to_predict(machine, tmp_path):
    tiny(env=PICTURES, buffer_size=10_000).save(tmp_path / "agent")
    machine(memory=10**7, disk=0)
    Dreamer.load(tmp_path / "agent").predict(PICTURES.observation_space.sample())
    model = tiny(env=PICTURES).learn(5)
    with pytest.raises(DreamerError, match="Replay needs"):
        model.learn(1000)
    assert model.num_timesteps == 5


def test_rows_that_outgrow_memory_move_to_disk_whole(machine, tmp_path):
    machine(memory=3000, disk=10**9)
    filler = Filler([[7], [1]], 400, batch_length=5, latent_size=4, folder=tmp_path)
    assert not filler.step(10).streams.on_disk
    with pytest.warns(UserWarning, match="on disk"):
        filler.step(40)
    assert filler.buffer.streams.on_disk
    filler.check(filler.buffer.sample(500))
    filler.check(filler.step(300).sample(500))
    assert filler.buffer.size() == 400


def test_a_disk_that_fills_up_is_an_error_and_the_rows_stay(monkeypatch):
    monkeypatch.setattr("sb3_dreamer.replay.storage._CHUNK_BYTES", 100_000)
    model = tiny(env=PICTURES, train_ratio=0, replay_buffer_kwargs={"storage": "disk"}).learn(1)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(DreamerError, match="No space left on device"):
        model.learn(100, reset_num_timesteps=False)
    assert (~rows(model)["is_first"]).sum() == model.num_timesteps


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "sys/fs/cgroup/job/step/memory.max": "max\n",
                "sys/fs/cgroup/job/step/memory.current": "1\n",
                "sys/fs/cgroup/job/memory.max": "9000\n",
                "sys/fs/cgroup/job/memory.current": "5000\n",
                "sys/fs/cgroup/job/memory.stat": "anon 4700\nactive_file 100\ninactive_file 200\n",
            },
            4300,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "8000\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000\n",
                "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 50\n",
            },
            5050,
        ),
    ],
)
def test_a_containers_limit_counts(files, expected, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert room.available_memory(tmp_path) == expected


def test_a_limit_on_address_space_holds_for_mapped_files_too():
    gc.collect()  # earlier agents still map their buffers
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2 * 10**9, limits[1]))
    try:
        with pytest.raises(DreamerError, match=r"needs 2\.6 GB.*Set buffer_size="):
            tiny(env=PICTURES, buffer_size=210_000)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.skipif(not room.is_in_memory(Path("/dev/shm")), reason="needs a file system in memory")
def test_a_temporary_folder_in_memory_is_not_taken_for_a_disk(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    assert room.temporary_disk_folder() == Path("/var/tmp")


def test_without_posix_fallocate_space_is_taken_by_writing_and_no_row_is_overwritten(monkeypatch):
    monkeypatch.delattr(os, "posix_fallocate")  # as on macOS
    filler = Filler([[7], [300]], 400, batch_length=5, latent_size=4, storage="disk")
    filler.buffer.streams.reserve(200)
    filler.buffer.streams.chunk_rows = 10
    filler.check(filler.step(300).sample(500))

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(DreamerError, match="No space left on device"):
        Filler([[7]], 400, batch_length=5, storage="disk").step(1)
