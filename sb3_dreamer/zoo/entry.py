"""Checking an entry, the settings of one experiment, and giving each value its proper type."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import gymnasium as gym
import rl_zoo3.exp_manager
from gymnasium.envs.registration import load_env_creator
from rl_zoo3 import ALGOS
from rl_zoo3.utils import SimpleLinearSchedule, get_callback_list, get_wrapper_class

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.presets import GENERAL, PRESETS, SIZES
from sb3_dreamer.config.resolve import resolve
from sb3_dreamer.config.settings import ReplaySettings
from sb3_dreamer.config.validation import Number
from sb3_dreamer.envs.make import make_env
from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.values import converted, parameter_types
from sb3_dreamer.zoo.yaml_text import Placed, as_number, unplaced

_Classes = str | type | list | dict | None
_ZOO_KEYS = {
    "policy": str | type,
    "n_timesteps": int,
    "n_envs": int,
    "env_kwargs": dict | None,
    "env_wrapper": _Classes,
    "vec_env_wrapper": _Classes,
    "callback": Any,
    "normalize": bool | dict | None,
    "frame_stack": int | None,
    "monitor_kwargs": dict | None,
    "noise_type": Literal["normal", "ornstein-uhlenbeck"] | None,
    "noise_std": float | None,
}
_FLAGS = {"env": "--env", "seed": "--seed", "device": "--device", "verbose": "--verbose", "tensorboard_log": "-tb"}
_PYTHON_TEXT = ("policy_kwargs", "replay_buffer_class", "replay_buffer_kwargs", "normalize", "monitor_kwargs")
_IMPORT_PATH = re.compile(r".+\.[^\W\d]\w*")
_ZOO_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
DREAMER_SCHEDULES = ("learning_rate", "actor_learning_rate", "critic_learning_rate", "exploration_noise")


def algorithm_types(algo: str) -> dict[str, Any]:
    """Map the constructor arguments that an entry may set to their annotations."""
    return {name: kind for name, kind in parameter_types(ALGOS[algo]).items() if name not in _FLAGS}


def env_option_types(env_id: str) -> dict[str, Any]:
    """Map the keywords of ``make_env``, of ``gymnasium.make`` and, where they show, of the env itself."""
    creator: Any = gym.spec(env_id).entry_point
    own: dict[str, Any] = {}
    with suppress(Exception):  # building the env will report why it cannot be imported
        own = parameter_types(load_env_creator(creator) if isinstance(creator, str) else creator)
    return own | parameter_types(gym.make) | parameter_types(make_env)


def overlay(entry: Placed, changes: Placed) -> None:
    """Replace whole keys, as the zoo does. Either way to state Dreamer's schedule replaces the other."""
    for given, other in (("train_ratio", "gradient_steps"), ("gradient_steps", "train_ratio")):
        if given in changes:
            entry.pop(other, None)
    entry.overlay(changes)


def checked(entry: Placed, algo: str, env_id: str) -> dict[str, Any]:
    """Give the entry as plain dicts with typed values, or raise an error that names the place of the fault."""
    types = algorithm_types(algo) | _ZOO_KEYS
    nested: dict[str, dict[str, Any]] = {}
    if algo == "dreamer":
        types["size"] = Literal[tuple(SIZES)] | None
        nested = {"policy_kwargs": Architecture.__annotations__, "replay_buffer_kwargs": ReplaySettings.__annotations__}
    values, places = {}, dict(entry.places)
    for key, value in entry.items():
        with blaming(entry.places[key]):
            value = _checked_value(key, value, types, algo)
        if isinstance(value, dict) and (key in nested or key == "env_kwargs"):
            inner = Placed(value, entry.places[key])
            places = inner.places | places
            value = _checked_mapping(key, inner, nested[key]) if key in nested else _env_kwargs(inner, env_id)
        # An empty value means "as by default", except where None means "off" to an algorithm of the zoo's.
        if value is not None or (algo != "dreamer" and key not in _ZOO_KEYS):
            values[key] = unplaced(value)
    values.setdefault("policy", "MlpPolicy")
    if "noise_type" not in values:
        values.pop("noise_std", None)
    elif "noise_std" not in values:
        raise DreamerError(f"{places['noise_type']}: noise_type needs a noise_std beside it.")
    if algo == "dreamer":
        _check_dreamer(values, places)
        values.setdefault("n_timesteps", PRESETS.get(values["policy"], GENERAL).budget)
    if "n_timesteps" not in values:
        raise DreamerError(f"The entry for {env_id} has no n_timesteps. Add it, or pass -n.")
    return values


