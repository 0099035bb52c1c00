import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_dreamer import DreamerError, make_env
from tests.envs.helpers import (
    Painter,
    assert_passes_the_env_checker,
    assert_seed_decides_the_episode,
    assert_trains_saves_loads_and_predicts,
    episode,
)
from tests.helpers import rows, tiny
from tests.tasks import AnySpaces, Echo

BOX = spaces.Box(-1, 1, (2,), np.float32)
PICTURE = spaces.Box(0, 255, (16, 16, 3), np.uint8)


def test_any_gymnasium_id_keeps_its_own_protocol_and_takes_arguments():
    assert make_env("CartPole").spec.id == "CartPole-v1"
    assert make_env("gymnasium.envs:Pendulum-v1", g=3.0).unwrapped.g == 3
    assert np.array_equal(*(make_env("Pendulum-v1", seed=5).reset()[0] for _ in range(2)))
    env = Echo()
    assert make_env(env).env is env


def test_a_repeat_sums_rewards_stops_at_the_end_and_draws_once():
    env = make_env("TestPainter-v0", pixels=True, image_size=16, action_repeat=3, seed=0)
    drawn = env.unwrapped.drawn
    steps = [env.step([1.0]) for _ in range(2)]
    assert [(step[1], any(step[2:4])) for step in steps] == [(3, False), (2, True)]
    assert np.array_equal(steps[1][0][..., 0], np.full((16, 16), 5))
    assert env.unwrapped.drawn == drawn + 2
    assert (env.metadata["render_fps"], env.get_wrapper_attr("num_repeats")) == (10, 3)


@pytest.mark.parametrize(("time_limit", "agent_steps"), [(7, 3), (None, 67), (300, 100)])
def test_a_time_limit_counts_frames_and_replaces_the_registered_one(time_limit, agent_steps):
    steps = episode(make_env("Pendulum-v1", action_repeat=3, time_limit=time_limit), 0, steps=1000)[1:]
    assert (len(steps), *steps[-1][2:]) == (agent_steps, False, True)


def test_noops_are_uniform_from_zero_seeded_and_outside_the_time_limit():
    env = make_env(Echo(lengths=[100]), noop_max=3, time_limit=4)
    starts = np.array([env.reset(seed=seed)[0] for seed in range(400)])
    assert np.bincount(starts[:, 2].astype(int)) == pytest.approx([100] * 4, abs=35)
    assert not starts[:, 3].any()
    assert [env.reset(seed=seed)[0][2] for seed in range(20)] == list(starts[:20, 2])
    assert {len(episode(env, seed)) for seed in range(20)} == {1 + 4}


def test_an_episode_that_ends_during_the_noops_starts_again():
    env = make_env(Echo(lengths=[2]), noop_max=9)
    assert {env.reset(seed=seed)[0][2] for seed in range(30)} == {0, 1}


def test_rewards_are_scaled_and_shifted_once_for_each_agent_step():
    env = make_env(Echo(), action_repeat=2, reward_scale=-10, reward_shift=0.5, seed=0)
    assert env.step([1.0])[1] == -19.5


def test_rescaled_actions_reach_the_bounds_and_the_executed_one_comes_back_on_their_scale():
    class Limited(Echo):
        def step(self, action):
            assert self.action_space.contains(action)
            return *super().step(action)[:4], {"action": np.minimum(action, 0.55)}

    inner = Limited(lengths=[100])
    inner.action_space = spaces.Box(0.1, 0.7, (1,), np.float32)
    env = make_env(inner, rescale_action=True, action_repeat=2, seed=0)
    assert env.action_space == spaces.Box(-1, 1, (1,), np.float32)
    steps = [env.step(np.array([action], np.float32)) for action in (-1, 0, 1)]
    assert [step[0][3] for step in steps] == pytest.approx([0.1, 0.4, 0.7])
    assert [step[4]["action"][0] for step in steps] == pytest.approx([-1, 0, 0.5], abs=1e-6)
    stream = rows(tiny(env=env, store_executed_action=True, train_ratio=0).learn(30))
    assert stream["action"].max() == pytest.approx(0.5)


def test_a_picture_is_resized_by_height_and_width_and_cropped_about_its_centre():
    frame = make_env(Painter("rgb_array"), pixels=True, image_size=(30, 50), center_crop=(10, 20)).reset()[0]
    assert np.array_equal(frame[..., 1:], np.stack(np.mgrid[10:20, 15:35], -1))
    frame = make_env(Painter("rgb_array"), pixels=True, image_size=[15, 10]).reset()[0]
    assert frame.shape == (15, 10, 3)
    assert frame[7, 5, 1:] == pytest.approx([14.5, 27], abs=0.5)


