"""Train agents through train.py, and keep each run's evaluations in benchmarks/results/.

python -m benchmarks.learning --agents dmc sac --tasks walker-walk cheetah-run --seeds 0 1 2

A run that has a result is skipped, and an unfinished run of Dreamer is resumed. At the end, and also with no flags, the
tables of docs/results.md and its plots are made again from all the results.
"""

import argparse
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from benchmarks.learning_report import write_report
from benchmarks.learning_results import Result, Run
from benchmarks.tables import ROOT, commit, processor
from sb3_dreamer.zoo.runs.folder import RunFolder

EPISODES = 10
EVALUATIONS = 10
MACHINES = "machines.txt"  # a line for each start of a run, which may be resumed on other hardware


def flags(run: Run, frames: int) -> list[str]:
    """Give the flags of train.py for a run."""
    steps = frames // run.frames_per_step
    words = f"--env {run.env_id} --seed {run.seed} -n {steps} --eval-freq {steps // EVALUATIONS}".split()
    words += f"--eval-episodes {EPISODES} --n-eval-envs {EPISODES} --num-threads {run.threads} --video-freq -1".split()
    if run.preset is None:
        return [*words, "--algo", run.agent]
    if run.preset == "dmc-vision":
        words += ["--conf-file", "dreamer_pixels.yml", "--env-kwargs", f"action_repeat:{run.frames_per_step}"]
        words += ["fast_render:true"] * run.is_dm_control
    return [*words, "-params", f"policy:{run.preset}", *(f"{name}:{value}" for name, value in run.changes.items())]


def train(run: Run, frames: int, log_folder: Path) -> bool:
    """Finish a run and write its result. Tell whether that worked."""
    recipe = zlib.crc32((ROOT / "sb3_dreamer/config/presets.py").read_bytes())  # no run of other presets is resumed
    folder = log_folder / run.task / f"{run.name}-{frames}-{recipe:08x}"
    command = flags(run, frames)
    if unfinished := next(folder.glob("dreamer/*/checkpoints"), None):
        arguments = ["--resume", str(unfinished.parent)]
    else:
        shutil.rmtree(folder, ignore_errors=True)  # other algorithms have no checkpoints
        arguments = ["--log-folder", str(folder), *command]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / MACHINES).open("a") as machines:
        print(torch.cuda.get_device_name() if torch.cuda.is_available() else processor(), file=machines)
    with (log := folder / "output.txt").open("a") as output:
        environment = os.environ | {"OMP_NUM_THREADS": str(run.threads)}
        ended = subprocess.run(
            [sys.executable, ROOT / "train.py", *arguments], stdout=output, stderr=output, env=environment
        )
    result = None if ended.returncode else read_result(run, folder, command)
    if result is None or result.frames[-1] < frames:
        print(f"{run.task} {run.name} did not finish. See {log}", flush=True)
        return False
    result.write()
    print(f"{run.task} {run.name}: {result.returns[-1]:.0f} after {result.minutes[-1]:.1f} minutes", flush=True)
    return True


def read_result(run: Run, folder: Path, command: list[str]) -> Result | None:
    """Read the evaluations in a run's log folder, if there are any."""
    if (file := next(folder.glob("*/*/evaluations.npz"), None)) is None:
        return None
    trained = RunFolder.at(file.parent)
    seconds = dict(np.loadtxt(trained.evaluation_times, delimiter=",", ndmin=2))
    with np.load(file) as evaluations:
        steps, returns = evaluations["timesteps"], evaluations["results"].mean(1)
    return Result(
        run,
        frames=(steps * trained.record().facts["frames_per_step"]).tolist(),
        minutes=[round(seconds[step] / 60, 2) for step in steps],
        returns=returns.round(2).tolist(),
        command=shlex.join(["sb3-dreamer", "train", *command]),
        hardware=" then ".join(dict.fromkeys((folder / MACHINES).read_text().splitlines())),
        versions={name: version(name) for name in ("torch", "stable_baselines3", "gymnasium", "mujoco")},
        settings=trained.settings(),
        commit=commit(),
    )


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agents", nargs="+", default=[], help="presets, agents of docs/results.md, or RL Zoo's")
    parser.add_argument("--tasks", nargs="+", default=[], help="as in walker-walk or Pendulum-v1")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--frames", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=1, help="for each run")
    parser.add_argument("--jobs", type=int, help="runs at once; by default, as many as the cores hold")
    parser.add_argument("--log-folder", type=Path, default=ROOT / "logs" / "benchmark")
    arguments = parser.parse_args()
    if bool(arguments.agents) != bool(arguments.tasks):
        parser.error("give both --agents and --tasks, or neither")
    if arguments.frames <= 0 or arguments.frames % (2 * EVALUATIONS):
        parser.error(f"--frames must be a positive multiple of {2 * EVALUATIONS}")

    combinations = itertools.product(arguments.seeds, arguments.agents, arguments.tasks)
    runs = [Run(task, agent, arguments.threads, seed) for seed, agent, task in combinations]
    wanted = [run for run in dict.fromkeys(runs) if not run.file.exists()]
    print(f"Training {len(wanted)} of {len(runs)} runs", flush=True)
    pool = ThreadPoolExecutor(arguments.jobs or max((os.cpu_count() or 1) // arguments.threads, 1))
    try:
        finished = list(pool.map(lambda run: train(run, arguments.frames, arguments.log_folder), wanted))
    finally:
        pool.shutdown(cancel_futures=True)
    write_report()
    sys.exit(not all(finished))


if __name__ == "__main__":
    main()
