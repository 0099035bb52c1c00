"""Any env in Gymnasium's registry. The other adapters build on this one."""

import inspect
import re
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from sb3_dreamer.envs.options import Options, Request
from sb3_dreamer.errors import DreamerError, UnknownArgumentError, unknown_name


def make(request: Request, **kwargs: Any) -> gym.Env:
    """Call ``gymnasium.make``, and explain its failures."""
    if request.lift_time_limit:
        if "max_episode_steps" in kwargs:
            raise DreamerError(f"Limit the episodes of {request.id} with time_limit alone, without max_episode_steps.")
        kwargs["max_episode_steps"] = -1
    creator: Any = gym.spec(request.id).entry_point
    try:
        if isinstance(creator, str):
            creator = load_env_creator(creator)
        # As SB3 does with an id, be ready to record. A factory shows no metadata, so it is asked only if need be.
        metadata = getattr(creator, "metadata", None)
        if "rgb_array" in metadata.get("render_modes", ()) if isinstance(metadata, dict) else request.image_size:
            try:
                return gym.make(request.id, **{"render_mode": "rgb_array", **kwargs})
            except TypeError as error:  # a subclass may inherit the metadata, and not the argument
                if _unexpected_keyword(error) != "render_mode":
                    raise
        return gym.make(request.id, **kwargs)
    except gym.error.DependencyNotInstalled as error:
        advice = 'Run pip install "sb3_dreamer[box2d]".' if "box2d" in str(error).lower() else error
        raise DreamerError(f"{request.id} lacks a package. {advice}") from error
    except TypeError as error:
        if (unknown := _unexpected_keyword(error)) not in kwargs:
            raise
        valid = {*inspect.signature(creator).parameters, *Options.names(), "image_size", "center_crop"} - {"kwargs"}
        raise UnknownArgumentError(unknown_name(f"argument for {request.id}", unknown, sorted(valid))) from None


def _unexpected_keyword(error: TypeError) -> str | None:
    found = re.search(r"unexpected keyword argument '(\w+)'", str(error))
    return found[1] if found else None
