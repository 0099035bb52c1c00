import pytest

from sb3_dreamer import make_env
from sb3_dreamer.collection.vec_env import as_vec_env
from sb3_dreamer.envs.attributes import episode_steps
from tests.tasks import Echo


@pytest.mark.parametrize(
    ("env", "options", "steps"),
    [
        ("Pendulum-v1", {}, 200),
        ("Pendulum-v1", dict(action_repeat=3), 67),
        ("Pendulum-v1", dict(time_limit=900), 900),
        ("dm_control/cartpole-swingup-v0", {}, 500),
        ("dm_control/cartpole-swingup-v0", dict(time_limit=3000), 1500),
        ("MiniGrid-DoorKey-5x5-v0", {}, 250),
        ("popgym-RepeatPreviousEasy-v0", {}, 51),
        (Echo(), {}, None),
    ],
)
def test_an_episodes_length_is_counted_in_agent_steps(env, options, steps):
    assert episode_steps(as_vec_env(make_env(env, **options))) == steps
