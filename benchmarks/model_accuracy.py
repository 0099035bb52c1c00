"""Score a default agent's world model on an electric motor and on walker-walk, and draw each report.

pip install gym-electric-motor==3.0.3
python -m benchmarks.model_accuracy --steps 20000

A task whose agent is not given gets a new one, which is saved in --folder with the figures.
"""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.tables import DOCS, ROOT, command_line, markdown, publish
from sb3_dreamer import Dreamer, evaluate_world_model
from sb3_dreamer.dream.report import WorldModelReport

HORIZONS = (1, 5, 10, 20)
EVALUATION_SEED = 10_000
HEADER = ["Task", "Steps", *(f"{ahead} ahead" for ahead in HORIZONS), "Signals always ahead", "Coverage"]
HEADER += ["Reward error (constant)", "Value (real)"]


class Task(NamedTuple):
    """An env, and the titles of the signals to draw."""

    env_id: str
    signals: dict[str, str] | None


TASKS = {
    "motor": Task(
        "gym_electric_motor:Cont-CC-PMSM-v0",
        {"0[1]": "torque", "0[2]": "i_a", "0[5]": "i_sd", "0[6]": "i_sq", "0[10]": "u_sd", "0[12]": "angle"}
        | {"1[0]": "i_sd reference", "1[1]": "i_sq reference"},
    ),
    "walker": Task("dm_control/walker-walk-v0", None),
}


def cells(name: str, report: WorldModelReport) -> list[str]:
    """Give a report's part of a row, and print the signals at which the model loses."""
    moved, summary = ~(report.observation_baseline == 0).any(0), report.summary()
    ratios = report.observation_error[:, moved] / report.observation_baseline[:, moved]
    for signal, column in zip(np.array(report.signals)[moved], ratios.T, strict=True):
        if (column >= 1).any():
            horizons = np.flatnonzero(column >= 1) + 1
            print(f"{name}, {signal}: up to {np.nanmax(column):.3g} times, at {horizons} steps ahead")
    return [
        *(f"{np.median(ratios[ahead - 1]):.2f}".replace("nan", "ended") for ahead in HORIZONS),
        f"{(~(ratios >= 1).any(0)).sum()} of {moved.sum()}",
        f"{summary['coverage']:.2f}",
        f"{summary['reward_error']:.3g} ({summary['reward_baseline']:.3g})",
        f"{summary['value']:.3g} ({summary['discounted_return']:.3g})",
    ]


def main() -> None:
    """Run the command."""
    parser = command_line(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    for name in TASKS:
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=f"a saved agent for the {name}")
    parser.add_argument("--steps", type=int, default=20_000, help="steps that a new agent takes")
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=ROOT / "logs" / "model-accuracy")
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in options.tasks:
        env_id, signals = TASKS[name]
        if saved := getattr(options, name):
            model = Dreamer.load(saved, device="cpu")
        else:
            model = Dreamer("MultiInputPolicy", env_id, seed=options.seed, device="cpu").learn(options.steps)
            model.save(options.folder / name)
        report = evaluate_world_model(model, env_id, options.episodes, max(HORIZONS), seed=EVALUATION_SEED)
        report.plot(signals).savefig(figure := options.folder / f"model-accuracy-{name}.png")
        if options.keep:
            shutil.copy(figure, DOCS / "images")
        rows.append([f"`{env_id.rpartition(':')[2]}`", f"{model.num_timesteps:,}", *cells(name, report)])
    publish("model-accuracy", markdown(HEADER, rows), options.keep)


if __name__ == "__main__":
    main()
