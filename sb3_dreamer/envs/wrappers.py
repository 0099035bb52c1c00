"""Wrappers that change how an env is stepped and reset, where Gymnasium and SB3 have none that fits."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.spaces.checks import BadValueError, as_numbers, checked_observation, require_real_bounds


class CheckedEnv(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Makes a loosely written env strict, and refuses what a VecEnv would round or broadcast in silence.

    The env may reuse its arrays, pay rewards of shape (1,), and take no ``options``.

    :param make_env_options: What ``make_env`` was asked for, for an agent to keep
    """

    def __init__(self, env: gym.Env, make_env_options: dict[str, Any] | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, make_env_options=make_env_options)
        super().__init__(env)
        self._space = env.observation_space
        if make_env_options is not None:
            self.make_env_options = make_env_options

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        given = {} if options is None else {"options": options}
        observation, info = self.env.reset(seed=None if seed is None else int(seed), **given)
        return checked_observation(observation, self._space), dict(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not isinstance(reward, float):
            if (array := as_numbers("reward", reward)).size != 1:
                raise BadValueError(f"reward has shape {array.shape}. Make it one number.")
            reward = float(array.item())
        return checked_observation(observation, self._space), reward, bool(terminated), bool(truncated), dict(info)


class RepeatAction(wrappers.RepeatAction):
    """Also states the frame rate of a video with one frame for each agent step."""

    def __init__(self, env: gym.Env, num_repeats: int) -> None:
        super().__init__(env, num_repeats)
        if env.metadata.get("render_fps"):
            self.metadata = {**env.metadata, "render_fps": env.metadata["render_fps"] / num_repeats}


class RescaleAction(gym.ActionWrapper, gym.utils.RecordConstructorArgs):
    """Offers actions in [-1, 1], and reports an executed ``info["action"]`` on that scale too.

    Gymnasium's would send a NaN where an action's two bounds are equal.
    """

    def __init__(self, env: gym.Env) -> None:
        space = env.action_space
        if not (isinstance(space, spaces.Box) and space.is_bounded() and np.issubdtype(space.dtype, np.floating)):
            raise DreamerError(f"rescale_action=True needs a bounded Box of floats, and the action space is {space}.")
        require_real_bounds(space)
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.action_space = spaces.Box(-1, 1, space.shape, space.dtype.type)
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        self._inner, self._middle, self._radius = space, (low + high) / 2, (high - low) / 2

    def action(self, action: Any) -> np.ndarray:
        inner = self._inner
        return np.asarray(np.clip(self._middle + self._radius * action, inner.low, inner.high), inner.dtype)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        if "action" in info:
            offset = np.reshape(info["action"], self._inner.shape) - self._middle
            info = {**info, "action": (offset / np.where(self._radius, self._radius, 1)).astype(self._inner.dtype)}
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