def with_schedules(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn each ``lin_0.001`` among Dreamer's settings into a schedule. Numbers stay numbers, to be saved as JSON."""
    texts = {key: value for key, value in values.items() if key in DREAMER_SCHEDULES and isinstance(value, str)}
    return {**values, **{key: SimpleLinearSchedule(text.removeprefix("lin_")) for key, text in texts.items()}}


def dreamer_attributes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Resolve an entry as Dreamer's constructor will."""
    return resolve(values["policy"] if values["policy"] in PRESETS else None, with_schedules(values))


def _checked_value(key: Any, value: Any, types: Mapping[str, Any], algo: str) -> Any:
    if key in _FLAGS:
        raise DreamerError(f"{key} is not set in a config. Use the flag {_FLAGS[key]}.")
    if key not in types:
        raise DreamerError(unknown_name(f"{algo} setting", key, types))
    if isinstance(value, str):
        if key == "policy" and not _IMPORT_PATH.fullmatch(value):
            return _policy_name(value, algo)
        if key in (DREAMER_SCHEDULES if algo == "dreamer" else _ZOO_SCHEDULES) and value.lower().startswith("lin_"):
            return f"lin_{converted(f'What follows lin_ in {key}', value[4:], float)}"
        if key in _PYTHON_TEXT and (key == "replay_buffer_class" or re.search(r"[({]", value)):
            evaluated = eval(value.strip(), dict(vars(rl_zoo3.exp_manager)))
            if key == "replay_buffer_class":
                return value  # the zoo's enjoy looks for the name
            value = evaluated
    if value is None and key not in ("policy", "n_timesteps", "n_envs") and algo == "dreamer":
        return None
    value = converted(key, value, types[key])
    if key in ("n_timesteps", "n_envs", "frame_stack") and value is not None:
        Number(1, whole=True).check(key, value)
    if key in ("env_wrapper", "vec_env_wrapper"):
        get_wrapper_class({key: value}, key)
    if key == "callback":
        get_callback_list({key: value})
    return value


def _policy_name(name: str, algo: str) -> str:
    aliases = ALGOS[algo].policy_aliases
    return converted("preset" if algo == "dreamer" else "policy", name, Literal[tuple(aliases)])


def _checked_mapping(name: str, mapping: Placed, types: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for key, value in mapping.items():
        with blaming(mapping.places[key]):
            if key not in types:
                raise DreamerError(unknown_name(f"{name} key", key, types))
            values[key] = converted(key, value, types[key])
    return values


def _env_kwargs(mapping: Placed, env_id: str) -> dict[str, Any]:
    """Check ``make_env``'s own options. An env's annotations are only hints, and it may take keys that do not show."""
    types, ours = env_option_types(env_id), parameter_types(make_env)
    values = dict(mapping)
    for key, value in mapping.items():
        with blaming(mapping.places[key]) if key in ours else suppress(DreamerError):
            values[key] = converted(key, value, types.get(key, Any))
        if key not in types and isinstance(value, str) and (number := as_number(value)) is not None:
            values[key] = number
    return values


def _check_dreamer(values: Mapping[str, Any], places: Mapping[str, str]) -> None:
    try:
        dreamer_attributes(values)
    except DreamerError as error:
        named = [places[word] for word in re.findall(r"\w+", str(error)) if word in places]
        raise DreamerError(f"{named[0]}: {error}" if named else str(error)) from error
