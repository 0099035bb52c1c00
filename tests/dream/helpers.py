"""Agents whose world models give known answers."""

import functools

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_dreamer import Dreamer
from tests.helpers import perturb, tiny
from tests.tasks import Corridor, Reach
from tests.test_learning import QUICK

PICTURE = spaces.Box(0, 255, (12, 16, 3), np.uint8)
MIXED = spaces.Dict(
    picture=PICTURE,
    depth=spaces.Box(0, 255, (12, 16, 1), np.uint8),
    speed=spaces.Box(-1, 1, (2, 2), np.float64),
    count=spaces.Box(0, 9, (2,), np.int32),
    mode=spaces.Discrete(3, start=-1),
    dials=spaces.MultiDiscrete([2, 5], start=[3, 0]),
    switches=spaces.MultiBinary(2),
)
SPACE_PAIRS = {
    "vector": (spaces.Box(-0.1, 0.1, (3,), np.float32), spaces.Box(-1, 1, (2,), np.float32)),
    "picture": (PICTURE, spaces.Discrete(3)),
    "discrete": (spaces.Discrete(4), spaces.MultiBinary(2)),
    "mixed": (MIXED, spaces.MultiDiscrete([2, 3])),
}
UPDATES = {Reach: 360, Corridor: 120}


@functools.cache
def trained(task, seed=0):
    """Learn a task's world model from random actions. Callers must leave the agent as it is."""
    # The policy is of no interest, and one observed number needs a large weight to outweigh the KL.
    changes = dict(learning_starts=3200, horizon=1, imagination_fraction=0.01, reconstruction_coef=300, reward_coef=300)
    model = Dreamer("MlpPolicy", make_vec_env(task, 64), seed=seed, **QUICK | changes).learn(3200)
    for rate, share in [(5e-3, 0.75), (1e-3, 0.25)]:
        model.learning_rate = rate
        model.train(int(share * UPDATES[task]), batch_size=48)
    return model


def untrained(env=None, steps=20, **changes):
    """Give an agent with random weights, and some random steps in replay."""
    model = tiny(env=env, learning_starts=steps + 1, **changes).learn(steps)
    perturb(model.policy)
    return model


@torch.no_grad()
def hold_output(network, values):
    """Make a network give ``values`` whatever its input."""
    last = [module for module in network.modules() if isinstance(module, torch.nn.Linear)][-1]
    last.weight.zero_()
    last.bias.copy_(torch.as_tensor(values))
