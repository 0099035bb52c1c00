import io
import sys

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dreamer import DreamerError
from sb3_dreamer.replay.journal import Journal
from tests.helpers import rows, tiny
from tests.tasks import AnySpaces, Echo, PixelCorridor, Reach

MIXED = spaces.Dict(
    {
        "a/b": spaces.Box(-1, 1, (2,), np.float64),
        "camera": spaces.Box(0, 255, (8, 10, 3), np.uint8),
        "switch": spaces.Discrete(3, start=2),
    }
)
ENVS = {
    "vector": lambda: Echo(lengths=(5, 3, 1)),
    "discrete": lambda: Echo(discrete=True),
    "image": PixelCorridor,
    "dict": lambda: AnySpaces(MIXED, spaces.MultiDiscrete([2, 3], start=[1, -1])),
    "binary": lambda: AnySpaces(spaces.MultiBinary(3), spaces.MultiBinary(2)),
}


def steps_held(model):
    return sum((~rows(model, stream)["is_first"]).sum() for stream in range(model.n_envs))


def recorded(env):
    """Make an env note its episodes, as a user's script would. Give the list that they go into."""
    episodes, reset, step = [], env.reset, env.step

    def noting_reset(**arguments):
        observation, info = reset(**arguments)
        episodes.append(dict(observations=[observation], actions=[], rewards=[], terminations=[], truncations=[]))
        return observation, info

    def noting_step(action):
        result = step(action)
        for values, value in zip(episodes[-1].values(), (result[0], action, *result[1:4]), strict=True):
            values.append(value)
        return result

    env.reset, env.step = noting_reset, noting_step
    return episodes


def stacked(values):
    is_dict = isinstance(values[0], dict)
    return {key: np.array([value[key] for value in values]) for key in values[0]} if is_dict else np.array(values)


def collect(name, steps=23):
    """Give an agent that has collected, and the same episodes as dicts. The last may be unfinished."""
    env = ENVS[name]()
    episodes = recorded(env)
    model = tiny(env=env, learning_starts=1000).learn(steps)
    model.replay_buffer.end_episodes()
    return model, [{key: stacked(values) for key, values in one.items()} for one in episodes if one["rewards"]]


