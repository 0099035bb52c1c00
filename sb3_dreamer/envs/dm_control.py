"""DeepMind Control, through Shimmy."""

import importlib
import warnings
from typing import Any

import gymnasium as gym

from sb3_dreamer.envs.rendering import RENDERING_ADVICE, prepare_mujoco
from sb3_dreamer.errors import DreamerError

PREFIX = "dm_control/"
ACTION_REPEAT = 2


def register() -> None:
    """Register Shimmy's ids with Gymnasium."""
    prepare_mujoco()
    importlib.import_module("shimmy")


def make(env_id: str, image_size: int | None, **kwargs: Any) -> gym.Env:
    """Make a task that renders from the benchmark's camera, at ``image_size`` if that is given."""
    camera = {"camera_id": 2 if env_id.startswith(f"{PREFIX}quadruped") else 0}
    size = {} if image_size is None else {"height": image_size, "width": image_size}
    render_kwargs = {**camera, **size, **kwargs.pop("render_kwargs", {})}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*settotalmass")  # from the suite's own model files
        env = gym.make(env_id, **{"render_mode": "rgb_array", **kwargs}, render_kwargs=render_kwargs)
    if image_size is not None:
        try:
            env.unwrapped.render()
        except Exception as error:  # each back end fails with a type of its own
            raise DreamerError(f"{env_id} cannot render ({error}). {RENDERING_ADVICE}") from error
    return env
