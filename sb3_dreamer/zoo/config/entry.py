"""Checking an entry, the settings of one experiment, and giving each value its proper type."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import gymnasium as gym
import rl_zoo3.exp_manager
from gymnasium.envs.registration import load_env_creator
from rl_zoo3 import ALGOS
from rl_zoo3.utils import SimpleLinearSchedule, get_class_by_name

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.presets import GENERAL, PRESETS, SIZES
from sb3_dreamer.config.settings import ReplaySettings
from sb3_dreamer.config.validation import Number
from sb3_dreamer.envs.make import make_env
from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.zoo.config.secrets import concealed, is_deferred, revealed
from sb3_dreamer.zoo.config.values import converted, evaluated, parameter_types
from sb3_dreamer.zoo.config.yaml_text import MaybeThousands, Placed, as_number, unplaced
from sb3_dreamer.zoo.reporting import blaming

_Classes = str | type | list | dict | None
# The keys that are no arguments of the algorithm. The first table says what the task is.
TASK_KEYS = {
    "make_env": bool,
    "env_kwargs": dict | None,
    "env_wrapper": _Classes,
    "vec_env_wrapper": _Classes,
    "frame_stack": int | None,
}
_RUN_KEYS = TASK_KEYS | {
    "n_timesteps": int,
    "n_envs": int,
    "callback": Any,
    "normalize": bool | dict | None,
    "monitor_kwargs": dict | None,
    "noise_type": Literal["normal", "ornstein-uhlenbeck"] | None,
    "noise_std": float | None,
}
_CLASS_KEYS = ("env_wrapper", "vec_env_wrapper", "callback")
_MAY_HOLD_SECRETS = ("env_kwargs", *_CLASS_KEYS)
_FLAGS = {"env": "--env", "seed": "--seed", "device": "--device", "verbose": "--verbose", "tensorboard_log": "-tb"}
_PYTHON_TEXT = ("policy_kwargs", "replay_buffer_kwargs", "normalize", "monitor_kwargs")
_IMPORT_PATH = re.compile(r".+\.[^\W\d]\w*")
_MISTYPED_NUMBER = re.compile(r"\d+\.\d\d0|[-\d.]+([,^ ][-\d.]+)+")
_SCHEDULED = re.compile(r"(\w+_)?learning_rate|clip_range(_vf)?|delta_std|exploration_noise")


def algorithm_types(algo: str) -> dict[str, Any]:
    """Map the constructor arguments that an entry may set to their annotations."""
    if algo not in ALGOS:
        raise DreamerError(unknown_name("algorithm", algo, ALGOS))
    return {name: kind for name, kind in parameter_types(ALGOS[algo]).items() if name not in _FLAGS}


def entry_types(algo: str) -> dict[str, Any]:
    """Map all keys of an entry to their annotations."""
    size = {"size": Literal[tuple(SIZES)] | None} if algo == "dreamer" else {}
    return algorithm_types(algo) | _RUN_KEYS | size | {"policy": str | type}


def overlay(entry: Placed, changes: Placed) -> None:
    """Replace whole keys, as the zoo does, and whatever else states the same thing in another way."""
    for given, other in (("train_ratio", "gradient_steps"), ("gradient_steps", "train_ratio")):
        if given in changes:
            entry.pop(other, None)
    if isinstance(networks := entry.get("policy_kwargs"), dict) and set(Architecture.names()) <= set(networks):
        size = SIZES.get(str(changes.get("size")).lower(), {})  # written out in full, they would hide a new size
        entry["policy_kwargs"] = {**networks, **size}
    entry.overlay(changes)


def checked(entry: Placed, algo: str, env_id: str) -> dict[str, Any]:
    """Give the entry as plain dicts with typed values, or raise an error that names the place of the fault."""
    types, values = entry_types(algo), {}
    nested = {"policy_kwargs": Architecture, "replay_buffer_kwargs": ReplaySettings} if algo == "dreamer" else {}
    for key, value in entry.items():
        with blaming(entry.places[key]):
            value = _checked_value(key, value, types, algo)
        if isinstance(value, dict) and key in nested:
            value = _checked_mapping(key, Placed(value, entry.places[key]), nested[key].__annotations__)
        if isinstance(value, dict) and key == "env_kwargs":
            value = checked_env_kwargs(Placed(value, entry.places[key]), env_id)
        if key in _CLASS_KEYS:
            with blaming(entry.places[key]):
                value = _with_typed_arguments(value)
        # An empty value means "as by default", except where None means "off" to an algorithm of the zoo's.
        if value is not None or (algo != "dreamer" and key not in _RUN_KEYS):
            values[key] = unplaced(concealed(value, key) if key in _MAY_HOLD_SECRETS else value)
    values.setdefault("policy", "MlpPolicy")
    if "noise_type" not in values:
        values.pop("noise_std", None)
    elif "noise_std" not in values:
        raise DreamerError(f"{entry.places['noise_type']}: noise_type needs a noise_std beside it.")
    if algo == "dreamer":
        values.setdefault("n_timesteps", PRESETS.get(values["policy"], GENERAL).budget)
    if "n_timesteps" not in values:
        raise DreamerError(f"The entry for {env_id} has no n_timesteps. Add it, or pass -n.")
    return values


def checked_env_kwargs(mapping: Placed, env_id: str) -> dict[str, Any]:
    """Check ``make_env``'s own options. An env's annotations are only hints, and it may take keys that do not show."""
    creator: Any = gym.spec(env_id).entry_point
    ours, own = parameter_types(make_env), {}
    with suppress(Exception):  # building the env will report why it cannot be imported
        own = parameter_types(load_env_creator(creator) if isinstance(creator, str) else creator)
    types, values = own | parameter_types(gym.make) | ours, {}
    for key, value in mapping.items():
        with blaming(mapping.places[key]):
            if key in ours or _gives_no_secret(value):
                value = revealed(value, False)  # the run must keep the value that it had
            values[key] = converted(key, value, types[key]) if key in ours else _as_hinted(key, value, types)
    return values


def constructor_arguments(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Give the algorithm's share of a checked entry, with its schedules and classes made real."""
    return {key: _real(key, value) for key, value in entry.items() if key not in _RUN_KEYS}


