"""What a VecEnv's envs say about themselves, through any wrappers and worker processes."""

import math
import numbers
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

# Where Gymnasium's TimeLimit, dm_control, MiniGrid, POPGym and Brax's batch keep an episode's most frames.
_TIME_LIMITS = "_max_episode_steps", "_step_limit", "max_steps", "max_episode_length", "time_limit_frames"


def env_attribute(env: VecEnv | None, name: str) -> Any:
    """Read an attribute of the first env, or give ``None``. SuperSuit and EnvPool cannot reach their envs at all."""
    try:
        return env.get_attr(name, 0)[0] if env is not None and env.has_attr(name) else None
    except (AttributeError, NotImplementedError, TypeError):
        return None


def frames_per_step(env: VecEnv | None) -> int:
    """Give the action repeat of Gymnasium's ``RepeatAction`` wrapper, or 1."""
    repeat = env_attribute(env, "num_repeats")
    return repeat if isinstance(repeat, int) else 1


def episode_steps(env: VecEnv) -> int | None:
    """Give the most agent steps in an episode, if the env states a limit."""
    stated = [env_attribute(env, name) for name in _TIME_LIMITS]
    limits = [float(limit) for limit in stated if isinstance(limit, numbers.Real) and 1 <= float(limit) < math.inf]
    return math.ceil(round(min(limits)) / frames_per_step(env)) if limits else None
