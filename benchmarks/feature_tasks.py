"""Small envs for benchmarks/features.py."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]
_LINES = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]])


class Referee(gym.Wrapper):
    """Fails on an action that the env's mask forbids."""

    def step(self, action: Any) -> Any:
        if not self.env.get_wrapper_attr("action_masks")()[int(action)]:
            raise RuntimeError(f"The illegal action {action} was sent.")
        return super().step(action)


class TicTacToe(gym.Env):
    """Move first against a random player. A win pays 1 and a loss -1. The best mean return is 0.995."""

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Box(-1, 1, (9,)), spaces.Discrete(9)

    def action_masks(self) -> np.ndarray:
        return self.board == 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.board = np.zeros(9, np.float32)
        return self.board.copy(), {}

    def step(self, action: Any) -> Step:
        for player in (1, -1):
            self.board[action if player == 1 else self.np_random.choice(np.flatnonzero(self.board == 0))] = player
            if (has_won := (self.board[_LINES] == player).all(1).any()) or self.board.all():
                return self.board.copy(), float(player * has_won), True, False, {}
        return self.board.copy(), 0.0, False, False, {}


class PointReach(gym.Env):
    """Bring a point within 0.05 of a goal in a square of side 2, by 50 steps of at most 0.1. Until then each costs 1.

    Random actions succeed in about 3% of episodes.
    """

    def __init__(self) -> None:
        self.action_space = spaces.Box(-1, 1, (2,))
        self.observation_space = spaces.Dict(
            {key: spaces.Box(-1, 1, (2,)) for key in ("observation", "achieved_goal", "desired_goal")}
        )

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.05).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        (self.point, self.goal), self.steps = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32), 0
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        self.point, self.steps = np.clip(self.point + 0.1 * action, -1, 1, dtype=np.float32), self.steps + 1
        reward = float(self.compute_reward(self.point, self.goal, None))
        return self._observe(), reward, reward == 0, self.steps == 50, {"is_success": reward == 0}

    def _observe(self) -> dict[str, np.ndarray]:
        return dict(observation=self.point.copy(), achieved_goal=self.point.copy(), desired_goal=self.goal.copy())


class Gearbox(gym.Env):
    """Meet a demand from -1 to 1 with a throttle from 0 to 1, in reverse or forward gear. Neutral does nothing.

    A step pays 1 less the error, so the best return of its 20 steps is 20. Always idling earns 10.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-1, 1, (1,))
        self.action_space = spaces.Dict(gear=spaces.Discrete(3, start=-1), throttle=spaces.Box(0, 1, (1,)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        return self._next_demand(), {}

    def step(self, action: Any) -> Step:
        error, self.steps = abs(action["gear"] * action["throttle"][0] - self.demand), self.steps + 1
        return self._next_demand(), float(1 - error), False, self.steps == 20, {}

    def _next_demand(self) -> np.ndarray:
        self.demand = self.np_random.uniform(-1, 1)
        return np.array([self.demand], np.float32)


class Countdown(gym.Env):
    """Shows the steps that are left, from 20 down. Each pays 5 if the action is 1, and 2 otherwise."""

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Box(0, 20, (1,)), spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.left = 20
        return np.array([self.left], np.float32), {}

    def step(self, action: Any) -> Step:
        self.left -= 1
        return np.array([self.left], np.float32), 2.0 + 3 * int(action), self.left == 0, False, {}


def spinning_reward(observation: np.ndarray, action: np.ndarray, next_observation: np.ndarray) -> np.ndarray:
    """Pay a Pendulum for turning at 5 radians a second."""
    return -np.abs(next_observation[..., 2] - 5)


class Spinning(gym.Wrapper):
    """Pendulum-v1 with that reward."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))

    def step(self, action: Any) -> Step:
        observation, _, *rest = super().step(action)
        return observation, float(spinning_reward(observation, action, observation)), *rest


def running_reward(observation: Any, action: np.ndarray, next_observation: Any) -> np.ndarray:
    """Give walker-run's reward for steps of two frames. The unseen frame is taken to lie midway between the others."""
    from dm_control import suite

    env = suite.load("walker", "run")

    def paid(orientations: np.ndarray, height: np.ndarray, velocity: np.ndarray) -> float:
        angles = np.arctan2(orientations[1::2], orientations[::2])  # of the torso, and then down each leg
        joints = (angles[[0, 1, 2, 0, 4, 5]] - angles[1:] + np.pi) % (2 * np.pi) - np.pi
        env.physics.data.qpos[:], env.physics.data.qvel[:] = [height.item() - 1.3, 0, angles[0], *joints], velocity
        env.physics.forward()
        return env.task.get_reward(env.physics)

    before, after = (
        np.array(list(map(paid, each["orientations"], each["height"], each["velocity"])))
        for each in (observation, next_observation)
    )
    return (before + after) / 2 + after
