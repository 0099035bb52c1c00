"""Policies that observe nothing. An agent that does not beat them has learnt nothing, whatever its return."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.spaces.actions import BoxActions, action_codec
from sb3_dreamer.spaces.composite import flattened, nested, one_for_each_env

_MOST_CANDIDATES, _FINALISTS = 32, 3


class Blind:
    """Takes ``action`` at every step, or a random one if that is ``None`` or masked out."""

    def __init__(self, env: VecEnv, seed: int, action: Any = None) -> None:
        self._space, self._count, self._rng = env.action_space, env.num_envs, np.random.default_rng(seed)
        self._codec: Any = action_codec(self._space)
        self._flat = None if action is None else flattened("action", action, self._space)

    def __str__(self) -> str:
        if self._flat is None:
            return "random"
        with np.printoptions(precision=2, threshold=8, suppress=True):
            return f"constant {self._flat}"

    def predict(self, *_: Any, action_masks: np.ndarray | None = None) -> tuple[np.ndarray, None]:
        """Act as an SB3 policy does."""
        if self._flat is None:
            stored = self._codec.random(self._count, self._rng)
        else:
            stored = self._codec.from_env(np.stack([self._flat] * self._count))
        if action_masks is not None:
            stored = self._codec.made_legal(stored, action_masks, self._rng)
        return one_for_each_env(self._codec.to_env(stored), self._space), None


def best_constant(env: VecEnv, seed: int, score: Callable[[Blind, int], float], episodes: int) -> Blind:
    """Try a grid of actions on two episodes each, and the best few on more. ``score`` plays that many."""
    policies = [Blind(env, seed, action) for action in _candidates(env.action_space)]
    finalists = sorted(policies, key=lambda policy: -score(policy, 2))[:_FINALISTS]
    return max(finalists, key=lambda policy: score(policy, episodes))


def _candidates(space: Any) -> list[Any]:
    """Choose them in the stored form, whose continuous parts lie in [-1, 1]."""
    codec = action_codec(space)
    drawn = codec.random(20 * _MOST_CANDIDATES, np.random.default_rng(0))
    chosen = list(((2 * drawn).round() / 2).astype(drawn.dtype))  # classes stay, and numbers take five levels
    if isinstance(codec, BoxActions):
        levels = np.linspace(-1, 1, {1: 17, 2: 5}.get(size := codec.size, 3), dtype=np.float32)
        grid = itertools.product(levels, repeat=size) if size <= 3 else [[level] * size for level in levels]
        chosen = [np.reshape(at, space.shape) for at in grid] + chosen * (size > 3)
    distinct = {(action + 0).tobytes(): action for action in codec.to_env(np.stack(chosen))}  # -0.0 + 0 is 0.0
    return [nested(action, space) for action in distinct.values()][:_MOST_CANDIDATES]
