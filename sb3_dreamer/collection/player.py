"""Any SB3 agent playing an env, outside training."""

import inspect
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv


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

    If the env has ``action_masks()`` and ``predict`` takes them, as in sb3-contrib, it passes them on.
    """

    def __init__(self, model: PolicyPredictor, env: VecEnv, deterministic: bool) -> None:
        self._model, self._env, self._deterministic = model, env, deterministic
        self._is_masked = "action_masks" in inspect.signature(model.predict).parameters and env.has_attr("action_masks")
        self._observation: Any = env.reset()
        self._state: tuple[np.ndarray, ...] | None = None
        self._starts = np.ones(env.num_envs, bool)

    def step(self) -> Played:
        """Take one step in each env."""
        masks = {"action_masks": np.stack(self._env.env_method("action_masks"))} if self._is_masked else {}
        before = self._observation
        actions, self._state = self._model.predict(before, self._state, self._starts, self._deterministic, **masks)
        self._observation, rewards, self._starts, infos = self._env.step(actions)
        return Played(before, actions, self._observation, rewards, self._starts, infos)
