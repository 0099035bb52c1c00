"""MinAtar: five Atari games on a 10 x 10 grid, with one channel of booleans for each kind of object."""

from typing import Any

import gymnasium as gym
import numpy as np
from minatar.gym import register_envs

from sb3_dreamer.envs.options import Request
from sb3_dreamer.envs.suites import registered

_CELL_PIXELS = 16


def make(request: Request, **kwargs: Any) -> gym.Env:
    """Make a game as its authors registered it, with sticky actions."""
    return RepeatableGame(registered.make(request, **{"disable_env_checker": True, **kwargs}))


class RepeatableGame(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Lets a seed decide the whole episode, and renders bytes where MinAtar gives one float pixel for each cell."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.metadata = {**env.metadata, "render_fps": 20}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.get_wrapper_attr("game").last_action = 0  # or it could stick from the episode before
        return self.env.reset(seed=seed, options=options)

    def render(self) -> Any:
        frame: Any = self.env.render()
        if self.render_mode != "rgb_array":
            return frame
        return (255 * frame).round().astype(np.uint8).repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)


if "MinAtar/Breakout-v1" not in gym.registry:
    register_envs()
