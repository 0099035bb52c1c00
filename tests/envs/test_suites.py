import re
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from sb3_dreamer import DreamerError, make_env
from sb3_dreamer.envs.make import register_env
from sb3_dreamer.envs.rendering import working_backend
from sb3_dreamer.envs.suites.catalog import SUITES
from tests.envs.helpers import (
    assert_passes_the_env_checker,
    assert_seed_decides_the_episode,
    assert_trains_saves_loads_and_predicts,
    episode,
    run_python,
)

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("CartPole-v1", dict(pixels=True)),
        ("Taxi", {}),
        ("Blackjack-v1", {}),
        ("FrozenLake-v1", dict(pixels=True)),
        ("LunarLander-v3", {}),
        ("Hopper-v5", {}),
        ("Hopper-v5", dict(pixels=True, fast_render=True)),
        ("PointMaze_UMaze-v3", dict(pixels=True, keep_state=True, fast_render=True)),
        ("AntMaze_UMaze-v5", {}),
        ("AdroitHandDoor-v1", {}),
        ("MiniGrid-DoorKey-8x8-v0", {}),
        ("MiniGrid-DoorKey-8x8-v0", dict(pixels=True)),
        ("BabyAI-GoToLocal-v0", {}),
        ("popgym-RepeatPreviousEasy-v0", {}),
        ("popgym-AutoencodeEasy-v0", {}),
        ("popgym-BattleshipEasy-v0", {}),
    ],
    ids=str,
)
def test_a_suites_env_repeats_and_trains(env_id, options, tmp_path, request):
    if "fast_render" in options:
        request.getfixturevalue("opengl")
    with make_env(env_id, **options) as env:
        assert_seed_decides_the_episode(env, steps=30)
        assert_trains_saves_loads_and_predicts(env, tmp_path)


@pytest.mark.usefixtures("opengl")
def test_gymnasiums_mujoco_is_drawn_at_the_observed_size_by_a_camera_that_follows_the_agent():
    env = make_env(gym.make("HalfCheetah-v5", render_mode="rgb_array"), pixels=True, image_size=(32, 48), seed=0)
    assert env.render().shape == (32, 48, 3)
    base = env.unwrapped
    here = env.render()
    base.set_state(base.data.qpos + 20 * np.eye(base.model.nq)[0], base.data.qvel)
    body = here[..., 0] > here[..., 2] + 20.0  # it is brown, and the floor is grey
    assert body.sum() > 10
    assert np.abs(env.render()[body] - here[body].astype(int)).mean() < 15


@pytest.mark.usefixtures("opengl")
def test_a_video_of_gymnasiums_mujoco_is_gymnasiums_own():
    code = """
import gymnasium, sb3_dreamer
def frame(env):
    with env:
        env.reset(seed=0)
        return env.render()
options = dict(render_mode="rgb_array", width=64, height=48)
names = "Reacher-v5", "Hopper-v5", "PointMaze_UMaze-v3", "AdroitHandDoor-v1"
ours = [frame(sb3_dreamer.make_env(name, **options)) for name in names]
print([(frame(gymnasium.make(name, **options)) == one).all().item() for name, one in zip(names, ours)])
"""
    assert run_python(code, MUJOCO_GL=working_backend()).stdout.strip() == str([True] * 4)


@pytest.mark.usefixtures("opengl")
def test_an_ant_maze_is_seen_from_above_with_its_goal():
    red, green, _ = make_env("AntMaze_UMaze-v5", pixels=True, fast_render=True).reset(seed=0)[0].T.astype(int)
    assert 0 < (red > 3 * green + 30).sum() < 100


def test_every_popgym_task_steps():
    register_env("popgym-RepeatFirstEasy-v0")
    ids = [env_id for env_id in gym.registry if env_id.startswith("popgym-")]
    assert len(ids) > 30
    for env in map(make_env, ids):
        assert episode(env, 0, steps=1)[-1][0] in env.observation_space


def test_goal_envs_keep_their_dict():
    assert set(make_env("PointMaze_UMaze-v3").observation_space) == {"observation", "achieved_goal", "desired_goal"}


