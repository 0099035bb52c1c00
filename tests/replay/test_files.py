import io
import json
import zipfile

import numpy as np
import pytest
from gymnasium import wrappers
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dreamer import DreamerError
from tests.helpers import rows, tiny
from tests.tasks import Echo


def two_envs():
    return DummyVecEnv([lambda: Echo(0, [3]), lambda: Echo(1, [50])])


@pytest.fixture
def saved(tmp_path):
    model = tiny(env=two_envs(), buffer_size=60).learn(52)
    model.save_replay_buffer(tmp_path / "replay")
    return model, tmp_path / "replay.pkl"


@pytest.mark.parametrize("buffer_size", [20, 60, 10**6])
def test_all_rows_come_back_whatever_the_new_size(saved, buffer_size):
    model, path = saved
    other = tiny(env=two_envs(), buffer_size=buffer_size)
    other.load_replay_buffer(path.with_suffix(""), truncate_last_traj=False)
    for stream in (0, 1):
        np.testing.assert_equal(rows(other, stream), rows(model, stream))
    other.train(2, 4)
    assert other._n_updates == 2


def test_the_file_holds_only_filled_rows_and_opens_with_numpy_alone(saved):
    model, path = saved
    with np.load(path, allow_pickle=False) as archive:
        np.testing.assert_equal(archive["reward"], np.concatenate([rows(model, stream)["reward"] for stream in (0, 1)]))
        assert json.loads(archive["metadata.json"])["rows"] == [30, 27]


def test_loading_can_end_the_episode_that_was_under_way(saved):
    model, path = saved
    model.load_replay_buffer(path, truncate_last_traj=True)
    model.learn(2, reset_num_timesteps=False)
    stream = rows(model, 1)
    assert stream["is_last"][-3:].tolist() == [1, 0, 0]
    assert stream["is_first"][-3:].tolist() == [0, 1, 0]
    assert not stream["is_terminal"].any()


def test_a_reloaded_buffer_can_go_on_with_the_live_episode(saved):
    model, _ = saved
    file = io.BytesIO()
    model.save_replay_buffer(file)
    model.load_replay_buffer(file, truncate_last_traj=False)
    model.learn(4, reset_num_timesteps=False)
    assert rows(model, 1)["observation0"][:, 2].tolist() == list(range(29))


@pytest.mark.parametrize("preset", ["dreamer-v1", "dreamer-v3"])
def test_other_networks_can_train_on_the_same_rows(saved, preset):
    model, path = saved
    other = tiny(preset, two_envs(), policy_kwargs={"recurrent_size": 16})
    other.load_replay_buffer(path)
    np.testing.assert_equal(rows(other)["observation0"], rows(model)["observation0"])
    other.train(1)
    assert other.optimizers.applied == 1


@pytest.mark.parametrize("n_envs", [1, 2, 4])
def test_rows_are_dealt_out_to_another_number_of_envs_with_no_false_step(n_envs, tmp_path):
    def envs(count):
        return DummyVecEnv([lambda index=index: Echo(index, [7, 400]) for index in range(count)])

    model = tiny(env=envs(3), train_ratio=0, buffer_size=1500, learning_starts=10**6).learn(1560)
    model.save_replay_buffer(tmp_path / "replay")
    other = tiny(env=envs(n_envs))
    other.load_replay_buffer(tmp_path / "replay", truncate_last_traj=False)
    joined = [np.concatenate([rows(a, s)["observation0"] for s in range(a.n_envs)]) for a in (model, other)]
    np.testing.assert_equal(*joined)
    other.learn(2 * n_envs, reset_num_timesteps=False)
    for stream in (rows(other, index) for index in range(n_envs)):
        goes_on = (np.diff(stream["observation0"][:, :3], axis=0) == [0, 0, 1]).all(-1)
        assert goes_on[~stream["is_first"][1:]].all()
        np.testing.assert_equal(stream["is_last"][:-1], stream["is_first"][1:])


@pytest.mark.parametrize("env", [Echo(discrete=True), wrappers.RescaleAction(Echo(), np.float32(-1), np.float32(1))])
def test_replay_from_other_spaces_is_refused(saved, env):
    with pytest.raises(DreamerError, match=r"replay\.pkl was collected with the spaces"):
        tiny(env=env).load_replay_buffer(saved[1])


def test_damage_anywhere_is_refused_by_name_or_does_no_harm(saved):
    model, path = saved
    whole, before, rng, refused = path.read_bytes(), [rows(model, 0), rows(model, 1)], np.random.default_rng(0), 0
    for _ in range(600):
        data = bytearray(whole)
        # Half of the damage goes to the archive's index, which no checksum covers.
        start, size = rng.integers(rng.choice([0, len(data) - 600]), len(data)), rng.integers(1, 9)
        match rng.integers(4):
            case 0:
                data[start] ^= 1 << rng.integers(8)
            case 1:
                data[start : start + size] = rng.bytes(size)
            case 2:
                del data[start : start + size]
            case 3:
                del data[start:]
        path.write_bytes(data)
        try:
            model.load_replay_buffer(path, truncate_last_traj=False)
        except DreamerError as error:
            refused += str(error).startswith(f"{path} is not a whole replay file")
            assert str(path) in str(error)  # noqa: PT017
        np.testing.assert_equal([rows(model, 0), rows(model, 1)], before)
    assert refused > 450


def with_member(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in (members | {name: change(members[name])}).items():
            archive.writestr(member, content)


def with_metadata(**changes):
    return lambda path: with_member(path, "metadata.json", lambda text: json.dumps(json.loads(text) | changes))


def with_rewards(values):
    np.save(file := io.BytesIO(), values)
    return lambda path: with_member(path, "reward.npy", lambda _: file.getvalue())


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b""), "it is empty"),
        (with_metadata(rows=[10**13, 27]), "claims more rows than it holds"),
        (with_metadata(rows=[-30, 87]), "no counts"),
        (with_metadata(rows=[30, 26], queue_start=[0, 0]), r"has shape \(57, 4\)"),
        (with_metadata(queue_start=[99, 0]), "queue does not fit"),
        (with_rewards(np.full(57, np.nan, np.float32)), "holds a NaN"),
        (with_rewards(np.full(57, None)), "type object"),
    ],
)
def test_a_foreign_or_false_file_is_named_with_its_cause(saved, spoil, cause):
    model, path = saved
    spoil(path)
    with pytest.raises(DreamerError, match=rf"replay\.pkl is not a whole replay file.*{cause}"):
        model.load_replay_buffer(path)
    assert model.learn(8, reset_num_timesteps=False).replay_buffer.size() == 60


def test_a_file_from_a_newer_release_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "new.pkl", "w") as archive:
        archive.writestr("metadata.json", '{"format_version": 2}')
    with pytest.raises(DreamerError, match="newer release"):
        tiny().load_replay_buffer(tmp_path / "new.pkl")
