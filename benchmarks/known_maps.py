"""Small envs that show a map, and whose right answers are known."""

from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.known_tasks import Counted

MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


class SlipperyRoom(Counted):
    """Reach the goal (3) among walls (1), all placed anew each time. A fifth of the moves are random.

    The best agents arrive in nearly every episode, and a random one in about a third.
    """

    observation_space = spaces.Box(0, 3, (7, 7), np.int64)
    action_space = spaces.Discrete(4)

    def begin(self) -> Any:
        self.place, self.goal, *self.walls = (divmod(int(cell), 7) for cell in self.np_random.choice(49, 8, False))
        return self._map()

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        move = MOVES[self.np_random.integers(4) if self.np_random.random() < 0.2 else action]
        if (place := tuple((self.place + move).clip(0, 6).tolist())) not in self.walls:
            self.place = place
        has_arrived = self.place == self.goal
        return self._map(), float(has_arrived), has_arrived, self.steps == 40

    def _map(self) -> np.ndarray:
        cells = np.zeros((7, 7), np.int64)
        cells[tuple(np.transpose(self.walls))], cells[self.goal], cells[self.place] = 1, 3, 2
        return cells


class Coins(Counted):
    """Fetch coin after coin on a 6 x 6 map, whose two layers are flattened to floats. The best earn about 10."""

    observation_space = spaces.Box(0, 1, (72,))
    action_space = spaces.Discrete(4)

    def begin(self) -> Any:
        self.place = self.coin = self.np_random.integers(6, size=2)
        return self._map()

    def advance(self, action: Any) -> tuple[Any, float, bool, bool]:
        self.place = (self.place + MOVES[action]).clip(0, 5)
        reward = float((self.place == self.coin).all())
        return self._map(), reward, False, self.steps == 40

    def _map(self) -> np.ndarray:
        while (self.place == self.coin).all():
            self.coin = self.np_random.integers(6, size=2)
        layers = np.zeros((6, 6, 2), np.float32)
        layers[*self.place, 0] = layers[*self.coin, 1] = 1
        return layers.ravel()
