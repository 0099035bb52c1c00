"""The wrappers that Gymnasium and SB3 lack."""

import copy
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from PIL import Image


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


class PixelObservation(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Replaces the observation by a square rendering. Gymnasium's resizing wrapper would need OpenCV."""

    def __init__(self, env: gym.Env, size: int) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, size=size)
        super().__init__(env)
        self._size = size, size
        self.observation_space = gym.spaces.Box(0, 255, (*self._size, 3), np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        frame = np.ascontiguousarray(self.env.render())
        if frame.shape[:2] == self._size:
            return frame
        return np.array(Image.fromarray(frame).resize(self._size, Image.Resampling.BILINEAR))
