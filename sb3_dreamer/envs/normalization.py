"""Scaling observations by fixed statistics, measured on random actions."""

import copy
import json
import secrets
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers.utils import RunningMeanStd

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.atomic import replacing

Statistics = dict[str, dict[str, Any]]
"""The ``"mean"`` and ``"std"`` of each entry, as lists."""

WHOLE = "observation"  # the name of a space that is no Dict


def _named(value: Any) -> dict[Any, Any]:
    return dict(value) if isinstance(value, dict | spaces.Dict) else {WHOLE: value}


def _float_entries(space: gym.Space) -> dict[Any, spaces.Box]:
    boxes = {key: entry for key, entry in _named(space).items() if isinstance(entry, spaces.Box)}
    return {key: box for key, box in boxes.items() if np.issubdtype(box.dtype, np.floating)}


class Standardize(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Scales each entry of floats. Gymnasium's ``NormalizeObservation`` takes no Dict, and blows up constant values."""

    def __init__(self, env: gym.Env, statistics: Statistics) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, statistics=statistics)
        super().__init__(env)
        self.observation_statistics = statistics
        entries, self._scales = _named(env.observation_space), {}
        for key, box in _float_entries(env.observation_space).items():
            mean, std = (np.array(statistics[str(key)][name], float) for name in ("mean", "std"))
            if not (mean.shape == std.shape == box.shape and np.isfinite([mean, std]).all() and (std > 0).all()):
                raise DreamerError(f"{key!r} needs a finite mean and a positive std of shape {box.shape}")
            entries[key], self._scales[key] = spaces.Box(-np.inf, np.inf, box.shape, np.float32), (mean, std)
        self._is_dict = isinstance(env.observation_space, spaces.Dict)
        self.observation_space = spaces.Dict(entries) if self._is_dict else entries[WHOLE]

    def observation(self, observation: Any) -> Any:
        entries = _named(observation)
        for key, (mean, std) in self._scales.items():
            entries[key] = np.asarray((entries[key] - mean) / std, np.float32)
        return entries if self._is_dict else entries[WHOLE]


def normalized(env: gym.Env, steps: int, path: Path | None) -> gym.Env:
    """Scale by the statistics in ``path``. If there are none yet, measure them over ``steps`` and put them there."""
    if not _float_entries(env.observation_space):
        raise DreamerError(f"Only observations of floats are normalised, and {env.observation_space} has none.")
    if path is None:
        return Standardize(env, _measure(env, steps))
    if not path.exists():
        if not steps:
            raise DreamerError(f"There is no statistics_file {str(path)!r}. Give normalize_steps to have it written.")
        _write(path, _measure(env, steps))
    try:
        return Standardize(env, json.loads(path.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DreamerError(
            f"{str(path)!r} holds no statistics of this env ({error!r}). Name another statistics_file, or delete it."
        ) from error


def _measure(env: gym.Env, steps: int) -> Statistics:
    """Seeds are fixed, so that workers and evaluation envs arrive at the same numbers."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    moments = {key: RunningMeanStd(1e-12, box.shape) for key, box in _float_entries(env.observation_space).items()}
    observation, _ = env.reset(seed=0)
    for _ in range(steps):
        for key, running in moments.items():
            running.update(np.array([_named(observation)[key]], float))
        observation, _, terminated, truncated, _ = env.step(actions.sample())
        if terminated or truncated:
            observation, _ = env.reset()
    env.reset(seed=secrets.randbits(31))  # or else all unseeded envs would go on to play the same episodes
    # What random actions never move may well move later, so it keeps its scale.
    return {
        str(key): {"mean": running.mean.tolist(), "std": np.where(running.var > 1e-8, running.var**0.5, 1).tolist()}
        for key, running in moments.items()
    }


def _write(path: Path, statistics: Statistics) -> None:
    """Workers may race here. None of them sees half a file, or replaces one that another has finished."""
    try:
        if not path.exists():
            with replacing(path) as file:
                file.write(json.dumps(statistics).encode())
    except OSError as error:
        raise DreamerError(f"Cannot write the statistics_file {str(path)!r}: {error}") from error
