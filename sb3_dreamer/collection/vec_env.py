"""Turning what the user passes as ``env`` into a VecEnv that Dreamer can train on."""

import math
import warnings
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecTransposeImage,
    is_vecenv_wrapped,
)

from sb3_dreamer.config.presets import Task
from sb3_dreamer.envs.attributes import episode_steps
from sb3_dreamer.envs.make import make_env
from sb3_dreamer.envs.wrappers import CopyFinalObservation
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.spaces.actions import action_codec
from sb3_dreamer.spaces.observations import channels_come_first, check_observation_space, is_image, subspaces


def as_vec_env(env: Any, monitor: bool = True) -> VecEnv:
    """Check an id, an env or a VecEnv, and wrap it as SB3 would."""
    if isinstance(env, str):
        env = make_env(env)
    if not isinstance(env, gym.Env | VecEnv):
        raise DreamerError(
            f"env must be an id, a gymnasium.Env or an SB3 VecEnv, not a {type(env).__name__}. "
            "For several envs, use stable_baselines3.common.env_util.make_vec_env."
        )
    check_observation_space(env.observation_space)
    action_codec(env.action_space)
    if isinstance(env, gym.Env):
        single: gym.Env = CopyFinalObservation(env)
        if monitor and not is_wrapped(env, Monitor):
            single = Monitor(single)
        env = DummyVecEnv([lambda: single])
    _check_normalization(env)
    # Any layout works here. Transposing where SB3 does keeps saved agents and the zoo's envs interchangeable.
    images = [space.shape for space in subspaces(env.observation_space).values() if is_image_space(space)]
    all_last = all(not channels_come_first(shape) and shape[0] > min(shape) for shape in images)
    return VecTransposeImage(env) if images and all_last and not is_vecenv_wrapped(env, VecTransposeImage) else env


def describe_task(env: VecEnv) -> Task:
    """Gather what a preset may depend on."""
    entries = subspaces(env.observation_space).values()
    numbers = sum(math.prod(entry.shape) for entry in entries if not is_image(entry))
    return Task(numbers, any(map(is_image, entries)), episode_steps(env))


def _check_normalization(env: VecEnv) -> None:
    normalization = Normalization(env)
    for key, space in subspaces(env.observation_space).items():
        stays_integer = not normalization.is_reversible and space.dtype.kind != "f"
        if key in normalization.normalized_keys and (is_image(space) or stays_integer):
            raise DreamerError(
                f"VecNormalize makes floats of an observation whose space stays {space}. "
                "Leave that one alone with norm_obs=False or norm_obs_keys."
            )
    if not normalization.is_reversible:
        warnings.warn(
            "A wrapper outside VecNormalize may change the observations, so replay keeps them as they were normalised "
            "when collected, and old ones go stale. Make VecNormalize the outermost wrapper, or leave it out: "
            "Dreamer scales its inputs itself.",
            stacklevel=1,
        )
