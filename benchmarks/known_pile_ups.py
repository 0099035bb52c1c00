"""Small envs with known answers, in which poor actions add up. Random episodes cost tens of times what good ones do."""

from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.known_tasks import Counted


class SetPoint(Counted):
    """Drive a cart on an endless rail to a set point that jumps now and then. The cost is the distance.

    A tuned controller scores about -14, and chance -280.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(-1, 1, (1,))

    def begin(self) -> Any:
        self.place, self.speed, self.goal = self.np_random.uniform(-2, 2), 0.0, self.np_random.uniform(-2, 2)
        return self._sensors()

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.speed = 0.8 * self.speed + 0.15 * float(action[0])
        self.place += self.speed
        cost = abs(self.place - self.goal)
        if self.np_random.random() < 0.03:
            self.goal = self.np_random.uniform(-2, 2)
        return self._sensors(), -cost, False, self.steps == 100

    def _sensors(self) -> Any:
        return np.array([self.place, self.speed, self.goal], np.float32)


class Backlog(Counted):
    """Order up to 20 units, which take two steps to come. A unit in stock costs 1 a step, and one that is owed 4.

    Ordering up to a fixed level scores about -570, and chance -26,000.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(21)

    def begin(self) -> Any:
        self.stock, self.coming = self.np_random.uniform(5, 15), [5, 5]
        return np.array([self.stock, *self.coming], np.float32)

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.stock += self.coming[0] - self.np_random.poisson(5)
        self.coming = [self.coming[1], action]
        cost = max(self.stock, -4 * self.stock)
        return np.array([self.stock, *self.coming], np.float32), -cost, False, self.steps == 100


class Hover(Counted):
    """Hold a drone at the origin of an open sky. The reward falls from 1 towards 0 with the distance.

    A tuned controller scores about 198, and chance 27.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(-1, 1, (2,))

    def begin(self) -> Any:
        self.place, self.speed = self.np_random.uniform(-1, 1, 2), np.zeros(2)
        return self._sensors()

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.speed = 0.98 * self.speed + 0.05 * (4 * action - [0, 1])
        self.place = self.place + 0.05 * self.speed
        reward = 1 / (1 + self.place @ self.place)
        return self._sensors(), reward, False, self.steps == 200

    def _sensors(self) -> Any:
        return np.concatenate([self.place, self.speed], dtype=np.float32)
