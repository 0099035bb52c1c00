"""Replay under ``VecNormalize``: rows are stored raw, and normalised with the statistics of the moment of sampling."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from stable_baselines3.common import vec_env

from sb3_dreamer.spaces.observations import Entries

_KEEP_VALUES = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder, vec_env.VecTransposeImage)


class Normalization:
    """Converts between what the agent sees and what replay stores. Without a ``VecNormalize``, they are the same.

    :param env: The agent's env, with all its wrappers
    """

    def __init__(self, env: vec_env.VecEnv | None) -> None:
        self._wrapper: Any = None if env is None else vec_env.unwrap_vec_normalize(env)
        self.normalized_keys: list[Any] = []
        if self._wrapper is not None and self._wrapper.norm_obs:
            keys = self._wrapper.norm_obs_keys
            self.normalized_keys = [None] if keys is None else keys
        while isinstance(env, _KEEP_VALUES):
            env = env.venv
        # What another wrapper has made of the normalised values cannot be undone, so that is stored as seen.
        self.is_reversible = env is self._wrapper or not self.normalized_keys
        self._keys = self.normalized_keys if self.is_reversible else []

    def warn_if_unfitted(self) -> None:
        """Say so if the wrapper has seen no step, and would only clip."""
        wrapper = self._wrapper
        if wrapper is not None and (wrapper.norm_obs or wrapper.norm_reward) and wrapper.ret_rms.count < 1:
            warnings.warn(
                "VecNormalize has no statistics yet, so it only clips the recorded observations and rewards. Leave it "
                "out, since Dreamer scales its inputs itself, or load its statistics.",
                stacklevel=3,
            )

    def snapshot(self) -> Self:
        """Copy the statistics as they are now, for use while the env goes on changing them."""
        return copy.deepcopy(self)  # VecNormalize leaves its env out of a copy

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

    def undo_for_reward(self, seen: np.ndarray) -> np.ndarray:
        """Undo that, but for the clip."""
        return seen if self._wrapper is None else self._wrapper.unnormalize_reward(seen)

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

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Keep a step that is refused out of the running statistics, where one NaN would stay for good."""
        if self._wrapper is None:
            yield
            return
        moments = getattr(self._wrapper, "obs_rms", {})
        holders = [*(moments.values() if isinstance(moments, dict) else [moments]), self._wrapper.ret_rms]
        before = [vars(holder).copy() for holder in holders]
        try:
            yield
        except BaseException:
            for holder, values in zip(holders, before, strict=True):
                vars(holder).update(values)
            raise

    def _convert(self, entries: Entries, convert: Callable[[Any], Any]) -> Entries:
        if None in entries:
            return {None: convert(entries[None])}
        return {**entries, **convert({key: entries[key] for key in self._keys})}
