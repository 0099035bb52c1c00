"""``make_env`` at the bottom of the zoo's envs, for training, evaluation and watching alike."""

import argparse
import importlib
import multiprocessing
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from rl_zoo3.utils import get_wrapper_class
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.envs.make import make_env, register_env
from sb3_dreamer.envs.native_libraries import import_triton_before_mesa
from sb3_dreamer.zoo.reporting import PlacedError, blaming, one_line

_SMALLEST_CNN_INPUT = 36


def import_packages(packages: Sequence[str]) -> None:
    """Import the zoo's known env packages and the user's, which register their ids."""
    import_triton_before_mesa()  # one of them may load Mesa
    for package in ["rl_zoo3.import_envs", *packages]:
        with blaming(f"--gym-packages {package}"):
            importlib.import_module(package)


def register_env_flag(args: argparse.Namespace) -> None:
    """Make ``args.env`` a registered id. The module of a ``module:id`` joins the packages, for later processes."""
    module = args.env.rpartition(":")[0]
    with blaming("--env"):
        args.env = register_env(args.env)
    if module and module not in args.gym_packages:
        args.gym_packages = [*args.gym_packages, module]


def vec_env_maker(env_id: str, algo: str, packages: Sequence[str], append: bool = False) -> Callable[..., VecEnv]:
    """Give a stand-in for the ``make_vec_env`` that the zoo calls. With ``append``, monitor files are continued."""

    def build(**env_kwargs: Any) -> gym.Env:
        import_packages(packages)  # a worker process has yet to
        env = make_env(env_id, **env_kwargs)
        return env if algo == "dreamer" else _without_scalar_entries(env)

    def make(_: Any, monitor_kwargs: Any = None, wrapper_class: Any = None, **kwargs: Any) -> VecEnv:
        monitor_kwargs = {"override_existing": not append, **(monitor_kwargs or {})}
        wrap = wrapper_class and partial(_wrapped, wrapper_class)
        return make_vec_env(build, monitor_kwargs=monitor_kwargs, wrapper_class=wrap, **kwargs)

    multiprocessing.set_forkserver_preload([__name__])  # or each worker would spend seconds importing PyTorch
    return make


@contextmanager
def blaming_env_kwargs(env_id: str, places: Mapping[str, str]) -> Iterator[None]:
    """Report a failure to build the env at the option that it names. ``places`` says where each was set."""
    try:
        yield
    except Exception as error:  # each env refuses input in its own way
        message = one_line(error)
        named = [word for word in re.findall(r"\w+", message) if word in places]
        raise PlacedError(f"{places[named[0]] if named else env_id}: {message}") from error


def fit_baseline(entry: dict[str, Any], env_id: str, choose_policy: bool) -> None:
    """Change an entry of a model-free algorithm so that its ``MlpPolicy`` can take the env's observations.

    :param choose_policy: Also switch to a CNN for images, which an MLP could read but would not learn from
    """
    if entry["policy"] != "MlpPolicy" or "vec_env_wrapper" in entry:
        return
    wrap = get_wrapper_class(entry) or (lambda env: env)
    with wrap(make_env(env_id, **entry.get("env_kwargs", {}))) as env:
        space = env.observation_space
    is_dict = isinstance(space, gym.spaces.Dict)
    if any(map(_suits_cnn, space.values() if isinstance(space, gym.spaces.Dict) else [space])):
        if is_dict or choose_policy:
            entry["policy"] = "MultiInputPolicy" if is_dict else "CnnPolicy"
    elif is_dict or isinstance(space, gym.spaces.Tuple):
        wrappers = entry.get("env_wrapper", [])
        earlier = wrappers if isinstance(wrappers, list) else [wrappers]
        entry["env_wrapper"] = [*earlier, "gymnasium.wrappers.FlattenObservation"]


def _wrapped(wrap: Callable[[gym.Env], gym.Env], monitored: gym.Env) -> gym.Env:
    """Apply ``env_wrapper``. Evaluation would wait for ever on episodes that a time limit ends outside the monitor."""
    env = layer = wrap(monitored)
    while isinstance(layer, gym.Wrapper) and layer is not monitored:
        if isinstance(layer, gym.wrappers.TimeLimit):
            return Monitor(env)
        layer = layer.env
    return env


def _suits_cnn(space: gym.Space) -> bool:
    return is_image_space(space) and sorted(space.shape or ())[1] >= _SMALLEST_CNN_INPUT


def _without_scalar_entries(env: gym.Env) -> gym.Env:
    """SB3's policies crash on an entry of shape (), such as the walker's height."""
    space = env.observation_space
    if not isinstance(space, gym.spaces.Dict):
        return env
    vectors: dict[str, gym.Space] = {
        key: gym.spaces.Box(entry.low[None], entry.high[None], dtype=entry.dtype)
        for key, entry in space.items()
        if isinstance(entry, gym.spaces.Box) and entry.shape == ()
    }
    if not vectors:
        return env
    return gym.wrappers.TransformObservation(
        env,
        lambda observation: {**observation, **{key: np.reshape(observation[key], 1) for key in vectors}},
        gym.spaces.Dict({**space.spaces, **vectors}),
    )
