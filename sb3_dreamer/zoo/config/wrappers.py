"""Fitting an entry's wrappers, which RL Zoo applies to ``gymnasium.make``'s env, to what ``make_env`` does itself."""

from collections.abc import Mapping
from typing import Any

from rl_zoo3.utils import get_class_by_name

from sb3_dreamer.envs.make import make_env
from sb3_dreamer.envs.suites.catalog import suite_of
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.zoo.config.values import parameter_defaults, parameter_types
from sb3_dreamer.zoo.reporting import blaming

# The options of make_env, and the wrappers of Gymnasium, SB3 and RL Zoo that do the same job.
_ATARI = {"AtariWrapper", "AtariPreprocessing"}
_JOBS = {
    "action_repeat": {*_ATARI, "FrameSkip", "MaxAndSkipEnv", "MaxAndSkipObservation", "RepeatAction"},
    "image_size": {*_ATARI, "ResizeObservation", "WarpFrame"},
    "grayscale": {*_ATARI, "GrayscaleObservation", "WarpFrame"},
    "noop_max": {*_ATARI, "NoopResetEnv"},
    "frame_stack": {"FrameStackObservation", "VecFrameStack"},
}


def fit_wrappers(entry: dict[str, Any], env_id: str, places: Mapping[str, str]) -> None:
    """Change the entry so that a wrapper has its job alone. Refuse one that the user also gave to ``make_env``."""
    classes = _classes(entry, "env_wrapper", places) + _classes(entry, "vec_env_wrapper", places)
    names = {each.__name__ for each in classes} | ({"VecFrameStack"} if entry.get("frame_stack", 1) > 1 else set())
    if not (names and entry.get("make_env", True)):
        return
    kwargs, defaults, protocol = entry.get("env_kwargs", {}), parameter_defaults(make_env), suite_of(env_id).protocol
    chosen = {key for key in parameter_types(make_env) if kwargs.get(key, defaults.get(key)) != defaults.get(key)}
    jobs = {option for option, wrappers in _JOBS.items() if names & wrappers}
    for option in jobs & chosen:
        if kwargs[option] != {"action_repeat": 1, "noop_max": 0}.get(option):
            raise DreamerError(
                f"{places[option]}: {option} would double {min(names & _JOBS[option])}. Keep one of them."
            )
    wants_own_pictures = "image_size" in jobs and protocol.get("pixels")
    if wants_own_pictures or any(each.__module__.startswith("minigrid.") for each in classes):
        for option in chosen:
            raise DreamerError(
                f"{places[option]}: this env_wrapper takes gymnasium.make's env, which has no {option}. "
                "Keep one of them."
            )
        entry["make_env"] = False
        kwargs = {key: value for key, value in kwargs.items() if key not in defaults}
        entry["env_kwargs"] = {"frameskip": 1, **kwargs} if "action_repeat" in jobs & set(protocol) else kwargs
    elif "image_size" in jobs and kwargs.get("pixels"):
        raise DreamerError(
            f"{places['env_wrapper']}: pixels are resized already. Set image_size in env_wrapper's place."
        )
    elif taken := {"action_repeat", "noop_max"} & jobs & set(protocol):
        entry["env_kwargs"] = kwargs | {option: int(option == "action_repeat") for option in taken}


def _classes(entry: Mapping[str, Any], key: str, places: Mapping[str, str]) -> list[type]:
    """List the wrappers under ``key``, with their base classes."""
    items = entry.get(key, [])
    with blaming(places.get(key, key)):
        names = [
            next(iter(each)) if isinstance(each, dict) else each
            for each in (items if isinstance(items, list) else [items])
        ]
        wrappers = [get_class_by_name(name) if isinstance(name, str) else name for name in names]
    return [base for wrapper in wrappers for base in getattr(wrapper, "__mro__", [wrapper])]
