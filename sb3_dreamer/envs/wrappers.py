"""Wrappers that change how an env is stepped and reset, where Gymnasium and SB3 have none that fits."""

import copy
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

from sb3_dreamer.errors import DreamerError


class CopyFinalObservation(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """A VecEnv resets before it hands over the final observation, which an env that reuses its array has then lost."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return (
            copy.deepcopy(observation) if terminated or truncated else observation,
            reward,
            terminated,
            truncated,
            info,
        )


class RepeatAction(wrappers.RepeatAction):
    """Also states the frame rate of a video with one frame for each agent step."""

    def __init__(self, env: gym.Env, num_repeats: int) -> None:
        super().__init__(env, num_repeats)
        if env.metadata.get("render_fps"):
            self.metadata = {**env.metadata, "render_fps": env.metadata["render_fps"] / num_repeats}


class RescaleAction(wrappers.RescaleAction):
    """Offers actions in [-1, 1], and reports an executed ``info["action"]`` on that scale too."""

    def __init__(self, env: gym.Env) -> None:
        space = env.action_space
        if not (isinstance(space, spaces.Box) and space.is_bounded() and np.issubdtype(space.dtype, np.floating)):
            raise DreamerError(f"rescale_action=True needs a bounded Box of floats, and the action space is {space}.")
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env, np.float32(-1), np.float32(1))
        self._inner = space

    def action(self, action: Any) -> np.ndarray:
        inner = self._inner
        return np.clip(super().action(action), inner.low, inner.high).astype(inner.dtype)  # rounding can overshoot

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        if "action" in info:
            inner = self._inner
            share = (np.reshape(info["action"], inner.shape) - inner.low) / (inner.high - inner.low)
            info = {**info, "action": (2 * share - 1).astype(inner.dtype)}
        return observation, reward, terminated, truncated, info


class RandomNoops(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Begins each episode with 0 to ``most`` frames of the zero action. SB3's is for Atari only, and never draws 0."""

    def __init__(self, env: gym.Env, most: int) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, most=most)
        super().__init__(env)
        space = env.action_space
        self._noop = np.zeros(space.shape or (), space.dtype)[()]
        if not space.contains(self._noop):
            raise DreamerError(f"noop_max needs an action space that holds the zero action, and {space} does not.")
        self._most, self._rng = most, np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng(seed).spawn(1)[0]  # independent of the env's, which has the same seed
        observation, info = self.env.reset(seed=seed, options=options)
        for _ in range(self._rng.integers(self._most + 1)):
            observation, _, terminated, truncated, latest = self.env.step(self._noop)
            info = {**info, **latest}
            if terminated or truncated:
                observation, info = self.env.reset(options=options)
        return observation, info
