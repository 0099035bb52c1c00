"""Count the cells of a maze with no reward that Plan2Explore visits, and that random actions do.

python -m benchmarks.exploration
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.tables import command_line, markdown, publish
from sb3_dreamer import Dreamer

STEPS = 3200
# A tiny agent with high rates, so that a run takes seconds.
SETTINGS = dict(size="tiny", batch_length=6, horizon=5, gamma=0.9, learning_starts=400, train_ratio=20, device="cpu")
SETTINGS |= dict(learning_rate=5e-3, warmup_updates=20, ent_coef=1e-3, policy_kwargs=dict(ensemble_size=5))
SETTINGS |= dict(actor_learning_rate=3e-3, critic_learning_rate=3e-3)
SETTINGS |= dict(noise_span=1)  # correlated noise explores well by itself, and would hide what Plan2Explore adds


class Maze(gym.Env):
    """A point in four rooms with no reward. It starts in a corner, and moves at most half a cell along each axis."""

    PLAN = (
        ".....#.....",
        ".....#.....",
        "...........",
        "...........",
        ".....#.....",
        "##..###..##",
        ".....#.....",
        "...........",
        "...........",
        ".....#.....",
        ".....#.....",
    )

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 11, (2,), np.float32)
        self.action_space = spaces.Box(-0.5, 0.5, (2,), np.float32)
        self.visited: set[tuple[int, int]] = set()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.position, self.steps = np.full(2, 0.5, np.float32), 0
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple:
        for move in np.diag(action):  # one axis at a time, so that it slides along walls
            row, column = np.floor(self.position + move).astype(int).tolist()
            if 0 <= row < 11 and 0 <= column < 11 and self.PLAN[row][column] == ".":
                self.position = self.position + move
                self.visited.add((row, column))
        self.steps += 1
        return self.position, 0.0, False, self.steps == 40, {}


def cells_visited(seed: int, **changes: Any) -> int:
    """Train in four copies of the maze, and count the cells that any of them reached."""
    envs = make_vec_env(Maze, 4)
    Dreamer("MlpPolicy", envs, seed=seed, **SETTINGS | changes).learn(STEPS)
    return len(set().union(*envs.get_attr("visited")))


def main() -> None:
    """Run the command."""
    parser = command_line(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    agents = {
        "Random actions": dict(learning_starts=STEPS),
        "Plan2Explore": dict(exploration="plan2explore"),
        "Random actions with the recipe's `noise_span=64`": dict(learning_starts=STEPS, noise_span=64),
    }
    header = [f"Of {''.join(Maze.PLAN).count('.')} cells", *(f"Seed {seed}" for seed in arguments.seeds)]
    rows = [[name, *(cells_visited(seed, **changes) for seed in arguments.seeds)] for name, changes in agents.items()]
    publish("exploration", markdown(header, rows), arguments.keep)


if __name__ == "__main__":
    main()