def _real(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _real(str(name), item) for name, item in value.items()}
    if isinstance(value, str) and _SCHEDULED.fullmatch(key):
        return SimpleLinearSchedule(value.removeprefix("lin_"))
    if isinstance(value, str) and (_names_class(key) or (key == "policy" and _IMPORT_PATH.fullmatch(value))):
        is_zoos = value.partition(".")[0] in ("nn", "th") or "(" in value or "." not in value
        with blaming(key):
            return evaluated(value, rl_zoo3.exp_manager) if is_zoos else get_class_by_name(value)
    return tuple(value) if key == "train_freq" and isinstance(value, list) else value


def _names_class(key: Any) -> bool:
    return str(key).endswith(("_class", "activation_fn"))


def _gives_no_secret(value: Any) -> bool:
    with suppress(DreamerError):  # building the env will say what is missing
        return is_deferred(value) and isinstance(revealed(value, False), bool | float)
    return False


def _with_typed_arguments(classes: Any) -> Any:
    """Convert the arguments in the zoo's ``{import path: arguments}``, or in a list that holds some."""
    if isinstance(classes, list):
        return [_with_typed_arguments(each) for each in classes]
    if not (isinstance(classes, dict) and len(classes) == 1):
        return classes
    ((name, arguments),) = classes.items()
    try:
        types, given = parameter_types(get_class_by_name(name)), arguments.items()
    except Exception:  # building it will say what is wrong
        return classes
    return {name: {key: _as_hinted(key, value, types) if key in types else value for key, value in given}}


def _as_hinted(key: str, value: Any, types: Mapping[str, Any]) -> Any:
    """Convert an argument of the user's own code where that fits. A mistyped number is refused, and not handed on."""
    if key not in types:
        return number if isinstance(value, str) and (number := as_number(value)) is not None else value
    text = f"{value:.3f}" if isinstance(value, MaybeThousands) else value
    is_mistyped = isinstance(text, str) and _MISTYPED_NUMBER.fullmatch(text)
    fits = not is_deferred(value) and _fits(1 if is_mistyped else value, types[key])
    return converted(key, value, types[key]) if fits else value


def _fits(value: Any, annotation: Any) -> bool:
    with suppress(DreamerError):
        converted("", unplaced(value), annotation)
        return True
    return False


def _checked_value(key: Any, value: Any, types: Mapping[str, Any], algo: str) -> Any:
    if key in _FLAGS:
        raise DreamerError(f"{key} is not set in a config. Use the flag {_FLAGS[key]}.")
    if key not in types:
        raise DreamerError(unknown_name(f"{algo} setting", key, types))
    if not isinstance(value, Placed) and (key not in _MAY_HOLD_SECRETS or is_deferred(value)):
        value = revealed(value, False)
    if isinstance(value, str):
        if key == "policy" and not _IMPORT_PATH.fullmatch(value):
            names: Any = Literal[tuple(ALGOS[algo].policy_aliases)]
            return converted("preset" if algo == "dreamer" else "policy", value, names)
        if _SCHEDULED.fullmatch(key) and value.lower().startswith("lin_"):
            name = f"What follows lin_ in {key}"
            return f"lin_{Number(0).check(name, converted(name, value[4:], float))}"
        if _names_class(key):
            return value
        if key in _PYTHON_TEXT and re.search(r"[({]", value):
            value = evaluated(value, rl_zoo3.exp_manager)
    if value is None and key not in ("policy", "n_timesteps", "n_envs") and algo == "dreamer":
        return None
    value = converted(key, value, types[key])
    if key in ("n_timesteps", "n_envs", "frame_stack") and value is not None:
        Number(1, whole=True).check(key, value)
    return value


def _checked_mapping(name: str, mapping: Placed, types: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for key, value in mapping.items():
        with blaming(mapping.places[key]):
            if key not in types:
                raise DreamerError(unknown_name(f"{name} key", key, types))
            values[key] = value if _names_class(key) else converted(key, value, types[key])
    return values
