"""The one place where a preset's name is read: preset < size < arguments."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.presets import GENERAL, PRESETS, SIZES, Preset, Task
from sb3_dreamer.config.settings import ReplaySettings, Settings
from sb3_dreamer.config.validation import Checked
from sb3_dreamer.errors import DreamerError, refuse_unknown_arguments, unknown_name

T = TypeVar("T")
# Arguments that choose networks, and so are kept in policy_kwargs.
PARTS = ("representation", "exploration", "action_masking")
_PIXEL_PRESETS = ("dmc-vision",)  # their scores must not be taken from states


def needs_pixels(preset_name: object) -> bool:
    """Tell whether a preset is for pictures only."""
    return str(preset_name).lower() in _PIXEL_PRESETS


def resolve(preset_name: str | None, arguments: Mapping[str, Any], task: Task | None = None) -> dict[str, Any]:
    """Turn a preset and the constructor's arguments into an agent's plain attributes.

    :param preset_name: ``None`` for the general recipe.
    :param arguments: The constructor's arguments, where ``None`` means "from the preset".
    :param task: The env, if there is one to fit the preset to.
    """
    preset = GENERAL if preset_name is None else _look_up("preset", preset_name, PRESETS)
    if task is not None:
        if needs_pixels(preset_name) and not task.image_channels:
            raise DreamerError(
                f"The preset {preset_name!r} learns from pixels, and this env shows no picture. Pass its id, or "
                "make_env(env, pixels=True), or choose the preset 'dmc'."
            )
        preset = preset.adapt(preset, task)
    given = {name: value for name, value in arguments.items() if value is not None}
    # Unless given, the actor's and critic's rates follow the world model's, which may be a schedule.
    unset = dict(gradient_steps=None, actor_learning_rate=None, critic_learning_rate=None)
    rates = preset.settings
    architecture = resolve_architecture(given.get("policy_kwargs", {}), given.get("size"), preset)
    architecture = replace(architecture, **{name: given[name] for name in PARTS if given.get(name, "auto") != "auto"})
    if "exploration_steps" in given and architecture.exploration == "none":
        raise DreamerError("exploration_steps needs exploration='plan2explore'. Random steps are learning_starts.")
    return {
        **Settings.pick({**preset.settings, **unset, **with_implied(given)}).flat(),
        "policy_kwargs": vars(architecture).copy(),
        "replay_buffer_kwargs": resolve_replay(given.get("replay_buffer_kwargs", {}), preset.replay),
        "_preset": preset_name,
        "_budget": preset.budget,
        "_rate_ratios": {part: rates[f"{part}_learning_rate"] / rates["learning_rate"] for part in ("actor", "critic")},
    }


def resolve_architecture(policy_kwargs: Any, size: str | None = None, preset: Preset = GENERAL) -> Architecture:
    """Lay ``size`` and then ``policy_kwargs`` over the preset's networks."""
    _check_keys("policy_kwargs", policy_kwargs, Architecture)
    return Architecture(**{**preset.architecture, **size_settings(size), **policy_kwargs})


def resolve_replay(replay_buffer_kwargs: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Lay ``replay_buffer_kwargs`` over ``defaults``."""
    _check_keys("replay_buffer_kwargs", replay_buffer_kwargs, ReplaySettings)
    return vars(ReplaySettings(**{**defaults, **replay_buffer_kwargs})).copy()


def size_settings(size: str | None) -> Mapping[str, Any]:
    """Give the ``policy_kwargs`` that a size stands for."""
    return {} if size is None else _look_up("size", size, SIZES)


def with_implied(given: Mapping[str, Any]) -> dict[str, Any]:
    """Let ``train_ratio`` or ``gradient_steps`` unset the other, and a choice of rollouts hold whatever the reward."""
    if "horizon" in given or given.get("paired_critic_coef") == 0:
        given = {"formula_horizon": 0, **given}
    if "train_ratio" in given and "gradient_steps" in given:
        raise DreamerError("train_ratio and gradient_steps are two ways to state one schedule. Give only one of them.")
    if "train_ratio" in given or "gradient_steps" in given:
        return {"train_ratio": None, "gradient_steps": None, **given}
    return dict(given)


def _look_up(kind: str, name: object, table: Mapping[str, T]) -> T:
    for key, value in table.items():
        if key.lower() == str(name).lower():
            return value
    raise DreamerError(unknown_name(kind, name, table))


def _check_keys(argument: str, given: Any, record: type[Checked]) -> None:
    if not isinstance(given, Mapping):
        raise DreamerError(f"{argument} must be a dict, not {given!r}.")
    refuse_unknown_arguments(f"{argument} key", given, record.names())
