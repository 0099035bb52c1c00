"""Any SB3 agent playing an env, outside training."""

import inspect
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.collection.masks import offers_masks
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.spaces.actions import action_codec
from sb3_dreamer.spaces.masks import MASKS, checked_masks


class Played(NamedTuple):
    """One step of all envs."""

    before: Any
    actions: np.ndarray
    after: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]


class Player:
    """Resets the env, and then carries the agent's state from step to step.

    If the env has ``action_masks()`` and ``predict`` takes them, as in sb3-contrib, it passes them on, but not to a
    Dreamer that has learnt without them.
    """

    def __init__(self, model: PolicyPredictor, env: VecEnv, deterministic: bool) -> None:
        self._model, self._env, self._deterministic = model, env, deterministic
        policy = getattr(model, "policy", model)
        is_unmasked = isinstance(policy, DreamerPolicy) and policy.mask_head is None
        is_masked = not is_unmasked and MASKS in inspect.signature(model.predict).parameters and offers_masks(env)
        self._classes = action_codec(env.action_space).classes if is_masked else None
        self._observation: Any = env.reset()
        self._state: tuple[np.ndarray, ...] | None = None
        self._starts = np.ones(env.num_envs, bool)

    def step(self) -> Played:
        """Take one step in each env."""
        before, masks = self._observation, {}
        if self._classes is not None:
            masks[MASKS] = checked_masks(f"{MASKS}()", self._env.env_method(MASKS), self._classes, self._env.num_envs)
        actions, self._state = self._model.predict(before, self._state, self._starts, self._deterministic, **masks)
        self._observation, rewards, self._starts, infos = self._env.step(actions)
        return Played(before, actions, self._observation, rewards, self._starts, infos)
