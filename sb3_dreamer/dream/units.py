"""Between the env's own units and the networks'."""

import copy
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import Tensor

from sb3_dreamer.maths.records import Observation
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.spaces.observations import Entries, subspaces


class Units:
    """Converts arrays with any leading axes. Entries are as replay stores them: raw, but in the agent's layout.

    :param env: The agent's env, for its ``VecNormalize``
    """

    def __init__(self, policy: DreamerPolicy, env: VecEnv | None) -> None:
        self._policy = policy
        self._normalization = Normalization(env)
        self._vec_normalize = None if env is None else unwrap_vec_normalize(env)

    def observation_to_model(self, entries: Entries) -> Observation:
        """Give what the encoder takes."""
        return self._policy.observations.to_tensors(self._normalization.apply(entries), self._policy.device)

    def observation_to_env(self, prediction: Observation) -> Entries:
        """Undo that, for what the world model decodes."""
        codec = self._policy.observations
        entries = self._normalization.undo(codec.from_tensors(prediction))
        return {key: _as_dtype(entries[key], space) for key, space in codec.entries.items()}

    def action_to_model(self, actions: np.ndarray) -> Tensor:
        """Give (..., A). Continuous actions are clipped, as the model has seen none past the bounds."""
        codec = self._policy.actions
        return codec.to_model(np.asarray(codec.clipped(codec.from_env(actions))), self._policy.device)

    def action_to_env(self, action: Tensor) -> np.ndarray:
        """Undo that for (B, A)."""
        return self._policy.actions.to_env(self._policy.actions.to_stored(action))

    def reward_to_env(self, reward: Tensor, transform: str) -> np.ndarray:
        """Undo the agent's own scaling, and then ``VecNormalize``."""
        return self.return_to_env(self._policy.world_model.preprocessor.unscale_reward(reward, transform))

    def return_to_env(self, total: Tensor) -> np.ndarray:
        """Undo ``VecNormalize`` for a sum of rewards, which it scales but never shifts."""
        array = total.cpu().numpy()
        if self._vec_normalize is not None:
            array = self._vec_normalize.unnormalize_reward(array)
        return array.astype(np.float32)


def with_channels_last(entries: Entries, keys: Iterable[Hashable]) -> Entries:
    """Undo SB3's transposition of the images ``keys``."""
    return entries | {key: np.ascontiguousarray(np.moveaxis(entries[key], -3, -1)) for key in keys}


def space_with_channels_last(space: spaces.Space, keys: Iterable[Hashable]) -> spaces.Space:
    """Do the same to a copy of their space."""
    result: Any = copy.deepcopy(space)
    for key in keys:
        channels, *sides = subspaces(space)[key].shape
        image = spaces.Box(0, 255, (*sides, channels), np.uint8)
        if key is None:
            return image
        result[key] = image
    return result


def _as_dtype(values: np.ndarray, space: Any) -> np.ndarray:
    if isinstance(space, spaces.Box) and space.dtype.kind != "f":
        values = values.round().clip(space.low, space.high)
    return values.astype(space.dtype)
