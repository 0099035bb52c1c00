"""Small envs whose right answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Echo(gym.Env):
    """Observes (env, episode, step, last action), and pays the last action. Odd episodes end in termination."""

    def __init__(self, index=0, lengths=(5,), discrete=False, reuse_array=False):
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)
        self.action_space = spaces.Discrete(3, start=1) if discrete else spaces.Box(-2, 2, (1,), np.float32)
        self.index, self.lengths, self.reuse_array = index, lengths, reuse_array
        self.episode = -1
        self.array = np.zeros(4, np.float32)

    def observe(self, action):
        self.array[:] = self.index, self.episode, self.steps, action
        return self.array if self.reuse_array else self.array.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = self.episode + 1, 0
        return self.observe(0), {}

    def step(self, action):
        self.steps += 1
        action = np.asarray(action).item()
        ended = self.steps >= self.lengths[self.episode % len(self.lengths)]
        return self.observe(action), action, ended and self.episode % 2 == 1, ended and self.episode % 2 == 0, {}


class AnySpaces(gym.Env):
    """Random observations from any space. Insists on valid actions."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action if isinstance(action, tuple) else np.asarray(action)), action
        self.steps += 1
        return self.observation_space.sample(), 1.0, self.steps == 5, False, {}


class Reach(gym.Env):
    """Steer a point from +-1 to 0 in steps of at most 0.25, over 8 steps. The best return is 6.5; staying earns 0."""

    def __init__(self):
        self.observation_space = spaces.Box(-2, 2, (1,), np.float32)
        self.action_space = spaces.Box(-0.25, 0.25, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.choice([-1.0, 1.0]), 0
        return np.array([self.position], np.float32), {}

    def step(self, action):
        self.position = float(np.clip(self.position + action[0], -2, 2))
        self.steps += 1
        return np.array([self.position], np.float32), 1 - abs(self.position), False, self.steps == 8, {}


class Corridor(gym.Env):
    """Walk two cells to the end that a sign points at. That end pays 1 and the other -1; both are terminal."""

    def __init__(self):
        self.observation_space = spaces.MultiDiscrete([5, 2])
        self.action_space = spaces.Discrete(2)

    def observe(self):
        return np.array([self.cell, self.sign])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.sign, self.steps = 2, self.np_random.integers(2), 0
        return self.observe(), {}

    def step(self, action):
        self.cell += 2 * int(action) - 1
        self.steps += 1
        at_end = self.cell in (0, 4)
        reward = (1.0 if self.cell == 4 * self.sign else -1.0) * at_end
        return self.observe(), reward, at_end, self.steps == 8, {}


class PixelCorridor(Corridor):
    """The corridor as a picture: the walker's cell in red above, the paying end in green below."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, 255, (12, 15, 3), np.uint8)

    def observe(self):
        image = np.zeros((12, 15, 3), np.uint8)
        image[:6, 3 * self.cell : 3 * self.cell + 3, 0] = 255
        image[6:, 12 * self.sign : 12 * self.sign + 3, 1] = 255
        return image


class Recall(gym.Env):
    """A cue, at the first step only, tells whether a door hides 2 or -2. The fourth action opens it or leaves it.

    Cues alternate, so the best mean return is 1. With no memory it is 0.
    """

    def __init__(self):
        self.observation_space = spaces.MultiDiscrete([3, 5])
        self.action_space = spaces.Discrete(2)
        self.cue = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = 1 - self.cue, 0
        return np.array([self.cue, 0]), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == 4
        return np.array([2, self.steps]), (4.0 * self.cue - 2) * action * ended, ended, False, {}
