"""Which observations replay keeps raw under ``VecNormalize``."""

from collections.abc import Hashable

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dreamer.spaces.observations import Entries, subspaces


def raw_keys(vec_normalize: VecNormalize | None, space: spaces.Space) -> list[Hashable]:
    """List the entries that are stored raw and normalised when sampled, with the statistics of that moment.

    The list is empty if a wrapper outside ``VecNormalize`` reshapes them, since the statistics then do not fit.
    """
    if vec_normalize is None or not vec_normalize.norm_obs:
        return []
    inner, outer = subspaces(vec_normalize.observation_space), subspaces(space)
    keys: list[Hashable] = [None] if vec_normalize.norm_obs_keys is None else list(vec_normalize.norm_obs_keys)
    return keys if all(key in outer and outer[key].shape == inner[key].shape for key in keys) else []


def normalize(vec_normalize: VecNormalize, entries: Entries, keys: list[Hashable], undo: bool = False) -> Entries:
    """Normalise the entries named by :func:`raw_keys`, or ``undo`` that. The others pass through."""
    if not keys:
        return entries
    convert = vec_normalize.unnormalize_obs if undo else vec_normalize.normalize_obs
    if keys == [None]:
        return {None: convert(entries[None])}  # type: ignore[dict-item]
    return {**entries, **convert({key: entries[key] for key in keys})}  # type: ignore[dict-item,misc]
