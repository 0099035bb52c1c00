"""Measure async collection, real-time acting and two ranks, each against its plain counterpart. Run it alone.

python -m benchmarks.scaling [overlap] [real-time] [ranks]
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import torch

from benchmarks.tables import command_line, markdown, publish
from sb3_dreamer import Dreamer, make_env

ENV = "dm_control/walker-walk-v0"
ROUNDS = 3
PERIOD = 0.05  # seconds between the real-time env's ticks
UPDATE_SECONDS = 0.2
V3 = dict(size="1m", compile=False, device="cpu")


class Slow(gym.Wrapper):
    """Waits in every step, as for a simulator elsewhere."""

    seconds = 0.0

    def step(self, action: np.ndarray) -> tuple:
        time.sleep(self.seconds)
        return super().step(action)


class Ticking(gym.Wrapper):
    """Gives an observation at each tick of a clock. The action is on time if it comes before the next."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.latencies: list[float] = []
        self.tick: float | None = None

    def step(self, action: np.ndarray) -> tuple:
        now = time.perf_counter()
        if self.tick is not None:
            self.latencies.append(now - self.tick)
        self.tick = max((self.tick or now) + PERIOD, now)
        result = super().step(action)
        time.sleep(max(self.tick - time.perf_counter(), 0))
        return result


def seconds_an_update(model: Dreamer, updates: int = 10) -> float:
    """Time updates alone."""
    model.train(1)
    started = time.perf_counter()
    model.train(updates)
    return (time.perf_counter() - started) / updates


def overlap() -> str:
    """Train with an env that waits as long as the updates take, which are long or short."""
    rows = []
    for preset, settings, updates in (("dreamer-v3", V3, 16), ("MlpPolicy", {}, 60)):
        env = Slow(make_env(ENV))
        model = Dreamer(preset, env, learning_starts=100, seed=0, **settings).learn(100)
        steps = round(updates * model.batch_size * model.batch_length / model.train_ratio)
        env.seconds = seconds_an_update(model, updates // 2) * updates / steps
        rates: dict[bool, list[float]] = {False: [], True: []}
        for _ in range(ROUNDS):
            for model.async_collection, results in rates.items():
                started, before = time.perf_counter(), model._n_updates
                model.learn(steps, reset_num_timesteps=False)
                results.append(steps / (time.perf_counter() - started))
                assert model._n_updates - before == updates
        plain, overlapped = map(statistics.median, rates.values())
        wait = f"{1000 * env.seconds:.0f} ms"
        rows.append([f"`{preset}`", wait, f"{plain:.2f}", f"{overlapped:.2f}", f"{overlapped / plain:.2f}x"])
    return markdown(["Preset", "The env's wait in each step", "Steps/s, synchronous", "Steps/s, async", "Gain"], rows)


def real_time() -> str:
    """Act at 20 Hz while the learner runs 200 ms updates without a pause."""
    model = Dreamer("MlpPolicy", make_env(ENV), learning_starts=100, seed=0).learn(100)
    while (seconds := seconds_an_update(model, 5)) < UPDATE_SECONDS:
        model.batch_size += 4
    model.train_ratio = model.batch_size * model.batch_length / 2  # twice what can be done
    rows = []
    for model.async_collection, steps in ((False, 100), ("real_time", 1200)):
        model.set_env(env := Ticking(make_env(ENV)))
        updates = model._n_updates
        model.learn(steps)
        latencies = 1000 * np.array(env.latencies)
        on_time = f"{(latencies <= 1000 * PERIOD).sum():,} of {len(latencies):,}"
        delays = (f"{delay:.1f} ms" for delay in (np.median(latencies), latencies.max()))
        rows.append([f"`{model.async_collection!r}`", on_time, *delays, model._n_updates - updates])
    header = ["`async_collection`", "Actions on time", "Median delay", "Worst delay"]
    return markdown([*header, f"Updates, of {1000 * seconds:.0f} ms"], rows)


def ranks() -> str:
    """Train V3 at size 1M with one thread a process. Two jobs that never talk show what the machine allows."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    rates: dict[tuple[int, int, int], list[float]] = {(1, 1, 16): [], (2, 1, 16): [], (1, 2, 32): [], (1, 2, 16): []}
    for _ in range(ROUNDS):
        for (jobs, count, batch_size), results in rates.items():
            flags = f"--nproc-per-node={count} -m benchmarks.scaling --as-rank-with-batch {batch_size}"
            command = [*torchrun, *flags.split()]
            started = [subprocess.Popen(command, env=one_thread, stdout=subprocess.PIPE) for _ in range(jobs)]
            results.append(sum(float(job.communicate()[0]) for job in started))
    medians = {setup: statistics.median(results) for setup, results in rates.items()}
    rows = [[*setup, f"{rate:,.0f}", f"{rate / medians[1, 1, 16]:.2f}x"] for setup, rate in medians.items()]
    return markdown(["Separate jobs", "Ranks in each", "`batch_size`", "Replayed steps/s, in all", "Gain"], rows)


def as_rank(batch_size: int) -> None:
    """Print the rate of twelve updates, with the collection that earns them."""
    steps_an_update = batch_size * 64 // 512
    model = Dreamer("dreamer-v3", ENV, batch_size=batch_size, learning_starts=200, seed=0, **V3)
    model.learn(200 + 2 * steps_an_update)
    started, updates = time.perf_counter(), model._n_updates
    model.learn(12 * steps_an_update, reset_num_timesteps=False)
    if os.environ["RANK"] == "0":
        print((model._n_updates - updates) * batch_size * 64 / (time.perf_counter() - started))


def main() -> None:
    """Run the command."""
    parts = {"overlap": overlap, "real-time": real_time, "ranks": ranks}
    parser = command_line(__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--as-rank-with-batch", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.as_rank_with_batch:
        as_rank(arguments.as_rank_with_batch)
        return
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"{unknown.pop()!r} is none of {', '.join(parts)}")
    for name in arguments.parts:
        publish(name, parts[name](), arguments.keep)


if __name__ == "__main__":
    main()
