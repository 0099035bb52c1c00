"""What every suite must do, and small envs to try options on."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import check_env, data_equivalence

from sb3_dreamer import Dreamer
from tests.helpers import same, tiny, weights
from tests.tasks import Echo

WALKER = "dm_control/walker-walk-v0"


class Painter(Echo):
    """Draws a frame whose red is the step, whose green is the row and whose blue is the column."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, render_mode=None, **kwargs):
        super().__init__(**kwargs)
        self.render_mode, self.drawn, self.closed = render_mode, 0, False

    def render(self):
        self.drawn += 1
        return np.stack([np.full((30, 50), self.steps), *np.indices((30, 50))], -1).astype(np.uint8)

    def close(self):
        self.closed = True


gym.register("TestEcho-v0", Echo, disable_env_checker=True)
gym.register("TestPainter-v0", Painter, disable_env_checker=True)


def run_python(code, **variables):
    """Run code in a process that has not chosen an OpenGL back end."""
    chosen = "MUJOCO_GL", "PYOPENGL_PLATFORM", "DISABLE_RENDER_THREAD_OFFLOADING", "DISPLAY", "WAYLAND_DISPLAY"
    environment = {name: value for name, value in os.environ.items() if name not in chosen} | variables
    command, root = [sys.executable, "-c", code], Path(__file__).parents[2]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=root, timeout=300)
    assert result.returncode == 0, result.stderr
    return result


def episode(env, seed, steps=10):
    """Give the observations, rewards and endings of seeded random actions."""
    env.action_space.seed(0)
    results = [(env.reset(seed=seed)[0], 0.0, False, False)]
    while len(results) <= steps and not any(results[-1][2:]):
        results.append(env.step(env.action_space.sample())[:4])
    return results


def assert_seed_decides_the_episode(env, steps=10):
    first, other, again = (episode(env, seed, steps) for seed in (1, 2, 1))
    assert all(observation in env.observation_space for observation, *_ in first)
    assert data_equivalence(first, again, exact=True)
    assert not data_equivalence(first, other, exact=True)


def assert_trains_saves_loads_and_predicts(env, folder, preset="MlpPolicy"):
    model = tiny(preset, env)
    before = weights(model)
    model.learn(18).save(folder / "agent")
    assert model.optimizers.applied >= 1
    assert not same(before, weights(model))
    observation = model.get_env().reset()
    action, _ = Dreamer.load(folder / "agent").predict(observation, deterministic=True)
    assert np.array_equal(action, model.predict(observation, deterministic=True)[0])
    assert env.action_space.contains(action[0])


def assert_passes_the_env_checker(env, **kwargs):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="gymnasium")
        warnings.filterwarnings("ignore", ".*(infinity|different from the unwrapped|symmetric and normalized)")
        check_env(env, **kwargs)
