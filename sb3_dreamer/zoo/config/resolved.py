"""An entry with every default filled in, and entries as YAML that ``--conf-file`` takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.envs.make import make_env
from sb3_dreamer.zoo.config.entry import algorithm_types
from sb3_dreamer.zoo.config.values import parameter_defaults
from sb3_dreamer.zoo.config.yaml_text import to_yaml


def resolved(entry: Mapping[str, Any], algo: str, model: BaseAlgorithm) -> dict[str, Any]:
    """Give every setting of the agent that was made from ``entry``, or loaded with it."""
    names, is_dreamer = algorithm_types(algo), isinstance(model, Dreamer)
    defaults = {key: value for key, value in parameter_defaults(type(model)).items() if key in names}
    held = {key: value for key, value in vars(model).items() if key in names}
    settings = {"n_envs": 1, "normalize": False, **defaults, **entry}
    if entry.get("make_env", True):
        settings["env_kwargs"] = parameter_defaults(make_env) | entry.get("env_kwargs", {})
    if is_dreamer or model.num_timesteps:  # a new baseline holds nothing but what it was given
        kinds = (int, float, str, dict) if is_dreamer else (int, float, str)
        settings |= {key: value for key, value in held.items() if isinstance(value, kinds)}
    if isinstance(model, Dreamer):
        settings.pop("size", None)  # it is written out in policy_kwargs
        settings.setdefault("train_freq", 1)
        for part, ratio in model._rate_ratios.items():
            if (rate := scaled_rate(settings.get("learning_rate"), ratio)) is not None:
                settings.setdefault(f"{part}_learning_rate", rate)
    return settings


def scaled_rate(rate: Any, ratio: float) -> float | str | None:
    """Multiply a learning rate as an entry holds it. A schedule of the user's gives ``None``."""
    if isinstance(rate, str):
        return f"lin_{scaled_rate(float(rate.removeprefix('lin_')), ratio)}"
    return float(f"{ratio * rate:.12g}") if isinstance(rate, int | float) else None


def plain(value: Any) -> Any:
    """Sort an entry, and spell its Python objects as import paths."""
    if isinstance(value, Mapping):
        order = sorted(value, key=lambda key: (key != "policy", key != "n_timesteps", str(key)))
        return {key: plain(value[key]) for key in order}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Lift nested settings to the top, under keys such as ``env_kwargs.pixels``."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def differing_keys(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    """List the keys on whose values some of the groups disagree."""
    return sorted({key for group in groups for key in group if any(each.get(key) != group[key] for each in groups)})


def distinguishing(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    """Name each group of flat settings by a few in which it differs from the others."""
    keys = sorted(differing_keys(groups), key=lambda key: (key != "policy", not key.startswith(("env", "eval"))))[:3]
    names = [" ".join(f"{key.rpartition('.')[2]}:{_short(each.get(key))}" for key in keys) for each in groups]
    return [f"{name} #{index + 1}" if names.count(name) > 1 else name for index, name in enumerate(names)]


def entry_text(env_id: str, entry: Mapping[str, Any], comment: str) -> str:
    """Write a config file of one entry."""
    return f"# {comment}\n{to_yaml({env_id: plain(entry)})}"


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else f"{value!s:.30}"
