"""Small envs with known answers, in which a continuous action meets a threshold, and its slope misleads."""

from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.known_tasks import Counted


class Reorder(Counted):
    """Order up to 30 units at 1 each, to sell at 4. Any order costs 15 more, so a small one is worse than none.

    Ordering 30 below a stock of 4 scores about 390, and never ordering 13.

    :param history: How many of the last demands are shown too. They say nothing of the next
    """

    action_space = spaces.Box(0, 30, (1,))

    def __init__(self, history: int = 0) -> None:
        self.history, self.observation_space = history, spaces.Box(0, np.inf, (1 + history,))

    def begin(self) -> Any:
        self.stock, self.demands = self.np_random.uniform(0, 10), self.np_random.poisson(4, self.history)
        return np.array([self.stock, *self.demands], np.float32)

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        order, demand = float(action[0]) if action[0] >= 1 else 0.0, self.np_random.poisson(4)
        sold = min(stock := min(self.stock + order, 40), demand)
        self.stock, self.demands = stock - sold, np.append(self.demands, demand)[1:]
        reward = 4 * sold - order - 15 * (order > 0) - 0.1 * self.stock
        return np.array([self.stock, *self.demands], np.float32), reward, False, self.steps == 50


class Dial(Counted):
    """The action is rounded to one of five settings. The one that suits the job pays 1, so the best return is 20."""

    observation_space = action_space = spaces.Box(0, 4, (1,))
    settings = 3, 0, 4, 1, 2

    def begin(self) -> Any:
        self.job = self.np_random.integers(5)
        return np.array([self.job], np.float32)

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        reward = float(round(float(action[0])) == self.settings[self.job])
        return self.begin(), reward, False, self.steps == 20