def test_minigrid_shows_categories_and_the_mission_only_where_it_varies():
    env = make_env("MiniGrid-DoorKey-8x8-v0")
    observation, _ = env.reset(seed=0)
    assert set(observation) == {"cells", "direction"}
    assert np.array_equal(observation["cells"].reshape(7, 7, 3), env.unwrapped.gen_obs()["image"])
    for env_id in ("MiniGrid-Fetch-5x5-N2-v0", "BabyAI-MiniBossLevel-v0"):
        env = make_env(env_id)
        pairs = {(tuple(env.reset(seed=seed)[0]["mission"]), env.unwrapped.mission) for seed in range(30)}
        assert len(pairs) == len({words for words, _ in pairs}) == len({text for _, text in pairs}) > 5
    assert_passes_the_env_checker(make_env("MiniGrid-Fetch-5x5-N2-v0"), skip_render_check=True)


def test_minigrids_pixels_are_the_agents_own_view():
    env = make_env("MiniGrid-DoorKey-8x8-v0", pixels=True, image_size=56)
    assert np.array_equal(env.reset(seed=0)[0], env.unwrapped.get_frame(tile_size=8, agent_pov=True))


# A small world, since most of Crafter's time goes into building one.
def test_crafter_passes_the_checker_and_trains(tmp_path):
    env = make_env("CrafterReward-v1", area=(12, 12))
    assert (env.observation_space.shape, env.action_space.n, env.spec.max_episode_steps) == ((64, 64, 3), 17, 10_000)
    assert_passes_the_env_checker(env.unwrapped)
    assert_seed_decides_the_episode(env)
    assert_trains_saves_loads_and_predicts(env, tmp_path)


def test_crafter_repeats_whole_lives_whether_or_not_they_are_filmed(monkeypatch):
    env = make_env("CrafterReward-v1")
    life = episode(env, 1, steps=10_000)
    monkeypatch.setattr("crafter.objects.Object.__hash__", lambda creature: hash(str(id(creature))))  # reorders sets
    assert life[-1][2:] == (True, False)
    assert data_equivalence(life, episode(gym.wrappers.RenderCollection(env), 1, steps=10_000), exact=True)


def test_crafters_time_limit_is_no_death_and_its_frames_take_any_shape():
    steps = episode(make_env("CrafterNoReward-v1", area=(12, 12), time_limit=3, image_size=(72, 90)), 0)
    assert (len(steps), steps[-1][0].shape, *steps[-1][1:]) == (4, (72, 90, 3), 0, False, True)


@pytest.mark.parametrize(
    ("env_id", "package", "extra"),
    [
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("PongNoFrameskip-v4", "ale_py", "atari"),
        ("CrafterReward-v1", "crafter", "crafter"),
        ("MiniGrid-Empty-5x5-v0", "minigrid", "minigrid"),
        ("popgym-RepeatFirstEasy-v0", "popgym", "popgym"),
        ("PointMaze_UMaze-v3", "gymnasium_robotics", "robotics"),
        ("FetchReach-v4", "gymnasium_robotics", "fetch"),
        ("brax/ant-v0", "brax", "brax"),
        ("Unity-v0", "mlagents_envs", "unity"),
        ("LunarLander-v3", "Box2D", "box2d"),
    ],
)
def test_a_missing_package_names_its_extra(env_id, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)  # which makes Python refuse to import it
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(DreamerError, match=re.escape(f'pip install "sb3_dreamer[{extra}]"')):
        make_env(env_id, pixels=True)
    assert extra in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.skipif(version("mujoco").startswith("3."), reason="Fetch runs with this MuJoCo")
def test_fetch_explains_that_mujoco_is_too_new():
    with pytest.raises(DreamerError, match=r"does not run with mujoco 4.*sb3_dreamer\[fetch\]"):
        make_env("FetchReach-v4")


def test_an_id_without_a_suites_prefix_is_found_and_gets_its_protocol():
    assert register_env("Pong") == "Pong-v4"
    assert make_env("Pong-v4").observation_space.shape == (64, 64, 3)


def test_the_docs_list_every_extra():
    text = (ROOT / "docs" / "envs.md").read_text()
    assert [suite.extra for suite in SUITES if suite.extra and f"`{suite.extra}`" not in text] == []


def test_minatar_trains_from_its_grid_and_renders_bytes(tmp_path):
    env = make_env("MinAtar/Asterix-v1")
    assert_seed_decides_the_episode(env, steps=40)
    assert (env.observation_space.shape, env.action_space.n) == ((10, 10, 4), 5)
    assert (env.render().shape, env.render().dtype, env.render().any()) == ((160, 160, 3), np.uint8, True)
    assert_trains_saves_loads_and_predicts(make_env("MinAtar/Breakout-v1"), tmp_path)
