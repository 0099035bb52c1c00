"""Envs and wrappers whose scores are known: `--gym-packages tests.zoo.tasks`."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

ZERO = np.zeros(1, np.float32)


def prize(seed):
    return np.random.default_rng(seed).random()


class Lottery(gym.Env):
    """Pays a prize that the episode's seed alone decides, at the last of its three steps."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize, self.steps = self.np_random.random(), 0
        return ZERO, {}

    def step(self, action):
        self.steps += 1
        is_last = self.steps == 3
        return (
            ZERO,
            self.pay * self.prize * is_last,
            is_last,
            False,
            {"is_success": self.prize > 0.5, "cost": self.steps},
        )


class Endless(Lottery):
    def step(self, action):
        return ZERO, 1.0, False, False, {}


class Quitter(Lottery):
    """Each step costs 1, and action 1 ends the episode."""

    def step(self, action):
        return ZERO, -1.0, bool(action), False, {}


class Brake(Lottery):
    """Pays most for the action -0.5."""

    action_space = Box(-1, 1, (1,))

    def step(self, action):
        return ZERO, 1 - abs(float(action[0]) + 0.5), False, False, {}


class Masked(Lottery):
    """Only one action is legal, and which one changes at each step."""

    action_space = Discrete(3)

    def action_masks(self):
        return np.arange(3) == self.steps % 3

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


class Workshop(Lottery):
    """Pays most for tool 1 at a force of 3. Tool 2 is never legal."""

    action_space = Dict(tool=Discrete(3), force=Box(0, 4, (1,)))

    def action_masks(self):
        return [True, True, False]

    def step(self, action):
        assert self.action_space.contains(action)
        assert action["tool"] != 2
        return ZERO, float(action["tool"] - abs(action["force"][0] - 3)), False, False, {}


class Falls(gym.Wrapper):
    """Ends every other episode at its first step, hides `info`, and doubles the reward."""

    episodes = 0

    def reset(self, **kwargs):
        self.episodes += 1
        return self.env.reset(**kwargs)

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, 2 * reward, terminated or self.episodes % 2 == 1, truncated, {}


for task, limit in ((Lottery, None), (Endless, None), (Quitter, 10), (Brake, 10), (Masked, None), (Workshop, 4)):
    gym.register(f"{task.__name__}-v0", task, max_episode_steps=limit, disable_env_checker=True)
