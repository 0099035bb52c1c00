"""Train one preset with no other setting, and print its evaluation return as it goes.

python benchmarks/learning.py dmc-walker dm_control/walker-walk-v0 --every 10000 --seed 0
"""

import argparse
import time

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dreamer import Dreamer, make_env

EPISODES = 10
EVALUATION_SEED = 10_000


class Report(BaseCallback):
    """Evaluates deterministically on the same ten episodes each time. The clock stops meanwhile."""

    def __init__(self, env_id: str, pixels: bool, every: int) -> None:
        super().__init__()
        self.every = every
        self.envs = make_vec_env(lambda: make_env(env_id, pixels=pixels), EPISODES)
        self.started = time.perf_counter()

    def _on_step(self) -> bool:
        if self.num_timesteps % self.every == 0:
            paused = time.perf_counter()
            self.envs.seed(EVALUATION_SEED)
            returns, _ = evaluate_policy(self.model, self.envs, EPISODES, return_episode_rewards=True)
            minutes = (paused - self.started) / 60
            print(f"{self.num_timesteps:11} {minutes:8.1f} {np.mean(returns):8.0f} {np.min(returns):8.0f}", flush=True)
            self.started += time.perf_counter() - paused
        return True


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset")
    parser.add_argument("env")
    parser.add_argument("--pixels", action="store_true")
    parser.add_argument("--steps", type=int, help="agent steps; by default the preset's budget")
    parser.add_argument("--every", type=int, default=5000, help="agent steps between evaluations")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)

    print(f"{arguments}\nagent steps  minutes     mean    worst")
    report = Report(arguments.env, arguments.pixels, arguments.every)
    env = make_env(arguments.env, pixels=arguments.pixels)
    Dreamer(arguments.preset, env, seed=arguments.seed).learn(arguments.steps, report)


if __name__ == "__main__":
    main()