def test_grey_is_the_luma_and_a_stack_holds_the_latest_frames():
    env = make_env(Painter("rgb_array"), pixels=True, image_size=(30, 50), grayscale=True)
    assert env.reset()[0][..., 0] == pytest.approx(env.render() @ [0.299, 0.587, 0.114], abs=0.51)
    env = make_env(Painter("rgb_array"), pixels=True, frame_stack=3)
    assert [list(step[0][:, 0, 0, 0]) for step in episode(env, 0, 3)] == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]


def test_an_envs_own_picture_is_used_in_place_of_a_rendering():
    assert make_env(AnySpaces(PICTURE, BOX), pixels=True, image_size=8).reset()[0].shape == (8, 8, 3)
    grey = spaces.Box(0, 255, (16, 16), np.uint8)
    assert make_env(AnySpaces(grey, BOX), pixels=True, image_size=8).reset()[0].shape == (8, 8, 1)


def test_tuples_and_nested_dicts_become_one_dict(tmp_path):
    space = spaces.Tuple([spaces.Discrete(3), spaces.Dict(arm=spaces.Tuple([BOX, BOX]), eye=PICTURE)])
    env = make_env(AnySpaces(space, BOX))
    assert dict(env.observation_space) == {"0": space[0], "1/arm/0": BOX, "1/arm/1": BOX, "1/eye": PICTURE}
    number, parts = given = space.sample()
    expected = {"0": number, "1/arm/0": parts["arm"][0], "1/arm/1": parts["arm"][1], "1/eye": parts["eye"]}
    np.testing.assert_equal(env.observation(given), expected)
    assert_trains_saves_loads_and_predicts(env, tmp_path)


def test_all_options_work_together(tmp_path):
    pictures = dict(pixels=True, keep_state=True, image_size=(24, 32), center_crop=(16, 24), grayscale=True)
    steps = dict(action_repeat=2, time_limit=9, noop_max=2, rescale_action=True, reward_scale=0.1, reward_shift=1)
    env = make_env("Pendulum-v1", frame_stack=2, normalize_steps=5, **pictures, **steps)
    assert {key: space.shape for key, space in env.observation_space.items()} == dict(
        pixels=(2, 16, 24, 1), state=(2, 3)
    )
    assert_passes_the_env_checker(env, skip_render_check=True)  # which would ask for a window
    assert_seed_decides_the_episode(env)
    assert_trains_saves_loads_and_predicts(env, tmp_path)


def test_normalisation_standardises_floats_and_leaves_the_rest():
    floats = spaces.Box(np.float32([10, 7]), np.float32([30, 7]), seed=0)
    space = spaces.Dict(floats=floats, scalar=spaces.Box(-9, 0, (), seed=0), eye=PICTURE, mode=spaces.Discrete(3))
    env = make_env(AnySpaces(space, BOX), normalize_steps=1000)
    assert (env.observation_space["eye"], env.observation_space["mode"]) == (PICTURE, space["mode"])
    seen = np.array([[*o["floats"], o["scalar"]] for o in (env.reset()[0] for _ in range(1000))])
    assert seen.mean(0) == pytest.approx([0, 0, 0], abs=0.2)
    assert seen.std(0) == pytest.approx([1, 0, 1], abs=0.1)
    assert env.observation({**space.sample(), "floats": np.array([20, 8])})["floats"][1] == pytest.approx(1)


def test_normalised_envs_share_their_statistics_but_not_their_episodes():
    first, second = (make_env("Pendulum-v1", normalize_steps=300) for _ in range(2))
    assert not np.array_equal(first.reset()[0], second.reset()[0])
    assert np.array_equal(first.reset(seed=1)[0], second.reset(seed=1)[0])


def test_statistics_are_written_once_and_read_from_then_on(tmp_path):
    path = tmp_path / "a run" / "statistics.json"
    make_env("Pendulum-v1", normalize_steps=300, statistics_file=path)
    saved = json.loads(path.read_text())["observation"]
    expected = (make_env("Pendulum-v1").reset(seed=1)[0] - saved["mean"]) / saved["std"]
    for steps in (0, 20):
        env = make_env("Pendulum-v1", normalize_steps=steps, statistics_file=str(path))
        assert env.reset(seed=1)[0] == pytest.approx(expected, abs=1e-6)
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(DreamerError, match="no statistics of this env"):
        make_env("CartPole-v1", statistics_file=path)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"observation": {"mean": [0, 0, 0], "std": [1, 0, 1]}}'])
