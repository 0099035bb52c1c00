"""This package, through its public interface. Unlike the peers', its update includes sampling from replay."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from torch.utils.flop_counter import FlopCounterMode
from workloads import ACTIONS, BATCH_SIZE, HORIZON, Contender, Setup

from sb3_dreamer import Dreamer, make_env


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
        compile=setup.mode != "eager",
        precision=setup.precision,
        device=setup.device,
    )
    return _contender(Dreamer(f"dreamer-v{workload.version}", Noise(space), **arguments).learn(1000), setup.mode)


def build_recipe(preset: str, mode: str, device: str, scratch: Path) -> Contender:
    """Put an agent on walker-walk. The release goes first, and saves the agent that the modes of this commit load."""
    env = make_env("dm_control/walker-walk-v0", **(dict(pixels=True, fast_render=True) if "vision" in preset else {}))
    arguments: dict[str, Any] = dict(device=device) | ({} if mode == "default" else dict(compile=mode != "eager"))
    if mode in ("default", "today's recipe"):
        model = Dreamer(preset, env, **arguments)
    else:
        model = Dreamer.load(scratch / "agent.zip", env, **arguments)
    if mode == "default":
        model.save(scratch / "agent.zip")
    contender = _contender(model.learn(model.learning_starts), mode)
    return contender._replace(learn=lambda steps: model.learn(steps, reset_num_timesteps=False))


def _contender(model: Dreamer, mode: str) -> Contender:
    observation, state = model.observation_space.sample(), None

    def act() -> None:
        nonlocal state
        _, state = model.predict(observation, state)

    def count_flops() -> int:
        with FlopCounterMode(display=False) as counter:
            model.train(1)
        return counter.get_total_flops()

    parameters = [parameter for parameter in model.policy.parameters() if parameter.requires_grad]
    return Contender(parameters, lambda: model.train(1), act, count_flops if mode == "eager" else None)
