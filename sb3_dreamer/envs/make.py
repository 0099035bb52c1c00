"""One way to build an env from its id."""

import importlib
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.wrappers import RepeatAction

from sb3_dreamer.config.validation import Number
from sb3_dreamer.envs import dm_control
from sb3_dreamer.envs.rendering import prepare_mujoco
from sb3_dreamer.envs.wrappers import PixelObservation
from sb3_dreamer.errors import DreamerError, unknown_name

_COUNT = Number(1, whole=True)


def make_env(
    id: str,
    *,
    pixels: bool = False,
    action_repeat: int | None = None,
    image_size: int = 64,
    seed: int | None = None,
    **kwargs: Any,
) -> gym.Env:
    """Build a plain Gymnasium env under its suite's benchmark protocol.

    :param id: A Gymnasium id, such as ``"Pendulum-v1"`` or ``"dm_control/walker-walk-v0"``
    :param pixels: Observe an RGB rendering and nothing else
    :param action_repeat: Frames in one agent step, whose rewards are summed. ``None`` is 2 for DeepMind Control and
        1 elsewhere
    :param image_size: Height and width of the rendering
    :param seed: Seeds the env and its action space
    :param kwargs: Passed to ``gymnasium.make``
    :return: The env
    """
    image_size = _COUNT.check("image_size", image_size)
    id = register_env(id)
    is_dm_control = id.startswith(dm_control.PREFIX)
    if action_repeat is None:
        action_repeat = dm_control.ACTION_REPEAT if is_dm_control else 1
    repeat: int = _COUNT.check("action_repeat", action_repeat)

    env = (
        dm_control.make(id, image_size if pixels else None, **kwargs) if is_dm_control else _make(id, pixels, **kwargs)
    )
    if repeat > 1:
        env = RepeatAction(env, repeat)
    if pixels:
        if env.render_mode != "rgb_array":
            env.close()
            raise DreamerError(f"pixels=True needs render_mode='rgb_array', and {id} has {env.render_mode!r}.")
        env = PixelObservation(env, image_size)  # outside the repeat, so that skipped frames are not drawn
    if seed is not None:
        env.reset(seed=seed)
        env.action_space.seed(seed)
    return env


def register_env(env_id: str) -> str:
    """Import whatever registers ``env_id``, and give the id as Gymnasium's registry has it."""
    if not isinstance(env_id, str):
        raise DreamerError(
            f"An env id is a string, not a {type(env_id).__name__}. Pass an env object to Dreamer itself."
        )
    module, _, name = env_id.rpartition(":")
    if name.startswith(dm_control.PREFIX):
        dm_control.register()
    if module:
        importlib.import_module(module)
    versions = [spec for spec in gym.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
    if not versions:
        dm_control.register()  # its ids may be the nearest
        raise DreamerError(unknown_name("env id", name, gym.registry))
    return max(versions, key=lambda spec: spec.version or 0).id


def _make(env_id: str, pixels: bool, **kwargs: Any) -> gym.Env:
    creator: Any = gym.spec(env_id).entry_point
    if isinstance(creator, str):
        if pixels and "mujoco" in creator:
            prepare_mujoco()
        creator = load_env_creator(creator)
    # As SB3 does with an id, be ready to record. A factory function shows no metadata, so it is asked only if need be.
    metadata = getattr(creator, "metadata", None)
    if "rgb_array" in metadata.get("render_modes", ()) if isinstance(metadata, dict) else pixels:
        kwargs.setdefault("render_mode", "rgb_array")
    return gym.make(env_id, **kwargs)
