import io
import json
import zipfile

import numpy as np
import pytest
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


def test_loading_ends_the_episode_that_was_under_way(saved):
    model, path = saved
    model.load_replay_buffer(path)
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


@pytest.mark.parametrize(
    ("env", "message"),
    [(Echo, "from 2 env"), (lambda: DummyVecEnv([lambda: Echo(discrete=True)] * 2), "with the spaces")],
)
def test_replay_that_does_not_fit_is_refused(saved, env, message):
    with pytest.raises(DreamerError, match=message):
        tiny(env=env()).load_replay_buffer(saved[1])


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_damaged_file_is_named_and_replay_is_left_as_it_was(saved, kept):
    model, path = saved
    data, before = path.read_bytes(), rows(model)
    path.write_bytes(data[: int(kept * len(data))])
    with pytest.raises(DreamerError, match=r"replay\.pkl is not a whole replay file"):
        model.load_replay_buffer(path)
    np.testing.assert_equal(rows(model), before)


def test_a_file_from_a_newer_release_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "new.pkl", "w") as archive:
        archive.writestr("metadata.json", '{"format_version": 2}')
    with pytest.raises(DreamerError, match="newer release"):
        tiny().load_replay_buffer(tmp_path / "new.pkl")
