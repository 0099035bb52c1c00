"""Envs with known answers that set a new goal in each of their few episodes."""

from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.known_tasks import Counted


class Swarm(Counted):
    """Steer three robots, each to its own goal. A tuned controller scores about -11."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (18,)), spaces.Box(-1, 1, (6,))

    def begin(self) -> Any:
        (self.places, self.goals), self.speeds = self.np_random.uniform(-1, 1, (2, 6)), np.zeros(6)
        return self._sensors()

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.speeds = 0.8 * self.speeds + 0.05 * action
        self.places = self.places + self.speeds
        distances = np.linalg.norm((self.places - self.goals).reshape(3, 2), axis=1)
        return self._sensors(), -distances.sum(), False, self.steps == 50

    def _sensors(self) -> np.ndarray:
        return np.concatenate([self.places, self.speeds, self.goals], dtype=np.float32)


class Rooms(Counted):
    """Heat ten rooms to their set points, at a small cost. A controller that knows the building scores about -4.4."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (21,)), spaces.Box(0, 1, (10,))

    def begin(self) -> Any:
        uniform = self.np_random.uniform
        self.rooms, self.set_points, self.outside = uniform(15, 25, 10), uniform(19, 23, 10), uniform(0, 15)
        return self._sensors()

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.rooms = 0.9 * self.rooms + 0.05 * (self.outside + np.roll(self.rooms, 1)) + 2 * action
        cost = np.abs(self.rooms - self.set_points).mean() + 0.1 * action.mean()
        return self._sensors(), -cost, False, self.steps == 50

    def _sensors(self) -> np.ndarray:
        return np.concatenate([self.rooms, self.set_points, [self.outside]], dtype=np.float32)


class Target(Counted):
    """Earn 1 for each step within a small disc, which lies elsewhere in each episode. The best earn about 47."""

    observation_space, action_space = spaces.Box(-1, 1, (4,)), spaces.Box(-1, 1, (2,))

    def begin(self) -> Any:
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        return np.concatenate([self.place, self.goal], dtype=np.float32)

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.place = np.clip(self.place + 0.15 * action, -1, 1)
        reward = float(np.linalg.norm(self.place - self.goal) < 0.25)
        return np.concatenate([self.place, self.goal], dtype=np.float32), reward, False, self.steps == 50