def test_a_broken_statistics_file_is_named(text, tmp_path):
    (tmp_path / "statistics.json").write_text(text)
    with pytest.raises(DreamerError, match=r"statistics\.json' holds no statistics"):
        make_env("Pendulum-v1", statistics_file=tmp_path / "statistics.json")


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("dm_control/walker-wlak-v0", {}, "Did you mean 'dm_control/walker-walk-v0'"),
        ("walker-walk-v0", {}, "Did you mean 'dm_control/walker-walk-v0'"),
        ("walker-walk", {}, "Did you mean 'dm_control/walker-walk-v0'"),
        ("Mine-v0", {}, "name the module that registers it: 'my_module:Mine-v0'"),
        ("Breakuot-v4", {}, "Did you mean 'Breakout-v4'"),
        ("no_such_module:Task-v0", {}, "needs the module 'no_such_module'"),
        (Echo, {}, "an id or a gymnasium.Env"),
        ("TestEcho-v0", dict(pixels=True), "needs render_mode='rgb_array'"),
        ("popgym-RepeatFirstEasy-v0", dict(pixels=True), "needs render_mode='rgb_array'"),
        (Echo(), dict(pixels=True), "needs render_mode='rgb_array'.* a render.. that returns the picture"),
        ("TestEcho-v0", dict(pixels="no"), "pixels must be True or False"),
        ("TestEcho-v0", dict(action_repeat=0), "action_repeat must be"),
        ("TestEcho-v0", dict(time_limit=0), "time_limit must be"),
        ("TestEcho-v0", dict(seed=-1), "seed must be"),
        ("TestEcho-v0", dict(reward_scale=float("nan")), "reward_scale must be"),
        ("TestEcho-v0", dict(frame_stack=10**9), "at most 256"),
        ("TestEcho-v0", dict(image_size=10**9), "at most 2048"),
        ("TestEcho-v0", dict(image_size=(64, 64, 3)), r"\(height, width\)"),
        ("TestEcho-v0", dict(grayscale=True), "Add pixels=True"),
        ("TestEcho-v0", dict(image_size=32), "Add pixels=True"),
        ("TestEcho-v0", dict(greyscale=True), "Did you mean 'grayscale'"),
        ("TestEcho-v0", dict(lenghts=[1]), "Did you mean 'lengths'"),
        (Echo(), dict(actoin_repeat=2), "Did you mean 'action_repeat'"),
        ("TestEcho-v0", dict(time_limit=5, max_episode_steps=5), "time_limit alone"),
        ("TestEcho-v0", dict(discrete=True, noop_max=3), "holds the zero action"),
        ("TestEcho-v0", dict(statistics_file="no such file"), "Give normalize_steps"),
        ("TestPainter-v0", dict(pixels=True, center_crop=65), "must fit in image_size"),
        ("TestPainter-v0", dict(pixels=True, fast_render=True), "suites that MuJoCo draws"),
        ("TestPainter-v0", dict(pixels=True, normalize_steps=9), "Only observations of floats"),
        ("CartPole-v1", dict(rescale_action=True), "needs a bounded Box"),
        (AnySpaces(PICTURE, BOX), dict(pixels=True, keep_state=True), "nothing to keep"),
        (AnySpaces(spaces.Dict({"a/b": BOX, "a": spaces.Dict(b=BOX)}), BOX), {}, "both be named 'a/b'"),
    ],
)
def test_bad_input_is_named(env, options, message):
    with pytest.raises(DreamerError, match=message):
        make_env(env, **options)


def test_an_env_that_renders_nothing_is_refused_and_closed():
    env = Painter("rgb_array")
    env.render = lambda: None
    with pytest.raises(DreamerError, match="return an RGB array"):
        make_env(gym.wrappers.OrderEnforcing(env), pixels=True)
    assert env.closed


def test_a_picture_with_its_channels_first_is_taken_as_the_envs_own():
    space, twin = (spaces.Box(0, 255, (3, 10, 12), np.uint8, seed=0) for _ in range(2))
    env = make_env(AnySpaces(space, BOX), pixels=True, image_size=(10, 12))
    assert np.array_equal(env.reset()[0], twin.sample().transpose(1, 2, 0))
