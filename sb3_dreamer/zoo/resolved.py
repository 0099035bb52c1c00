"""An entry with every default filled in, and entries as YAML that ``--conf-file`` takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from rl_zoo3 import ALGOS

from sb3_dreamer.envs.make import make_env
from sb3_dreamer.zoo.entry import algorithm_types, dreamer_attributes
from sb3_dreamer.zoo.values import parameter_defaults
from sb3_dreamer.zoo.yaml_text import to_yaml


def resolved(entry: Mapping[str, Any], algo: str) -> dict[str, Any]:
    """Give every setting of a checked entry."""
    names = algorithm_types(algo)
    defaults = {key: value for key, value in parameter_defaults(ALGOS[algo]).items() if key in names}
    settings = {"n_envs": 1, "normalize": False, **defaults, **entry}
    settings["env_kwargs"] = parameter_defaults(make_env) | entry.get("env_kwargs", {})
    if algo == "dreamer":
        attributes = dreamer_attributes(entry)
        known = {key: value for key, value in attributes.items() if not key.startswith("_") and value is not None}
        settings |= {key: value for key, value in known.items() if not callable(value)}
        settings.pop("size", None)  # it is written out in policy_kwargs
        settings.setdefault("train_freq", 1)
        for part, ratio in attributes["_rate_ratios"].items():
            if (rate := _scaled(settings["learning_rate"], ratio)) is not None:
                settings.setdefault(f"{part}_learning_rate", rate)
    return settings


def plain(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Sort an entry, and spell its Python objects in the ways that the zoo reads from YAML."""
    order = sorted(entry, key=lambda key: (key != "policy", key != "n_timesteps", key))
    values = {key: _plain(entry[key], _import_path) for key in order}
    for key in ("policy_kwargs", "replay_buffer_kwargs", "replay_buffer_class", "monitor_kwargs"):
        if key in entry and (code := _plain(entry[key], _Code)) != values[key]:
            values[key] = repr(code)
    return values


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Lift nested settings to the top, under keys such as ``env_kwargs.pixels``."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def differing_keys(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    """List the keys on whose values some of the groups disagree."""
    return sorted({key for group in groups for key in group if any(each.get(key) != group[key] for each in groups)})


def entry_text(env_id: str, entry: Mapping[str, Any], comment: str) -> str:
    """Write a config file of one entry."""
    return f"# {comment}\n{to_yaml({env_id: plain(entry)})}"


def _scaled(rate: Any, ratio: float) -> float | str | None:
    if isinstance(rate, str):
        return f"lin_{_scaled(float(rate.removeprefix('lin_')), ratio)}"
    return None if callable(rate) else float(f"{ratio * rate:.12g}")


def _plain(value: Any, spell: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(value[key], spell) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [_plain(item, spell) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value if value is None or type(value) in (bool, int, float, str) else spell(value)


def _import_path(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"


class _Code:
    """Prints as the expression that gives a class where the zoo evaluates text."""

    def __init__(self, value: Any) -> None:
        module, _, name = _import_path(value).rpartition(".")
        is_layer = getattr(torch.nn, name, None) is value
        self._text = f"nn.{name}" if is_layer else f"importlib.import_module({module!r}).{name}"

    def __repr__(self) -> str:
        return self._text
