"""Small envs with known answers, whose sensors no mean and spread can describe."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.known_tasks import Counted


class Dosing(Counted):
    """Bring a concentration to a target. Both lie anywhere in six decades, and a dose multiplies the first.

    The cost is the distance in decades. The best rule scores about -5, and doing nothing -80.
    """

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def begin(self) -> Any:
        self.decades = self.np_random.uniform(-6, 0, 2)
        return (10**self.decades).astype(np.float32)

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.decades[0] = np.clip(self.decades[0] + 0.5 * action[0], -7, 1)
        return (10**self.decades).astype(np.float32), -np.ptp(self.decades), False, self.steps == 40


class Chase(Counted):
    """Walk to a goal, which pays 1 and turns up elsewhere. Heading straight for it earns about 14, and chance 1."""

    observation_space, action_space = spaces.Box(-1, 1, (4,)), spaces.Discrete(4)

    def begin(self) -> Any:
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        return self._sensors()

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.place = np.clip(self.place + 0.15 * np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])[action], -1, 1)
        if has_arrived := np.linalg.norm(self.place - self.goal) < 0.25:
            self.goal = self.np_random.uniform(-1, 1, 2)
        return self._sensors(), float(has_arrived), False, self.steps == 100

    def _sensors(self) -> Any:
        return np.concatenate([self.place, self.goal], dtype=np.float32)


class Dropouts(gym.ObservationWrapper):
    """Shows -999 in place of one reading in twenty, as a logger does for one that is missing."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = spaces.Box(-np.inf, np.inf, env.observation_space.shape)

    def observation(self, observation: Any) -> Any:
        return np.where(self.np_random.random(observation.shape) < 0.05, np.float32(-999), observation)
