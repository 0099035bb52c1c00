"""This package, through its public interface. Unlike the peers', its update includes sampling from replay."""

from typing import Any

import gymnasium as gym
import numpy as np
from torch.utils.flop_counter import FlopCounterMode
from workloads import ACTIONS, BATCH_SIZE, HORIZON, Contender, Setup

from sb3_dreamer import Dreamer


class Noise(gym.Env):
    """Random observations and rewards."""

    def __init__(self, observation_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, gym.spaces.Box(-1, 1, (ACTIONS,))

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.observation_space.sample(), self.np_random.random(), False, False, {}


def build(setup: Setup) -> Contender:
    """Make an agent with a thousand random steps in replay."""
    workload, shape = setup.workload, setup.workload.observation_shape
    space = gym.spaces.Box(0, 255, shape, np.uint8) if workload.pixels else gym.spaces.Box(-1, 1, shape)
    arguments: dict[str, Any] = dict(
        size="1m" if workload.version == 3 else None,
        batch_size=BATCH_SIZE,
        batch_length=workload.batch_length,
        horizon=HORIZON,
        train_ratio=0,
        compile={"eager": False, "graphs": "auto", "compiled": True}[setup.mode],
        precision=setup.precision,
        device=setup.device,
    )
    model = Dreamer(f"dreamer-v{workload.version}", Noise(space), **arguments).learn(1000)
    observation, state = space.sample(), None

    def act() -> None:
        nonlocal state
        _, state = model.predict(observation, state)

    def count_flops() -> int:
        with FlopCounterMode(display=False) as counter:
            model.train(1)
        return counter.get_total_flops()

    parameters = [parameter for parameter in model.policy.parameters() if parameter.requires_grad]
    return Contender(parameters, lambda: model.train(1), act, count_flops if setup.mode == "eager" else None)
