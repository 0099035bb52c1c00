"""A save that fails leaves the earlier file whole, and a bad file leaves the agent usable."""

import errno
import itertools
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import zipfile
from contextlib import nullcontext

import numpy as np
import pytest
from stable_baselines3 import PPO

from sb3_dreamer import Dreamer, DreamerError
from sb3_dreamer.files import atomic
from sb3_dreamer.files.atomic import replacing
from sb3_dreamer.files.migrations import AGENT_FORMAT
from tests.helpers import same, tiny, weights

SAVES = {
    "agent": lambda model, path: model.save(path),
    "replay": lambda model, path: model.save_replay_buffer(path),
    "policy": lambda model, path: model.policy.save(path),
}

KILLED_WHILE_WRITING = """
import os, resource, signal, sys
from tests.files.test_safe_files import SAVES, tiny

model = tiny().learn(30)
for kind, save in SAVES.items():
    if not (child := os.fork()):
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # kills in the middle of the write that passes the limit
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        save(model, f"{sys.argv[1]}/{kind}.file")
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ
"""


@pytest.fixture(scope="module")
def model():
    return tiny().learn(20)


def test_a_kill_in_the_middle_of_a_save_leaves_the_earlier_file(model, tmp_path):
    for kind, save in SAVES.items():
        save(model, tmp_path / f"{kind}.file")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path], check=True, timeout=300)
    assert {path: path.read_bytes() for path in before} == before

    leftovers = set(tmp_path.iterdir()) - set(before)
    assert len(leftovers) == 3
    for path in leftovers:
        os.utime(path, (0, 0))
    for kind, save in SAVES.items():
        save(model, tmp_path / f"{kind}.file")
    assert set(tmp_path.iterdir()) == set(before)


@pytest.mark.parametrize("kind", SAVES)
def test_a_disk_that_takes_no_more_leaves_the_earlier_file(kind, model, tmp_path):
    (path := tmp_path / "saved.file").write_bytes(b"earlier")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"saved\.file") as caught:
            SAVES[kind](model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.errno == errno.EFBIG
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"earlier")


def test_an_unpicklable_attribute_leaves_the_earlier_file(tmp_path):
    model = tiny()
    model.save(tmp_path / "agent")
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        model.save(tmp_path / "agent")
    assert [path.name for path in tmp_path.iterdir()] == ["agent.zip"]
    assert same(weights(Dreamer.load(tmp_path / "agent")), weights(model))


@pytest.mark.parametrize("refusals", [2, 3])
def test_a_file_that_a_reader_holds_as_on_windows_is_waited_for_or_left_whole(refusals, tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("old")
    replace, attempts = os.replace, itertools.count()

    def replace_once_closed(source, target):
        if next(attempts) < refusals:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_once_closed)
    monkeypatch.setattr(atomic, "_PAUSES_FOR_READERS", (0, 0))
    with pytest.raises(PermissionError) if refusals == 3 else nullcontext(), atomic.replacing(path) as file:
        file.write(b"new")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old" if refusals == 3 else "new"]


def test_a_save_keeps_links_and_permissions_and_makes_folders(tmp_path):
    (real := tmp_path / "real [1].zip").touch(0o600)
    (link := tmp_path / "link.zip").symlink_to(real)
    for path in (link, tmp_path / "new" / "folders" / ("é" * 120)):
        with replacing(path, "zip") as file:
            file.write(b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, b"new", 0o600)
    assert (tmp_path / "new" / "folders" / ("é" * 120 + ".zip")).read_bytes() == b"new"


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    data = json.loads(members["data"])
    change(data)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"data": json.dumps(data)}).items():
            archive.writestr(name, content)


def flip_a_weight(path, _):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path, _: path.write_bytes(b""), "it is empty"),
        (lambda path, _: path.write_bytes(path.read_bytes()[:5000]), "cut short"),
        (lambda path, _: path.write_bytes(path.read_bytes()[:-30]), "cut short"),
        (lambda path, _: path.write_bytes(pickle.dumps({})), "is a pickle"),
        (flip_a_weight, "is damaged"),
        (lambda path, _: path.write_text("hello"), "no zip archive"),
        (lambda path, _: PPO("MlpPolicy", "CartPole-v1").save(path), "no Dreamer"),
        (lambda path, _: rewritten(path, lambda data: data.update(_format_version=AGENT_FORMAT + 1)), "newer release"),
        (lambda path, _: rewritten(path, lambda data: data["policy_kwargs"].update(width=60_000)), "larger networks"),
        (lambda path, _: rewritten(path, lambda data: data["policy_kwargs"].update(width=10**12)), "at most 65536"),
    ],
)
def test_a_bad_agent_file_is_named_with_its_cause_and_changes_nothing(spoil, cause, model, tmp_path):
    model.save(path := tmp_path / "agent.zip")
    spoil(path, model)
    before = weights(model)
    for read in (Dreamer.load, model.set_parameters):
        with pytest.raises(DreamerError, match=rf"agent\.zip .*{cause}"):
            read(path)
    assert same(weights(model), before)


def test_parameters_that_fit_only_in_part_change_nothing(model, tmp_path):
    other = tiny(seed=1, policy_kwargs={"critic_layers": 1})
    other.save(tmp_path / "other")
    before = weights(model)
    with pytest.raises(DreamerError, match="other is for other networks"):
        model.set_parameters(str(tmp_path / "other"))
    with pytest.raises(RuntimeError, match="Missing key"):
        model.set_parameters(other.get_parameters())
    assert same(weights(model), before)
    assert np.isfinite(model.predict(np.ones(4))[0]).all()
