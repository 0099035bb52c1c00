"""Refusing what an env must not return, before any of it is stored."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.spaces.observations import Entries, subspaces

_LARGEST = np.finfo(np.float32).max  # replay holds float32


def refuse_non_finite(what: str, entries: Entries, step: int) -> None:
    """Check arrays that have one row for each env."""
    for key, values in entries.items():
        if values.dtype.kind == "f" and not (finite := np.abs(values) <= _LARGEST).all():
            fault = f"a NaN or infinite {what}{_entry(key)}"
            raise refusal(np.argwhere(~finite)[0, 0], fault, step, "Make the env return finite float32 numbers.")


def refuse_wrong_shape(observation: Any, space: spaces.Space, index: int, step: int) -> None:
    """Check one env's observation. As in SB3, leading axes of length 1 make no difference."""
    for key, entry in subspaces(space).items():
        if key is not None and not (isinstance(observation, Mapping) and key in observation):
            raise refusal(index, f"an observation without the entry {key!r}", step, "Make it match its space.")
        shape = np.shape(observation if key is None else observation[key])
        if shape != entry.shape and entry.shape is not None and _trimmed(shape) != _trimmed(entry.shape):
            fault = f"an observation{_entry(key)} of shape {shape}"
            raise refusal(index, fault, step, f"Make it match its space, which has shape {entry.shape}.")


@contextmanager
def shapes_checked(env: VecEnv, step: int) -> Iterator[None]:
    """Look at each env's own observation in a step or a reset. SB3 would broadcast it, or fail naming no env."""
    inner: Any = env.unwrapped
    if isinstance(inner, DummyVecEnv):

        def check_and_save(index: int, observation: Any) -> None:
            refuse_wrong_shape(observation, inner.observation_space, index, step)
            type(inner)._save_obs(inner, index, observation)

        vars(inner)["_save_obs"] = check_and_save
    try:
        yield
    except (ValueError, KeyError, AssertionError) as error:
        # SubprocVecEnv and the wrappers offer no hook, but what they failed on is still in their frames.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").startswith("stable_baselines3.common.vec_env"):
                for index, observation in enumerate(frame.f_locals.get("obs_list", ())):
                    refuse_wrong_shape(observation, inner.observation_space, index, step)
                if isinstance(wrapper := frame.f_locals.get("self"), VecNormalize):
                    for index, info in enumerate(frame.f_locals.get("infos", ())):
                        if "terminal_observation" in info:
                            refuse_wrong_shape(info["terminal_observation"], wrapper.observation_space, index, step)
        raise
    finally:
        vars(inner).pop("_save_obs", None)


def checked_batch(observation: Any, env: VecEnv, step: int) -> Entries:
    """Check what a VecEnv returned, and give its entries."""
    entries = {}
    for key, space in subspaces(env.observation_space).items():
        values = np.asarray(observation if key is None else observation[key])
        if values.shape != (env.num_envs, *space.shape):
            refuse_wrong_shape(values[0] if key is None else {key: values[0]}, _only(key, space), 0, step)
            values = values.reshape(env.num_envs, *space.shape)
        entries[key] = values
    return entries


def refusal(index: int, fault: str, step: int, fix: str) -> DreamerError:
    """Word the error for what env number ``index`` returned."""
    return DreamerError(
        f"Env {index} returned {fault} at step {step}. It was not stored, and the weights are intact. {fix}"
    )


def _only(key: Any, space: spaces.Space) -> spaces.Space:
    return space if key is None else spaces.Dict({key: space})


def _entry(key: Any) -> str:
    return "" if key is None else f" (entry {key!r})"


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _trimmed(shape[1:]) if shape[:1] == (1,) else shape
