import pytest

from sb3_dreamer import make_env
from tests.envs.helpers import assert_seed_decides_the_episode, assert_trains_saves_loads_and_predicts


@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("FetchReach-v4", {}),
        ("FetchPush-v4", dict(pixels=True, keep_state=True, fast_render=True)),
        ("FetchPickAndPlace-v4", {}),
        ("HandReach-v3", {}),
        ("FrankaKitchen-v1", {}),
    ],
    ids=str,
)
def test_a_robot_repeats_and_trains(env_id, options, tmp_path):
    with make_env(env_id, **options) as env:
        assert any(key.startswith("desired_goal") for key in env.observation_space)
        assert_seed_decides_the_episode(env)
        assert_trains_saves_loads_and_predicts(env, tmp_path)
