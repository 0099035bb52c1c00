"""Time make_env's frames against dm_control's own, on the same states in the same run.

Exits with an error if one of the common tasks misses a target.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.tables import command_line, markdown, publish
from sb3_dreamer import make_env

TASKS = ["walker-walk", "cheetah-run", "cartpole-swingup", "finger-spin", "reacher-easy", "quadruped-walk"]
HARD_TASKS = ["humanoid_CMU-run", "quadruped-escape"]  # shown, but known to gain less
MOST_DIFFERENCE, MOST_TIME, LEAST_FAST_GAIN = 0.1, 2 / 3, 4


def measure(task: str, frames: int) -> dict[str, tuple[float, float]]:
    """Give each way of drawing's median seconds, and its mean absolute difference from dm_control's pixels."""
    build = partial(make_env, f"dm_control/{task}-v0", seed=0)
    envs = {"own": build(), "default": build(pixels=True), "fast": build(pixels=True, fast_render=True)}
    draw: dict[str, Callable] = {name: env.render for name, env in envs.items()}
    own = envs["own"].unwrapped
    draw["own"] = partial(own.physics.render, 64, 64, own.render_kwargs["camera_id"])
    seconds, pictures = {name: [] for name in envs}, {name: [] for name in envs}
    for _ in range(frames):
        action = envs["own"].action_space.sample()
        for name, env in envs.items():
            for _ in range(5):
                env.unwrapped.step(action)
            draw[name]()  # so that the switch of OpenGL context is not timed
            started = time.perf_counter()
            pictures[name].append(draw[name]())
            seconds[name].append(time.perf_counter() - started)
    for env in envs.values():
        env.close()
    reference = np.array(pictures["own"], int)
    return {name: (statistics.median(seconds[name]), np.abs(pictures[name] - reference).mean()) for name in envs}


def main() -> None:
    """Run the command."""
    parser = command_line(__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS + HARD_TASKS)
    parser.add_argument("--frames", type=int, default=30)
    arguments = parser.parse_args()
    rows, missed = [], []
    for task in arguments.tasks:
        (own, _), (default, difference), (fast, fast_difference) = measure(task, arguments.frames).values()
        share, gain = default / own, own / fast
        rows.append(
            [task, f"{own * 1e3:.1f}", f"{share:.2f}", f"{difference:.3f}", f"{gain:.1f}", f"{fast_difference:.1f}"]
        )
        if task not in HARD_TASKS and (difference > MOST_DIFFERENCE or share > MOST_TIME or gain < LEAST_FAST_GAIN):
            missed.append(task)
    header = ["Task", "dm_control, ms", "Default: share of that time", "Difference", "Fast: speed-up", "Difference"]
    publish("rendering", markdown(header, rows), arguments.keep)
    sys.exit(f"A target is missed on {', '.join(missed)}." if missed else 0)


if __name__ == "__main__":
    main()
