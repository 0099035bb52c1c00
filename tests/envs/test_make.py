import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_dreamer import Dreamer, DreamerError, make_env
from sb3_dreamer.envs.rendering import working_backend
from tests.helpers import rows, tiny
from tests.tasks import Echo

WALKER = "dm_control/walker-walk-v0"


class Painter(Echo):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode, self.drawn = render_mode, 0

    def render(self):
        self.drawn += 1
        return np.full((30, 50, 3), self.steps, np.uint8)


gym.register("TestEcho-v0", Echo, disable_env_checker=True)
gym.register("TestPainter-v0", Painter, disable_env_checker=True)


def run_python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("MUJOCO_GL", "PYOPENGL_PLATFORM")}
    command = [sys.executable, "-c", code]
    result = subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert result.returncode == 0, result.stderr
    return result


def test_dm_control_repeats_each_action_twice_and_ends_by_time_limit():
    env, frames = make_env(WALKER, seed=3), make_env(WALKER, action_repeat=1, seed=3)
    env.reset()
    frames.reset()
    for step in range(1, 501):
        action = env.action_space.sample()
        observation, reward, terminated, truncated, _ = env.step(action)
        first, second = frames.step(action), frames.step(action)
        assert (reward, terminated, truncated) == (first[1] + second[1], False, step == 500)
    np.testing.assert_equal(observation, second[0])


def test_v3_at_size_1m_on_walker_has_the_reference_parameter_count():
    model = Dreamer("dreamer-v3", WALKER, size="1m")
    assert sum(parameter.numel() for parameter in model.policy.parameters() if parameter.requires_grad) == 640_867


def test_an_id_given_to_dreamer_goes_through_make_env():
    model = tiny("dmc-walker", WALKER, train_ratio=0.5).learn(500)
    assert [episode["l"] for episode in model.ep_info_buffer] == [500]
    assert model.optimizers.applied == 10
    assert not rows(model)["is_terminal"].any()


def test_shimmys_raw_env_works_as_it_is():
    make_env(WALKER)  # registers the ids
    env = gym.make(WALKER)
    model = tiny(env=env).learn(20)
    assert model.optimizers.applied == 2
    assert env.action_space.contains(model.predict(env.reset()[0])[0])


@pytest.mark.usefixtures("opengl")
@pytest.mark.parametrize(("env_id", "camera"), [(WALKER, 0), ("dm_control/quadruped-walk-v0", 2)])
def test_dm_control_pixels_are_the_benchmarks_camera_and_nothing_else(env_id, camera):
    env = make_env(env_id, pixels=True)
    assert env.observation_space == spaces.Box(0, 255, (64, 64, 3), np.uint8)
    observation, _ = env.reset(seed=0)
    assert observation.std() > 10
    assert np.array_equal(observation, env.unwrapped.physics.render(64, 64, camera))
    assert tiny("dmc-vision", env).learn(14).optimizers.applied == 1
    env.close()


def test_any_gymnasium_id_keeps_its_own_protocol_and_takes_arguments():
    assert make_env("CartPole").spec.id == "CartPole-v1"
    assert make_env("gymnasium.envs:Pendulum-v1", g=3.0).unwrapped.g == 3
    assert np.array_equal(*(make_env("Pendulum-v1", seed=5).reset()[0] for _ in range(2)))
    env = make_env("TestEcho-v0")
    env.reset()
    assert env.step([1.0])[0][2] == 1


def test_a_repeat_sums_rewards_stops_at_the_end_and_draws_once():
    env = make_env("TestPainter-v0", pixels=True, image_size=16, action_repeat=3)
    env.reset()
    steps = [env.step([1.0]) for _ in range(2)]
    assert [(step[1], step[3]) for step in steps] == [(3, False), (2, True)]
    assert np.array_equal(steps[1][0], np.full((16, 16, 3), 5))
    assert env.unwrapped.drawn == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(id="dm_control/walker-wlak-v0"), "Did you mean 'dm_control/walker-walk-v0'"),
        (dict(id="walker-walk-v0"), "Did you mean 'dm_control/walker-walk-v0'"),
        (dict(id=Echo()), "id is a string"),
        (dict(id="TestEcho-v0", pixels=True), "needs render_mode='rgb_array'"),
        (dict(id="TestEcho-v0", action_repeat=0), "action_repeat must be"),
        (dict(id="TestEcho-v0", image_size=-1), "image_size must be"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(DreamerError, match=message):
        make_env(**arguments)


def test_state_needs_no_opengl_and_pixels_say_what_to_install():
    code = f"""
import sys
import sb3_dreamer
assert not {{"mujoco", "dm_control", "rl_zoo3", "optuna"}} & set(sys.modules)
from sb3_dreamer.envs import rendering
rendering._PROBE = "raise SystemExit(1)"
env = sb3_dreamer.make_env({WALKER!r}, seed=0)
print(env.step(env.action_space.sample())[2:4])
try:
    sb3_dreamer.make_env({WALKER!r}, pixels=True)
except sb3_dreamer.DreamerError as error:
    print(error)
"""
    output = run_python(code).stdout
    assert "(False, False)" in output
    assert "apt install libegl1" in output


@pytest.fixture
def triton_path():
    if not (path := os.environ.get("TRITON_FOR_TESTS")):
        pytest.skip("set TRITON_FOR_TESTS to a folder with Triton in it, as .ci/run does")
    return path


@pytest.mark.usefixtures("opengl")
def test_rendering_and_then_loading_triton_does_not_crash(triton_path):
    code = f"""
import torch, sb3_dreamer
sb3_dreamer.make_env({WALKER!r}, pixels=True).reset()
torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()
import triton
print("alive")
"""
    assert "alive" in run_python(code, PYTHONPATH=triton_path).stdout


@pytest.mark.usefixtures("opengl")
def test_a_user_who_loaded_mesa_first_can_still_train(triton_path):
    code = f"""
import gymnasium, shimmy
env = gymnasium.make({WALKER!r}, render_mode="rgb_array")
env.reset()
env.render()
from tests.helpers import tiny
print(tiny(env={WALKER!r}, compile=True).learn(18)._n_updates)
"""
    result = run_python(code, PYTHONPATH=triton_path, MUJOCO_GL=working_backend())
    assert result.stdout.strip() == "2"
    assert "`import triton` before dm_control" in result.stderr
