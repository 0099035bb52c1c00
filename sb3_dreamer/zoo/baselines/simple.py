"""Policies that observe nothing. An agent that does not beat them has learnt nothing, whatever its return."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

_MOST_CANDIDATES, _FINALISTS = 32, 3


class Blind:
    """Takes ``action`` at every step, or a random one if that is ``None`` or masked out."""

    def __init__(self, env: VecEnv, seed: int, action: Any = None) -> None:
        self._space, self._count, self.action = copy.deepcopy(env.action_space), env.num_envs, action
        self._space.seed(seed)

    def predict(self, *_: Any, action_masks: np.ndarray | None = None) -> tuple[np.ndarray, None]:
        """Act as an SB3 policy does."""
        masks = [None] * self._count if action_masks is None else action_masks
        return np.array([self._choose(mask) for mask in masks]), None

    def _choose(self, mask: np.ndarray | None) -> Any:
        space: Any = self._space
        if mask is None:
            return space.sample() if self.action is None else self.action
        is_single = isinstance(space, spaces.Discrete)
        parts = np.split(mask.ravel().astype(np.int8), [] if is_single else space.nvec.cumsum()[:-1])
        if self.action is not None and all(map(np.take, parts, np.ravel(self.action - space.start))):
            return self.action
        return space.sample(parts[0] if is_single else tuple(parts))


def best_constant(env: VecEnv, seed: int, score: Callable[[Blind, int], float], episodes: int) -> Blind:
    """Try a grid of actions on two episodes each, and the best few on more. ``score`` plays that many."""
    policies = [Blind(env, seed, action) for action in _candidates(copy.deepcopy(env.action_space))]
    finalists = sorted(policies, key=lambda policy: -score(policy, 2))[:_FINALISTS]
    return max(finalists, key=lambda policy: score(policy, episodes))


def _candidates(space: Any) -> list[Any]:
    space.seed(0)
    chosen: list[Any] = []
    if isinstance(space, spaces.Box) and space.is_bounded():
        size = space.low.size
        levels = np.linspace(0, 1, {1: 17, 2: 5}.get(size, 3))
        grid = itertools.product(levels, repeat=size) if size <= 3 else [[level] * size for level in levels]
        chosen = [
            (space.low + np.reshape(at, space.shape) * (space.high - space.low)).astype(space.dtype) for at in grid
        ]
        if size <= 3:
            return chosen
    drawn = {repr(action): action for action in (space.sample() for _ in range(20 * _MOST_CANDIDATES))}
    return [*chosen, *drawn.values()][:_MOST_CANDIDATES]
