"""What lies between a simulator and the agent, as JSON that is saved with the agent, and how to build that again."""

import warnings
from typing import Any, TypedDict

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecFrameStack,
    VecNormalize,
    unwrap_vec_normalize,
    unwrap_vec_wrapper,
)

from sb3_dreamer.envs.attributes import env_attribute, frames_per_step
from sb3_dreamer.envs.make import make_env
from sb3_dreamer.envs.normalization import Standardize, Statistics
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.normalization import Normalization

_NORMALIZER_ARGUMENTS = "training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon"


class Preprocessing(TypedDict):
    """All that is known of it."""

    options: dict[str, Any]  # of make_env
    statistics: Statistics | None  # from its normalize_steps
    vec_frame_stack: int | None
    vec_normalize: dict[str, Any] | None  # as describe_vec_normalize gives it


def describe_preprocessing(env: VecEnv) -> Preprocessing:
    """Ask an env how it was built."""
    options = dict(env_attribute(env, "make_env_options") or {})
    options["action_repeat"] = max(options.get("action_repeat", 1), frames_per_step(env))
    stack = unwrap_vec_wrapper(env, VecFrameStack)
    return Preprocessing(
        options=options,
        statistics=env_attribute(env, "observation_statistics"),
        vec_frame_stack=None if stack is None else stack.stacked_obs.n_stack,
        vec_normalize=describe_vec_normalize(env),
    )


def describe_vec_normalize(env: VecEnv) -> dict[str, Any] | None:
    """Give the arguments and the present statistics of an env's ``VecNormalize``, unless a wrapper hides its effect."""
    wrapper: Any = unwrap_vec_normalize(env)
    if wrapper is None or not Normalization(env).is_reversible:
        return None
    moments = {
        name: {field: np.asarray(value).tolist() for field, value in vars(running).items()}
        for name, running in _running_moments(wrapper).items()
    }
    return {"arguments": {name: np.asarray(getattr(wrapper, name)).item() for name in _NORMALIZER_ARGUMENTS}, **moments}


def moments_name(key: Any) -> str:
    """Name an observation entry's statistics in that description."""
    return "observation" if key is None else f"observation.{key}"


def rebuilt_env(env_id: str, saved: Preprocessing | None, saw_normalized: bool) -> gym.Env | VecEnv:
    """Make the env of an id with an agent's preprocessing, or under its suite's protocol if that is not known."""
    if saw_normalized and not (saved and saved["vec_normalize"]):
        raise DreamerError(
            "The agent was trained under a VecNormalize that it could not keep. In place of an id, pass the env with "
            "the same wrappers and statistics."
        )
    if saved is None:
        return make_env(env_id)
    options = dict(saved["options"])
    if saved["statistics"] is None:
        env = make_env(env_id, **options)
    else:
        frame_stack = options.pop("frame_stack", 1)
        env = make_env(Standardize(make_env(env_id, **options), saved["statistics"]), frame_stack=frame_stack)
    envs: VecEnv = DummyVecEnv([lambda: Monitor(env)])
    if saved["vec_frame_stack"]:
        envs = VecFrameStack(envs, saved["vec_frame_stack"])
    return envs if saved["vec_normalize"] is None else _with_vec_normalize(envs, saved["vec_normalize"])


def warn_of_other_preprocessing(saved: Preprocessing, found: Preprocessing) -> None:
    """Point out the differences that an env's spaces do not show."""
    repeats = [each["options"]["action_repeat"] for each in (saved, found)]
    normalized = [
        bool(each["vec_normalize"] and each["vec_normalize"]["arguments"]["norm_obs"]) for each in (saved, found)
    ]
    differences = {
        f"an action repeat of {repeats[0]}, and this env has {repeats[1]}": repeats[0] != repeats[1],
        "other statistics from normalize_steps than this env has": saved["statistics"] != found["statistics"],
        "VecNormalize, and this env has none": normalized[0] and not normalized[1],
    }
    for difference in (text for text, differs in differences.items() if differs):
        warnings.warn(f"The agent was trained with {difference}. Pass the env's id to have it rebuilt.", stacklevel=4)


def _with_vec_normalize(env: VecEnv, description: dict[str, Any]) -> VecNormalize:
    space, keys = env.observation_space, None
    if isinstance(space, gym.spaces.Dict):
        keys = [key for key in space if moments_name(key) in description]
    wrapper = VecNormalize(env, norm_obs_keys=keys, **description["arguments"])
    for name, running in _running_moments(wrapper).items():
        vars(running).update({field: np.array(value)[()] for field, value in description[name].items()})
    return wrapper


def _running_moments(wrapper: Any) -> dict[str, Any]:
    moments = wrapper.obs_rms if wrapper.norm_obs else {}
    by_key = moments if isinstance(moments, dict) else {None: moments}
    return {moments_name(key): running for key, running in by_key.items()} | {"return": wrapper.ret_rms}
