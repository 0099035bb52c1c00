"""Completing what an earlier release wrote, so that it means today what it meant then."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.presets import SIZES
from sb3_dreamer.config.settings import Settings
from sb3_dreamer.files.migrations import FORMAT_1_POLICY_KWARGS, FORMAT_1_SETTINGS
from sb3_dreamer.zoo.config.entry import overlay
from sb3_dreamer.zoo.config.resolved import scaled_rate
from sb3_dreamer.zoo.config.yaml_text import Placed, read_yaml, unplaced

_MAY_BE_LEFT_OUT = {"train_ratio", "gradient_steps", "actor_learning_rate", "critic_learning_rate"}


def completed(entry: Mapping[str, Any], defaults: Mapping[str, Any]) -> Placed:
    """Write out an entry over ``defaults``, which then take the place of its preset."""
    full = Placed({key: value for key, value in defaults.items() if value is not None}, "the earlier run")
    for rate in ("actor_learning_rate", "critic_learning_rate"):  # unless given, they follow the world model's
        if "learning_rate" in entry and isinstance(full.get("learning_rate"), float) and rate in full:
            full[rate] = scaled_rate(entry["learning_rate"], full[rate] / full["learning_rate"])
    overlay(full, Placed(entry, "the earlier run"))
    for key, below in (("policy_kwargs", SIZES.get(entry.get("size", ""), {})), ("replay_buffer_kwargs", {})):
        if key in defaults and isinstance(entry.get(key, {}), dict):
            full[key] = {**defaults[key], **below, **entry.get(key, {})}
    return full


def with_later_settings(entry: Mapping[str, Any]) -> Placed:
    """Give the settings that did not exist when ``entry`` was written out the values that change nothing."""
    return completed(entry, {**FORMAT_1_SETTINGS, "policy_kwargs": FORMAT_1_POLICY_KWARGS})


def as_in_format_1(entry: Mapping[str, Any]) -> Placed:
    """Complete an entry of release 0.1.0, whose recipes had other values, unless it is written out already."""
    if not _is_written_out(entry):
        recipes = unplaced(read_yaml(Path(__file__).with_name("format_1_recipes.yml")))
        policy = entry.get("policy", "MlpPolicy")
        entry = completed(entry, recipes.get(policy, {} if policy in recipes["published"] else recipes["MlpPolicy"]))
    return with_later_settings(entry) if _is_written_out(entry) else completed(entry, {})


def completed_if_written_out(entry: Placed, file: Path) -> Placed:
    """Complete a ``settings.yml`` or ``best.yml`` that was written before some of today's settings existed."""
    is_best = file.is_file() and file.read_bytes().startswith(b"# --algo dreamer. Trial ")
    if not (is_best or _is_written_out(entry)):
        return entry
    entry = as_in_format_1(entry)
    if file.name == "settings.yml" and entry.get("normalize") and _had_no_gamma(file.parent):
        entry["normalize"] = {"gamma": 0.99} | (entry["normalize"] if isinstance(entry["normalize"], dict) else {})
    return entry


def _had_no_gamma(folder: Path) -> bool:
    """Tell whether this is a run of format 1 whose entry named no ``gamma``, so that ``VecNormalize`` kept its own."""
    with suppress(OSError):
        is_old = (folder / "run.yml").read_bytes().startswith(b"format_version: 1\n")
        return is_old and not re.search(rb"\bgamma\b", (folder / "config.yml").read_bytes())
    return False


def _is_written_out(entry: Mapping[str, Any]) -> bool:
    """Tell whether the entry names every setting that has existed from the start."""
    networks = entry.get("policy_kwargs")
    return (
        isinstance(networks, dict)
        and set(Architecture.names()) <= {*networks, *FORMAT_1_POLICY_KWARGS}
        and set(Settings.names()) <= {*entry, *FORMAT_1_SETTINGS, *_MAY_BE_LEFT_OUT}
    )