def assert_same_rows(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected.keys() - {"latent"}:
        np.testing.assert_array_equal(actual[name], expected[name], name, strict=True)


def episode(steps=3, tag=0, **changes):
    """Make one for Echo's spaces, whose observations are (tag, step, 0, 0)."""
    observations = np.zeros((steps + 1, 4))
    observations[:, 0], observations[:, 1] = tag, np.arange(steps + 1)
    ends = dict(terminations=np.arange(steps) == steps - 1, truncations=np.zeros(steps, bool))
    return {"observations": observations, "actions": np.ones((steps, 1)), "rewards": np.ones(steps), **ends, **changes}


def echoes(count):
    return DummyVecEnv([lambda index=index: Echo(index) for index in range(count)])


@pytest.fixture
def make_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def make(episodes, env):
        buffers = [EpisodeBuffer(**one) for one in episodes]
        both = dict(observation_space=env.observation_space, action_space=env.action_space)
        return minari.create_dataset_from_buffers("mine/random-v0", buffers, jpeg_encoding=False, **both)

    return make


@pytest.mark.parametrize("name", ENVS)
def test_dicts_and_replay_files_give_the_rows_that_collecting_gave(name, tmp_path):
    collector, episodes = collect(name)
    collector.save_replay_buffer(tmp_path / "replay")
    collector.save_replay_buffer(file := io.BytesIO())
    for source in (episodes, iter(episodes), tmp_path / "replay.pkl", str(tmp_path / "replay"), file):
        model = tiny(env=ENVS[name]()).add_episodes(source)
        assert_same_rows(rows(model), rows(collector))
        assert steps_held(model) == 23


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("name", ["vector", "image", "dict"])
def test_a_minari_dataset_gives_them_too(name, make_dataset):
    collector, episodes = collect(name)
    if name == "dict":  # HDF5 reads a slash as a group
        env = AnySpaces(spaces.Dict({k.replace("/", ""): v for k, v in MIXED.items()}), collector.action_space)
        for one in episodes:
            one["observations"]["ab"] = one["observations"].pop("a/b")
    else:
        env = ENVS[name]()
    dataset = make_dataset(episodes, env)
    for source in (dataset, "mine/random-v0", list(dataset.iterate_episodes())):
        assert_same_rows(rows(tiny(env=env).add_episodes(source)), rows(collector))


def test_rows_are_arrivals_with_scaled_actions():
    env = AnySpaces(spaces.Box(-9, 9, (1,)), spaces.Box(0, 0.1, (1,)))
    ends = dict(terminations=[False, False, True], truncations=[False, False, True])
    given = dict(observations=[[1], [2], [3], [4]], actions=[[0], [0.025], [0.10000001]], rewards=[7, 8, 9], **ends)
    stored = rows(tiny(env=env).add_episodes(given))
    assert stored["observation0"].ravel().tolist() == [1, 2, 3, 4]
    assert stored["action"].ravel() == pytest.approx([0, -1, -0.5, 1])
    assert stored["action"].max() == 1
    assert stored["reward"].tolist() == [0, 7, 8, 9]
    assert [stored[flag].nonzero()[0].tolist() for flag in ("is_first", "is_last", "is_terminal")] == [[0], [3], [3]]


@pytest.mark.parametrize("name", ["vector", "dict"])
@pytest.mark.parametrize("timeouts", [True, False])
def test_flat_arrays_with_next_observations_give_the_same_rows(name, timeouts):
    collector, episodes = collect(name)

    def joined(key, part=slice(None)):
        values = [one[key] for one in episodes]
        if isinstance(values[0], dict):
            return {entry: np.concatenate([value[entry][part] for value in values]) for entry in values[0]}
        return np.concatenate([value[part] for value in values])

    flat = dict(
        observations=joined("observations", slice(-1)), next_observations=joined("observations", slice(1, None))
    )
    flat |= dict(actions=joined("actions"), rewards=joined("rewards")[:, None], terminals=joined("terminations") * 1.0)
    flat |= dict(timeouts=joined("truncations")) if timeouts else {}
    assert_same_rows(rows(tiny(env=ENVS[name]()).add_episodes(flat)), rows(collector))


def test_flat_arrays_without_them_keep_each_termination_and_drop_each_cut_step():
    flat = dict(
        observations=np.arange(7.0).repeat(4).reshape(7, 4), actions=np.zeros((7, 1)), rewards=np.arange(7) + 10
    )
    stored = rows(tiny().add_episodes(flat | dict(terminals=np.arange(7) == 1, timeouts=np.arange(7) == 4)))
    assert stored["observation0"][:, 0].tolist() == [0, 1, 1, 2, 3, 4, 5, 6]
    assert stored["reward"].tolist() == [0, 10, 11, 0, 12, 13, 0, 15]
    assert [stored[flag].nonzero()[0].tolist() for flag in ("is_last", "is_terminal")] == [[2, 5, 7], [2]]


def test_a_generator_may_reuse_its_arrays():
    def episodes():
        one = episode(observations=np.zeros((4, 4), np.float32))
        for tag in (1, 2):
            one["observations"][:] = tag
            yield one

    assert rows(tiny().add_episodes(episodes()))["observation0"][:, 0].tolist() == [1] * 4 + [2] * 4


def test_episodes_go_between_what_was_collected_before_and_after(tmp_path):
    model, journal = tiny(learning_starts=1000).learn(3), Journal(tmp_path)
    journal.save(model.replay_buffer)
    model.add_episodes(episode(2, tag=9)).learn(1, reset_num_timesteps=False)
    stored = rows(model)
    assert stored["observation0"][:, 0].tolist() == [0, 0, 0, 0, 9, 9, 9, 0, 0]
    assert stored["is_first"].nonzero()[0].tolist() == [0, 4, 7]
    assert stored["is_last"].nonzero()[0].tolist() == [3, 6]
    journal.load((resumed := tiny()).replay_buffer, journal.save(model.replay_buffer))
    assert_same_rows(rows(resumed), stored)


@pytest.mark.parametrize(("count", "streams_used"), [(2, 1), (25, 1), (100, 3)])
def test_with_several_envs_episodes_stay_whole_and_all_can_be_sampled(count, streams_used):
    model = tiny("dreamer-v3", echoes(3)).add_episodes([episode(tag=tag) for tag in range(count)])
    held = [rows(model, stream)["observation0"][:, :2].reshape(-1, 4, 2) for stream in range(3)]
    assert sorted(np.concatenate(held).tolist()) == [[[tag, step] for step in range(4)] for tag in range(count)]
    assert sum(len(part) > 0 for part in held) == streams_used
    assert set(model.replay_buffer.sample(5000).observation["vector"][..., 0].unique().tolist()) == set(range(count))
    model.train(1)
    assert model._n_updates == 1


def test_the_online_queue_does_not_serve_recorded_rows_in_order():
    model = tiny(replay_buffer_kwargs=dict(online_queue=True)).add_episodes(episode(600))
    assert model.replay_buffer.choose(8).rows.max() > 100


def test_a_replay_file_of_several_full_rings_keeps_every_step(tmp_path):
    source = tiny(env=echoes(2), buffer_size=20, learning_starts=1000).learn(2 * 12)
    source.save_replay_buffer(tmp_path / "replay")
    model = tiny().add_episodes(tmp_path / "replay")
    # Each ring holds the first episode's last row, which is no step, all of the second, and two steps of the third.
    expected = [[env, number, step] for env in (0, 1) for number, last in ((1, 5), (2, 2)) for step in range(last + 1)]
    stored = rows(model)
    assert stored["observation0"][:, :3].tolist() == expected
    assert stored["is_last"].nonzero()[0].tolist() == [5, 8, 14, 17]
    assert stored["is_terminal"].nonzero()[0].tolist() == [5, 14]
    assert steps_held(model) == 14


@pytest.mark.parametrize(("n_envs", "enough"), [(1, 30), (2, 60)])
def test_episodes_that_do_not_fit_are_refused_with_a_size_that_does(n_envs, enough):
    episodes, model = [episode(14), episode(14)], tiny(env=echoes(n_envs), buffer_size=28)
    with pytest.raises(DreamerError, match=f"take 30 rows.*buffer_size={enough} "):
        model.add_episodes(episodes)
    assert model.replay_buffer.size() == 0
    assert tiny(env=echoes(n_envs), buffer_size=enough).add_episodes(episodes).replay_buffer.size() == 30


def test_episodes_fill_every_envs_share_and_replace_old_rows_only_with_a_warning():
    model = tiny(env=echoes(2), buffer_size=20).add_episodes([episode(4, tag) for tag in range(4)])
    assert model.replay_buffer.size() == 20
    with pytest.warns(UserWarning, match="replace its 7 oldest rows.*buffer_size=34 "):
        model.add_episodes(episode(6, tag=9))
    assert rows(model)["observation0"][:, 0].tolist() == [1] * 3 + [9] * 7


def assert_refused(model, source, message):
    buffer = model.replay_buffer
    before = rows(model), buffer.contents.stamp
    with pytest.raises(DreamerError, match=message):
        model.add_episodes(source)
    assert_same_rows(rows(model), before[0])
    assert buffer.stamp == before[1]


@pytest.fixture(scope="module")
def mid_episode():
    return tiny(learning_starts=1000).learn(3)


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (episode(observations=np.zeros((3, 4))), r"observations has shape \(3, 4\). Expected \(4, 4\)"),
        (episode(observations=np.zeros((4, 5))), r"has shape \(4, 5\)"),
        (episode(observations={"x": np.zeros((4, 4))}), "observations must be an array of numbers"),
        (episode(observations=[[1], [1, 2]]), "observations makes no array"),
        (episode(observations=np.full((4, 4), np.nan)), "observations holds nan at index 0"),
        (episode(observations=np.full((4, 4), 1e300)), "no number beyond 3.4e"),
        (episode(actions=np.zeros(3)), r"actions has shape \(3,\). Expected \(1,\)"),
        (episode(actions=[[0], [2.01], [0]]), r"actions holds 2.01 at index 1, 0. That is outside Box\(-2"),
        (episode(actions=[[0], [0], [np.nan]]), "actions holds nan at index 2"),
        (episode(rewards=[0, np.inf, 0]), "rewards holds inf at index 1"),
        (episode(rewards=np.zeros((3, 1))), r"rewards has shape \(3, 1\)"),
        (episode(terminations=[False]), r"terminations has shape \(1,\). Expected \(3,\)"),
        (episode(truncations=[False, True, False]), "truncations holds True at index 1"),
        (episode(0), "a step or more"),
        ({"obs": 0, "actions": 0}, "lacks the keys .'observations', 'rewards', .*found .'obs', 'actions'"),
        ((1, 2), "It is a tuple"),
    ],
)
def test_one_faulty_episode_keeps_all_out(mid_episode, faulty, message):
    assert_refused(mid_episode, [episode(), faulty], f"Episode 1 .*{message}")


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("camera", lambda images: images / 255, "uint8, which cannot hold"),
        ("camera", lambda images: images[:, :4], r"Expected \(3, 8, 10\)"),
        ("switch", lambda values: values * 0 + 5, r"observations\['switch'\] holds 5 .*outside Discrete"),
        ("extra", lambda _: np.zeros(6), r"with the keys \['a/b', 'camera', 'switch'\], not the keys .*'extra'"),
        ("actions", lambda actions: actions * 0, "actions holds 0 .*outside MultiDiscrete"),
        ("actions", lambda actions: actions * 0 + [1.5, 0], "actions holds 1.5"),
    ],
)
def test_values_outside_a_dict_or_discrete_space_are_refused(key, change, message):
    model, (faulty,) = collect("dict", steps=5)
    holder = faulty if key == "actions" else faulty["observations"]
    holder[key] = change(holder.get(key))
    assert_refused(model, faulty, message)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_other_spaces_and_empty_or_missing_sources_are_refused(mid_episode, make_dataset, tmp_path, monkeypatch):
    tiny(env=Reach()).learn(3).save_replay_buffer(tmp_path / "other")
    tiny().save_replay_buffer(tmp_path / "empty")
    (tmp_path / "text.pkl").write_text("hello")
    wider = make_dataset([episode()], AnySpaces(Echo().observation_space, spaces.Box(-3, 3, (1,))))
    for source, message in [
        ([], "no episodes"),
        (None, "not a NoneType"),
        (tmp_path / "empty", "no episodes"),
        (tmp_path / "other", "collected with the spaces"),
        (tmp_path / "text", "no zip archive, so it is no replay file"),
        (tmp_path / "absent", "There is no file"),
        ("mine/absent-v0", "no file or local Minari dataset 'mine/absent-v0'"),
        (wider, r"actions in Box\(-3.0"),
    ]:
        assert_refused(mid_episode, source, message)
    assert_refused(tiny(env=AnySpaces(MIXED, wider.action_space)), wider, "this agent has Dict")
    next(tmp_path.rglob("*.hdf5")).write_text("damaged")
    assert_refused(tiny(env=AnySpaces(Echo().observation_space, wider.action_space)), wider, "Minari cannot read")
    monkeypatch.setitem(sys.modules, "minari", None)
    assert_refused(mid_episode, "mine/random-v0", r"sb3_dreamer\[minari\]")
