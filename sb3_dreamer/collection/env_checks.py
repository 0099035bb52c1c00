"""Refusing what envs must not return, before any of it is stored, and noticing that someone else has stepped them."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.spaces.checks import BadValueError, check_values, checked_observation, entry_name
from sb3_dreamer.spaces.observations import Entries, ObservationCodec


@contextmanager
def blaming_env(step: int, index: int | None = None) -> Iterator[None]:
    """Say when a bad value came, and from which env if that is known."""
    try:
        yield
    except BadValueError as error:
        env = "An env" if index is None else f"Env {index}"
        raise DreamerError(
            f"{env} returned a bad value at step {step}: {error} It was not stored, and the weights are intact."
        ) from None


def checking_each_env(env: VecEnv) -> VecEnv:
    """Give what to step in place of ``env``. Only a bare ``DummyVecEnv`` has a stricter form."""
    return _StrictDummyVecEnv(env) if type(env) is DummyVecEnv else env


class _StrictDummyVecEnv(DummyVecEnv):
    """A view of a ``DummyVecEnv``, with all its state, that checks each observation where that one would round it."""

    def __init__(self, env: DummyVecEnv) -> None:
        self.__dict__ = vars(env)

    def _save_obs(self, env_idx: int, obs: Any) -> None:
        name = "observation" if self.num_envs == 1 else f"env {env_idx}'s observation"
        super()._save_obs(env_idx, checked_observation(obs, self.observation_space, name))


def checked_batch(name: str, values: Any, space: Any, count: int, step: int) -> np.ndarray:
    """Check the values of ``count`` envs, and give them as (count, *space.shape)."""
    batch = np.asarray(values)
    try:
        if batch.shape == (count, *space.shape):
            check_values(name, batch, space)
            return batch
    except BadValueError:
        pass  # go through the envs, to name the one at fault
    for index in range(count):
        with blaming_env(step, index):
            check_values(name, np.asarray(checked_observation(batch[index], space, name)), space)
    return batch.reshape(count, *space.shape)


def checked_entries(entries: Entries, codec: ObservationCodec, count: int, step: int) -> Entries:
    """Do :func:`checked_batch` for each entry of an observation."""
    return {
        key: checked_batch(entry_name("observation", key), entries[key], space, count, step)
        for key, space in codec.entries.items()
    }


class EnvSnapshot:
    """Tells whether envs were stepped or reset since it was taken, by what those calls leave in their attributes.

    :param predictions: The policy's calls of ``predict`` so far
    """

    def __init__(self, env: VecEnv, predictions: int) -> None:
        self._env, self._predictions = env, predictions
        self._results, self._attributes = self._latest_results(), self._attributes_of_first_env()

    def is_outdated(self, env: VecEnv, predictions: int) -> bool:
        """Compare with the present."""
        if env is not self._env:
            return False
        if any(map(operator.is_not, self._results, self._latest_results())):
            return True
        # The env inside can be used behind the VecEnv's back. But a curriculum changes its attributes too, so that
        # counts only if the policy has been acting.
        has_acted = predictions - self._predictions > 1
        return has_acted and any(map(operator.is_not, self._attributes, self._attributes_of_first_env()))

    def _latest_results(self) -> list[Any]:
        found, layer = [], self._env
        while isinstance(layer, VecEnv):
            attributes: Any = vars(layer)
            found += [attributes.get("actions"), *attributes.get("reset_infos", ())[:1]]
            layer = attributes.get("venv")
        return found

    def _attributes_of_first_env(self) -> list[Any]:
        found: list[Any] = []
        layer: Any = self._env
        while hasattr(layer, "__dict__"):
            attributes: Any = vars(layer)
            if not isinstance(layer, VecEnv):
                found += attributes.values()
            envs = attributes.get("envs")
            layer = envs[0] if isinstance(envs, list) else attributes.get("venv", attributes.get("env"))
        return found
