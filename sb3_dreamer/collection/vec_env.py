"""Turning what the user passes as ``env`` into a VecEnv that Dreamer can train on."""

import math
import warnings
from collections.abc import Hashable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecTransposeImage,
    is_vecenv_wrapped,
    unwrap_vec_wrapper,
)

from sb3_dreamer.config.presets import Task
from sb3_dreamer.envs.make import make_env
from sb3_dreamer.envs.options import MOST_ENVS
from sb3_dreamer.envs.wrappers import CheckedEnv
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.spaces.actions import action_codec
from sb3_dreamer.spaces.checks import require_real_bounds
from sb3_dreamer.spaces.composite import parts_of
from sb3_dreamer.spaces.images import channels_come_first, is_image, shape_before_transposing
from sb3_dreamer.spaces.maps import find_map
from sb3_dreamer.spaces.observations import ObservationCodec, check_observation_space, subspaces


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
    for _, part in parts_of(env.action_space):
        if isinstance(part, gym.spaces.Box):
            require_real_bounds(part)
    if isinstance(env, gym.Env):
        single: gym.Env = CheckedEnv(env)
        if monitor and not is_wrapped(env, Monitor):
            single = Monitor(single)
        env = DummyVecEnv([lambda: single])
    if env.num_envs > MOST_ENVS:
        raise DreamerError(f"There are {env.num_envs:,} envs, and the limit is {MOST_ENVS:,}. From 1 to 16 is usual.")
    _keep_supersuit_time_limits(env)
    _check_normalization(env)
    # Any layout works here. Transposing where SB3 does keeps saved agents and the zoo's envs interchangeable.
    images = [space.shape for space in subspaces(env.observation_space).values() if is_image_space(space)]
    all_last = all(not channels_come_first(shape) and shape[0] > min(shape) for shape in images)
    return VecTransposeImage(env) if images and all_last and not is_vecenv_wrapped(env, VecTransposeImage) else env


def describe_task(env: VecEnv) -> Task:
    """Gather what a preset may depend on."""
    codec = ObservationCodec(env.observation_space)
    groups, channels = codec.discrete_shapes.values(), sum(shape[-1] for shape in codec.image_shapes.values())
    boxes = [part.space for part in parts_of(env.action_space) if isinstance(part.space, gym.spaces.Box)]
    variables, classes = sum(count for _, count in groups), sum(map(math.prod, groups))
    continuous, layout = sum(math.prod(box.shape) for box in boxes), find_map(codec)
    grid_flags = 0 if layout is None or layout.is_guess else layout.flags
    return Task(codec.vector_size, variables, classes, channels, continuous, layout is not None, grid_flags)


def transposed_keys(space: gym.Space, env: VecEnv | None) -> list[Hashable]:
    """Name the images of the agent's ``space`` that the env gives with channels last, and SB3 makes channel-first."""
    images = {key: entry.shape for key, entry in subspaces(space).items() if shape_before_transposing(entry)}
    if env is None:  # a saved agent does not say, and few envs give channels first
        return list(images)
    if (wrapper := unwrap_vec_wrapper(env, VecTransposeImage)) is None:
        return []
    inner, outer = subspaces(wrapper.venv.observation_space), subspaces(wrapper.observation_space)
    return [key for key, shape in images.items() if key in outer and inner[key].shape != outer[key].shape == shape]


class _MarksTimeLimits:
    """Goes under SuperSuit's adapter for SB3, which merges truncation into ``done`` and leaves no trace of it."""

    def __init__(self, envs: Any) -> None:
        self._envs, self._seed = envs, None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_envs"), name)

    def seed(self, seed: Any = None) -> list[Any]:
        self._seed = seed
        return [seed] * self._envs.num_envs

    def reset(self) -> Any:
        seed, self._seed = self._seed, None
        return self._envs.reset(seed=seed)

    def step_wait(self) -> tuple[Any, ...]:
        *result, terminated, truncated, infos = self._envs.step_wait()
        is_cut = np.logical_and(truncated, np.logical_not(terminated)).tolist()
        infos = [info | {"TimeLimit.truncated": cut} for info, cut in zip(infos, is_cut, strict=True)]
        return *result, terminated, truncated, infos


def _keep_supersuit_time_limits(env: Any) -> None:
    while isinstance(env, VecEnvWrapper):
        if type(env).__module__.startswith("supersuit.") and not isinstance(env.venv, _MarksTimeLimits):
            env.venv = _MarksTimeLimits(env.venv)  # type: ignore[assignment]
        env = env.venv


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
