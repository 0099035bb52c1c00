"""Asking envs which actions are legal, through sb3-contrib's ``action_masks()``."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.policies import DreamerPolicy
from sb3_dreamer.spaces.actions import action_codec
from sb3_dreamer.spaces.masks import MASKS, checked_masks


def offers_masks(env: VecEnv) -> bool:
    """Tell whether the envs have discrete actions and that method. SuperSuit and EnvPool cannot reach their envs."""
    try:
        return bool(len(action_codec(env.action_space).classes)) and env.has_attr(MASKS)
    except (AttributeError, NotImplementedError, TypeError):
        return False


def require_masks(env: VecEnv) -> None:
    """Refuse envs that a masked agent cannot train in."""
    if not offers_masks(env):
        raise DreamerError(
            "Action masking needs discrete actions and an env with the method action_masks(). Add it, as "
            "sb3_contrib.common.wrappers.ActionMasker does, or pass action_masking=False."
        )


def chosen_masking(choice: Any, policy_kwargs: Any, env: VecEnv | None) -> Any:
    """Settle the argument ``action_masking``."""
    if choice not in ("auto", None):
        return choice
    if isinstance(policy_kwargs, Mapping) and "action_masking" in policy_kwargs:
        return policy_kwargs["action_masking"]
    return env is not None and offers_masks(env)


def env_masks(policy: DreamerPolicy, env: VecEnv) -> np.ndarray:
    """Give the masks (n_envs, M) of the envs' present states."""
    return checked_masks(f"{MASKS}()", env.env_method(MASKS), policy.actions.classes, env.num_envs)
