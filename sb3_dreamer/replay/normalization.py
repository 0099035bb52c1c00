"""Replay under ``VecNormalize``: rows are stored raw, and normalised with the statistics of the moment of sampling."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dreamer.spaces.observations import Entries, subspaces


class Normalization:
    """Converts between what the agent sees and what replay stores. Without a ``VecNormalize``, they are the same.

    :param space: The agent's observation space, outside all wrappers
    """

    def __init__(self, wrapper: VecNormalize | None, space: spaces.Space) -> None:
        self._wrapper: Any = wrapper
        self._keys: list[Any] = []
        self.is_reversible = True
        if wrapper is not None and wrapper.norm_obs:
            inner, outer = subspaces(wrapper.observation_space), subspaces(space)
            keys: list[Any] = wrapper.norm_obs_keys if wrapper.norm_obs_keys is not None else [*inner]
            # The statistics do not fit entries that an outer wrapper has reshaped. Those are stored as seen.
            self.is_reversible = all(key in outer and outer[key].shape == inner[key].shape for key in keys)
            self._keys = keys if self.is_reversible else []

    def latest_raw(self, seen: Entries) -> Entries:
        """Copy the env's latest observation, with the raw values in place of the normalised ones."""
        raw = {key: self._wrapper.old_obs if key is None else self._wrapper.old_obs[key] for key in self._keys}
        return {key: np.array(values) for key, values in {**seen, **raw}.items()}

    def latest_raw_reward(self, seen: np.ndarray) -> np.ndarray:
        """Give the env's latest reward before normalisation."""
        return seen if self._wrapper is None else self._wrapper.get_original_reward()

    def apply(self, raw: Entries) -> Entries:
        """Normalise an observation."""
        return self._convert(raw, self._wrapper.normalize_obs) if self._keys else raw

    def apply_to_reward(self, raw: np.ndarray) -> np.ndarray:
        """Normalise rewards."""
        return raw if self._wrapper is None else self._wrapper.normalize_reward(raw)

    def undo(self, seen: Entries) -> Entries:
        """Recover an observation that was normalised within :meth:`unclipped`."""
        return self._convert(seen, self._wrapper.unnormalize_obs) if self._keys else seen

    @contextmanager
    def unclipped(self) -> Iterator[None]:
        """Lift the clip for a step. ``VecNormalize`` keeps no raw final observation, and a clip cannot be undone."""
        if not self._keys:
            yield
            return
        limit, self._wrapper.clip_obs = self._wrapper.clip_obs, math.inf
        try:
            yield
        finally:
            self._wrapper.clip_obs = limit

    def _convert(self, entries: Entries, convert: Callable[[Any], Any]) -> Entries:
        if None in entries:
            return {None: convert(entries[None])}
        return {**entries, **convert({key: entries[key] for key in self._keys})}
