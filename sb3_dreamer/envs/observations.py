"""Wrappers that change what is observed."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image

from sb3_dreamer.envs.options import Size
from sb3_dreamer.errors import HOW_TO_RENDER, DreamerError
from sb3_dreamer.spaces.images import with_channels_last


def is_picture(space: gym.Space) -> bool:
    """Tell whether a space holds one grey or RGB picture."""
    if not (isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) in (2, 3)):
        return False
    *sides, channels = with_channels_last(space.low).shape
    return channels in (1, 3) and min(sides) >= 8


def is_nested(space: gym.Space) -> bool:
    """Tell whether a space is a Tuple, or a Dict with more levels than one."""
    inner = space.values() if isinstance(space, spaces.Dict) else ()
    return isinstance(space, spaces.Tuple) or any(isinstance(entry, spaces.Dict | spaces.Tuple) for entry in inner)


def _leaves(space: gym.Space, path: tuple = ()) -> Iterator[tuple[tuple, gym.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, entry in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(entry, (*path, key))
    else:
        yield path, space


class FlattenToDict(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Makes one Dict of Tuples and Dicts, with keys like ``"arm/0"``. Gymnasium's flattening would lose images."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self._paths: dict[str, tuple] = {}
        entries = {}
        for path, entry in _leaves(env.observation_space):
            key = "/".join(map(str, path))
            if key in entries:
                raise DreamerError(f"Two observation entries would both be named {key!r}. Rename one of them.")
            self._paths[key], entries[key] = path, entry
        self.observation_space = spaces.Dict(entries)

    def observation(self, observation: Any) -> dict[str, Any]:
        entries = dict.fromkeys(self._paths, observation)
        for key, path in self._paths.items():
            for part in path:
                entries[key] = entries[key][part]
        return entries


class PixelObservation(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Observes the env's own picture or else a rendering, resized and then cropped. Gymnasium's would need OpenCV."""

    def __init__(self, env: gym.Env, size: Size, crop: Size, grayscale: bool, keep_state: bool) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, size=size, crop=crop, grayscale=grayscale, keep_state=keep_state)
        super().__init__(env)
        state: Any = env.observation_space
        self.renders = not is_picture(state)
        if self.renders and env.render_mode != "rgb_array":
            raise DreamerError(
                f"pixels=True needs render_mode='rgb_array', and {env.unwrapped} has {env.render_mode!r}. "
                + HOW_TO_RENDER
            )
        grayscale = grayscale or (not self.renders and with_channels_last(state.low).shape[2] != 3)
        self._size, self._mode, self._keep_state = size, "L" if grayscale else "RGB", keep_state
        top, left = ((side - kept) // 2 for side, kept in zip(size, crop, strict=True))
        self._window = np.s_[top : top + crop[0], left : left + crop[1]]
        pixels = spaces.Box(0, 255, (*crop, 1 if grayscale else 3), np.uint8)
        if keep_state and not self.renders:
            raise DreamerError(f"keep_state=True has nothing to keep: {env.unwrapped} observes only a picture.")
        if keep_state and "pixels" in _entries(state):
            raise DreamerError("The observation has an entry named 'pixels' already. Rename it, or drop keep_state.")
        self.observation_space = spaces.Dict({**_entries(state), "pixels": pixels}) if keep_state else pixels

    def observation(self, observation: Any) -> Any:
        frame: Any = self.env.render() if self.renders else with_channels_last(observation)
        if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.ndim in (2, 3)):
            raise DreamerError(f"pixels=True needs {self.unwrapped}.render() to return an RGB array of uint8.")
        image = Image.fromarray(frame[..., 0] if frame.shape[2:] == (1,) else frame)
        image = image.resize(self._size[::-1], Image.Resampling.BILINEAR).convert(self._mode)
        pixels = np.atleast_3d(np.asarray(image)[self._window]).copy()
        return {**_entries(observation), "pixels": pixels} if self._keep_state else pixels


def _entries(state: Any) -> dict[Any, Any]:
    return dict(state) if isinstance(state, dict | spaces.Dict) else {"state": state}


class MaxOfTwoFrames(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Shows the sprites that are drawn only on every other frame.

    The wrappers of Gymnasium and SB3 tie this to their own frame skip, and show an old frame at an episode's end.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        self._last, info = self.env.reset(seed=seed, options=options)
        return self._last.copy(), info

    def observation(self, observation: np.ndarray) -> np.ndarray:
        pooled, self._last = np.maximum(self._last, observation), observation
        return pooled
