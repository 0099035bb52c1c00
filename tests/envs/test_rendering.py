import ctypes.util
import os

import numpy as np
import pytest

from sb3_dreamer import make_env
from sb3_dreamer.envs.rendering import working_backend
from tests.envs.helpers import WALKER, run_python


def test_state_needs_no_opengl_and_pixels_say_what_to_install():
    code = f"""
import sys
import sb3_dreamer
suites = "mujoco dm_control shimmy rl_zoo3 optuna ale_py crafter minigrid popgym gymnasium_robotics pygame"
assert not set(suites.split()) & set(sys.modules)
from sb3_dreamer.envs import rendering
rendering._PROBE = "raise SystemExit(1)"
for name in [{WALKER!r}, "Hopper-v5"]:
    env = sb3_dreamer.make_env(name, seed=0)
    print(env.step(env.action_space.sample())[2:4])
for name, pixels in [({WALKER!r}, True), ("Hopper-v5", True), ("dm_control/quadruped-escape-v0", False)]:
    try:
        sb3_dreamer.make_env(name, pixels=pixels)
    except sb3_dreamer.DreamerError as error:
        print(error)
"""
    output = run_python(code).stdout
    assert output.count("(False, False)") == 2
    assert output.count("apt install libegl1") == 3


@pytest.mark.usefixtures("opengl")
def test_pixels_work_after_an_early_import_and_in_workers_and_exit_cleanly():
    code = f"""
import multiprocessing, warnings
with warnings.catch_warnings(action="ignore"):  # of the missing display
    import shimmy
from stable_baselines3.common.vec_env import SubprocVecEnv
from sb3_dreamer import DreamerError, make_env

def build():
    return make_env({WALKER!r}, pixels=True)

def build_in_fork():
    try:
        build()
    except DreamerError as error:
        print(error, flush=True)

left_open, workers = build(), SubprocVecEnv([build])
workers.seed(3)
assert (workers.reset()[0] == left_open.reset(seed=3)[0]).all() and left_open.render().std() > 10
workers.close()
fork = multiprocessing.get_context("fork").Process(target=build_in_fork, daemon=True)
fork.start()
fork.join(60)
assert not multiprocessing.active_children()
"""
    result = run_python(code)
    assert "Start workers with 'forkserver'" in result.stdout
    assert result.stderr == ""


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="install libosmesa6")
def test_the_users_back_end_is_respected_and_exits_cleanly():
    code = f"""
from sb3_dreamer import make_env
left_open = [make_env(name, pixels=True) for name in ({WALKER!r}, "Hopper-v5")]
assert all(env.reset()[0].std() > 10 for env in left_open)
from dm_control import _render
print(_render.BACKEND)
"""
    result = run_python(code, MUJOCO_GL="osmesa")
    assert (result.stdout, result.stderr) == ("osmesa\n", "")


@pytest.mark.usefixtures("opengl")
def test_envs_in_one_process_keep_their_own_frames_as_others_come_and_go():
    envs, frames = [], []
    for name in ("Hopper-v5", WALKER, "Reacher-v5", "Hopper-v5"):
        envs.append(make_env(name, pixels=True))
        frames.append(envs[-1].reset(seed=0)[0])
    while envs:
        assert all(np.array_equal(env.render(), frame) for env, frame in zip(envs, frames, strict=False))
        envs.pop().close()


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
import sys, gymnasium, shimmy
env = gymnasium.make({WALKER!r}, render_mode="rgb_array")
env.reset()
env.render()
from tests.helpers import tiny
print(tiny(env={WALKER!r}, compile=True).learn(18)._n_updates, "triton" in sys.modules)
"""
    result = run_python(code, PYTHONPATH=triton_path, MUJOCO_GL=working_backend())
    assert result.stdout.strip() == "2 False"
    assert "Dreamer" not in result.stderr  # so the fast path ran
