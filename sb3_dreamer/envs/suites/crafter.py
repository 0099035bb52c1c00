"""Crafter, which speaks only the old Gym's interface."""

from typing import Any

import crafter
import gymnasium as gym
import numpy as np

from sb3_dreamer.envs.options import Request
from sb3_dreamer.envs.suites import registered


class _RepeatableGame(crafter.Env):
    def _balance_chunk(self, chunk: Any, objs: Any) -> None:
        # Crafter picks the creature to remove from a set, whose order follows memory addresses.
        super()._balance_chunk(chunk, sorted(objs, key=lambda creature: tuple(creature.pos)))


class CrafterEnv(gym.Env):
    """Death terminates an episode. The arguments are those of ``crafter.Env``."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **kwargs: Any) -> None:
        self.render_mode = render_mode
        self._game = _RepeatableGame(**{"length": None, **kwargs})
        width, height, channels = self._game.observation_space.shape
        self.observation_space = gym.spaces.Box(0, 255, (height, width, channels), np.uint8)
        self.action_space = gym.spaces.Discrete(self._game.action_space.n)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._game._seed, self._game._episode = int(self.np_random.integers(2**31)), 0
        self._frame = self._game.reset()
        return self._frame.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._frame, reward, done, info = self._game.step(int(action))
        dead = info["discount"] == 0
        info["player_pos"] = np.array(info["player_pos"])
        return self._frame.copy(), float(reward), dead, bool(done) and not dead, info

    def render(self) -> Any:
        # Drawing again would use up the game's random numbers, which make the night's noise.
        return self._frame.copy() if self.render_mode else None


def make(request: Request, **kwargs: Any) -> gym.Env:
    """Have the game draw at the size that is observed."""
    size = {"size": request.image_size[::-1]} if request.image_size and min(request.image_size) >= 64 else {}
    return registered.make(request, **{**size, **kwargs})


for _name, _reward in (("CrafterReward-v1", True), ("CrafterNoReward-v1", False)):
    gym.register(_name, f"{__name__}:CrafterEnv", max_episode_steps=10_000, kwargs={"reward": _reward})
