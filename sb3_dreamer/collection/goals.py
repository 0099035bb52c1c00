"""Asking an env what it would pay for other goals, through the ``compute_reward`` that SB3's HER calls."""

from functools import partial

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.collection.preprocessing import describe_preprocessing
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.schema import ACHIEVED, DESIRED
from sb3_dreamer.spaces.checks import as_numbers, check_finite
from sb3_dreamer.spaces.observations import subspaces

_METHOD = "compute_reward"
_NEEDS = f"goal_relabeling needs an env with {_METHOD}(), and a Dict of observations with {ACHIEVED!r} and {DESIRED!r}"


class EnvGoalReward:
    """Maps N achieved goals and N desired ones to rewards (N,), on the scale of an agent step.

    :param on_other_thread: Take the method itself, or a copy from a worker, since a worker's pipe serves one thread
    """

    def __init__(self, env: VecEnv | None, on_other_thread: bool) -> None:
        if env is None:
            raise DreamerError(f"{_NEEDS}. Pass env= to load(), or goal_relabeling=False.")
        entries = subspaces(env.observation_space)
        if not ({ACHIEVED, DESIRED} <= entries.keys() and env.has_attr(_METHOD)):
            raise DreamerError(f"{_NEEDS}, as SB3's HER does. Add them, or leave goal_relabeling out.")
        if (space := entries[ACHIEVED]).shape != entries[DESIRED].shape:
            raise DreamerError(f"{_NEEDS} of one shape, not {space.shape} and {entries[DESIRED].shape}.")
        self.env, self.on_other_thread = env, on_other_thread
        self._shape = (1,) if isinstance(space, spaces.Discrete) else space.shape  # as HER passes them
        self._method = env.get_attr(_METHOD, 0)[0] if on_other_thread else partial(_ask, env)
        options = describe_preprocessing(env)["options"]
        self._scale = options["action_repeat"] * options.get("reward_scale", 1.0)

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        count, name = len(achieved), f"What {_METHOD} gave"
        goals = (each.reshape(count, *self._shape).copy() for each in (achieved, desired))
        try:
            rewards = as_numbers(name, self._method(*goals, np.array([{} for _ in range(count)])))
        except (KeyError, IndexError) as error:
            raise DreamerError(
                f"{_METHOD} failed with {error!r}. It gets batches of goals and an array of empty infos. Leave out "
                "what depends on an info: the part of a step's reward that it does not account for is kept."
            ) from error
        if rewards.size != count:
            raise DreamerError(
                f"{_METHOD} gave shape {rewards.shape} for {count} goals. Make it take batches, as in "
                "np.linalg.norm(achieved_goal - desired_goal, axis=-1)."
            )
        check_finite(name, rewards)
        return self._scale * rewards.reshape(count).astype(np.float32)


def _ask(env: VecEnv, *arguments: np.ndarray) -> np.ndarray:
    return env.env_method(_METHOD, *arguments, indices=[0])[0]
