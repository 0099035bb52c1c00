"""Train the untouched default on small tasks whose answers are known. It exits with 1 unless every run is right.

Run it after any change to the default's networks, losses or numbers.
"""

import io
import itertools
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import onnxruntime
import torch

from benchmarks.known_maps import Coins, SlipperyRoom
from benchmarks.known_pile_ups import Backlog, Hover, SetPoint
from benchmarks.known_sensors import Chase, Dosing, Dropouts
from benchmarks.known_set_points import Rooms, Swarm, Target
from benchmarks.known_tasks import (
    Battery,
    Bet,
    CoinToss,
    Corridor,
    Drift,
    IdleSensors,
    Investment,
    Ledge,
    Liquidation,
    NoisyRewards,
    Offers,
    OtherUnits,
    Queues,
    Reach,
    Risk,
    Shortcut,
    Stake,
    Tank,
    Trading,
)
from benchmarks.known_thresholds import Dial, Reorder
from benchmarks.tables import command_line, markdown, publish
from sb3_dreamer import DreamEnv, Dreamer, export_onnx

Act = Callable[[Any, Any], tuple[Any, Any]]  # from an observation and a state to an action and the next state


def played(act: Act, env: gym.Env, episodes: int) -> Iterator[tuple[float, dict[str, Any]]]:
    """Give the return, in the task's own units, and the last info of each of the same seeded episodes."""
    for seed in range(1000, 1000 + episodes):
        observation, state, total, is_over = env.reset(seed=seed)[0], None, 0.0, False
        while not is_over:
            action, state = act(observation, state)
            observation, reward, terminated, truncated, info = env.step(action)
            total, is_over = total + info.get("reward", reward), terminated or truncated
        yield total, info


def mean_return(model: Dreamer, env: gym.Env, episodes: int = 20) -> float:
    """Score deterministic actions."""
    return float(np.mean([total for total, _ in played(partial(model.predict, deterministic=True), env, episodes)]))


def return_without_state(model: Dreamer, env: gym.Env) -> float:
    """Score SB3's usual loop, which passes no state back."""
    runs = played(lambda observation, _: model.predict(observation, deterministic=True), env, 20)
    return float(np.mean([total for total, _ in runs]))


def share_right(model: Dreamer, env: gym.Env) -> float:
    """Give the share of episodes in which the better side of a bet is taken."""
    return float(np.mean([info["right"] for _, info in played(partial(model.predict, deterministic=True), env, 20)]))


def amount_error(model: Dreamer, env: gym.Env) -> float:
    """Give the mean distance of each episode's last investment from the best one."""
    runs = played(partial(model.predict, deterministic=True), env, 40)
    return float(np.mean([abs(info["excess"]) for _, info in runs]))


def dreamt_return(model: Dreamer, env: gym.Env) -> float:
    """Give the mean return of episodes in the agent's dream."""
    return float(np.mean([total for total, _ in played(lambda _, __: (0, None), DreamEnv(model), 300)]))


def dreamt_heads(model: Dreamer, env: gym.Env) -> float:
    """Give the share of dreamt tosses that show heads, or NaN unless nearly all show one side or the other."""
    sides = model.imagine([[0.0]], None, np.ones((1000, 1), int), deterministic=False, seed=0).observations
    return float(np.mean(sides > 0)) if np.mean(abs(abs(sides) - 1) < 0.5) > 0.9 else np.nan


def return_after_loading(model: Dreamer, env: gym.Env) -> float:
    """Score the agent's file."""
    model.save(file := io.BytesIO())
    return mean_return(Dreamer.load(file), env)


def return_of_onnx(model: Dreamer, env: gym.Env) -> float:
    """Score the agent's ONNX file."""
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(model, path := Path(folder, "agent.onnx"))
        session = onnxruntime.InferenceSession(path)

    def act(observation: Any, state: Any) -> tuple[Any, Any]:
        state = np.zeros((1, session.get_inputs()[-2].shape[1]), np.float32) if state is None else state
        action, state = session.run(None, dict(observation=observation[None], state=state, episode_start=[False]))
        return action[0], state

    return float(np.mean([total for total, _ in played(act, env, 20)]))


def return_offline(model: Dreamer, env: gym.Env) -> float:
    """Score a new agent that has made as many updates from the same episodes."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_replay_buffer(path := Path(folder, "replay.pkl"))
        offline = Dreamer("MlpPolicy", env, seed=model.seed).add_episodes(path)
    return mean_return(offline.learn_offline(model.optimizers.updates), env)


class Check(NamedTuple):
    """A figure of a trained agent, and the range that is right."""

    name: str
    measure: Callable[[Dreamer, gym.Env], float]
    low: float
    high: float = np.inf


class Task(NamedTuple):
    """An env, made from the run's seed, with its budget."""

    make: Callable[[int], gym.Env]
    steps: int
    checks: list[Check]


def pendulum_in_other_units(seed: int) -> gym.Env:
    """Give each seed other sensors, and in turn rewards that are tiny, huge, or shifted."""
    return OtherUnits(gym.make("Pendulum-v1"), seed, *[(1e-3, 0), (1e4, 0), (1, 1000)][seed % 3])


# On these episodes of Pendulum, the best agents score about -150, and one that fails once in twenty -210.
_UPRIGHT = -200
_BETS = [Check("share of right choices", share_right, 0.95)]
TASKS = {
    "tank": Task(lambda _: Tank(), 4000, [Check("return", mean_return, -8)]),
    "rare-penalty": Task(lambda _: Bet(5, -100), 1500, _BETS),
    "rare-prize": Task(lambda _: Bet(-2, 100), 1500, _BETS),
    "late-penalty": Task(lambda _: Bet(5, -100, delay=5), 3000, _BETS),
    "rare-penalty-with-idle-sensors": Task(lambda _: IdleSensors(Bet(5, -100), 8), 2000, _BETS),
    "rare-prize-with-idle-sensors": Task(lambda _: IdleSensors(Bet(-2, 100), 3), 2000, _BETS),
    "shortcut-with-idle-sensors": Task(lambda _: IdleSensors(Shortcut(), 3), 2000, [Check("return", mean_return, 45)]),
    "stake": Task(lambda _: Stake(), 2000, _BETS),
    "investment": Task(lambda _: Investment(), 2000, [Check("error in the amount", amount_error, 0, 0.1)]),
    "battery": Task(lambda _: Battery(), 3000, [Check("return", mean_return, 25_000)]),
    "drift": Task(lambda _: Drift(), 4000, [Check("return", mean_return, -20)]),
    "set-point": Task(lambda _: SetPoint(), 4000, [Check("return", mean_return, -21)]),
    "backlog": Task(lambda _: Backlog(), 8000, [Check("return", mean_return, -850)]),
    "hover": Task(lambda _: Hover(), 3000, [Check("return", mean_return, 190)]),
    "reorder": Task(lambda _: Reorder(), 4000, [Check("return", mean_return, 325)]),
    "reorder-with-history": Task(lambda _: Reorder(history=20), 4000, [Check("return", mean_return, 250)]),
    "dial": Task(lambda _: Dial(), 4000, [Check("return", mean_return, 19)]),
    "reach": Task(lambda _: Reach(), 2000, [Check("return", mean_return, -35)]),
    "swarm": Task(lambda _: Swarm(), 3000, [Check("return", mean_return, -20)]),
    "rooms": Task(lambda _: Rooms(), 3000, [Check("return", mean_return, -14)]),
    "target": Task(lambda _: Target(), 2000, [Check("return", mean_return, 42)]),
    "far-goal": Task(lambda _: gym.make("MountainCarContinuous-v0"), 4000, [Check("return", mean_return, 85)]),
    # The best rule scores -333 on these episodes, and serving the longest queue -458. Following the signal earns 21.
    "queues": Task(lambda _: Queues(), 5000, [Check("return", mean_return, -430)]),
    "trading": Task(lambda _: Trading(), 4000, [Check("return", mean_return, 17)]),
    "offers": Task(lambda _: Offers(), 4000, [Check("return", mean_return, 18)]),
    "liquidation": Task(lambda _: Liquidation(), 2000, [Check("return", mean_return, 5.8)]),
    "ledge": Task(lambda _: Ledge(), 3000, [Check("return", mean_return, 1990)]),
    "dosing": Task(lambda _: Dosing(), 3000, [Check("return", mean_return, -20)]),
    "chase": Task(lambda _: Chase(), 5000, [Check("return", mean_return, 10)]),
    "slippery-room": Task(lambda _: SlipperyRoom(), 3000, [Check("return", mean_return, 0.85)]),
    "coins": Task(lambda _: Coins(), 4000, [Check("return", mean_return, 8)]),
    "corridor-12": Task(lambda _: Corridor(12), 3000, [Check("return", mean_return, 1)]),
    "coin-toss": Task(
        lambda _: CoinToss(),
        1500,
        [Check("return", mean_return, 1), Check("share of heads in the dream", dreamt_heads, 0.22, 0.38)],
    ),
    "risk": Task(lambda _: Risk(), 1500, [Check("return in the dream", dreamt_return, 4, 6)]),
    "pendulum": Task(
        lambda _: gym.make("Pendulum-v1"),
        2000,
        [Check("return", mean_return, _UPRIGHT), Check("without the state", return_without_state, _UPRIGHT)],
    ),
    "pendulum-with-noisy-rewards": Task(
        lambda _: NoisyRewards(gym.make("Pendulum-v1")), 4000, [Check("return", mean_return, 2 * _UPRIGHT)]
    ),
    "pendulum-with-dropouts": Task(
        lambda _: Dropouts(gym.make("Pendulum-v1")),
        3000,
        [Check("return", mean_return, _UPRIGHT), Check("as ONNX", return_of_onnx, _UPRIGHT)],
    ),
    "pendulum-in-other-units": Task(
        pendulum_in_other_units,
        2000,
        [
            Check("saved and loaded", return_after_loading, _UPRIGHT),
            Check("as ONNX", return_of_onnx, _UPRIGHT),
            Check("trained offline", return_offline, _UPRIGHT),
        ],
    ),
}


def run(name: str, seed: int) -> list[float]:
    """Train one agent, and give the figure of each of its task's checks."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This agent acts on what it remembers")
    task = TASKS[name]
    model = Dreamer("MlpPolicy", task.make(seed), seed=seed, device="cpu").learn(task.steps)
    figures = [check.measure(model, task.make(seed)) for check in task.checks]
    print(name, seed, *(f"{figure:.4g}" for figure in figures), flush=True)
    return figures


def main() -> None:
    """Run the command."""
    parser = command_line(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--jobs", type=int, help="runs at once; by default, one for each core")
    options = parser.parse_args()
    runs = list(itertools.product(options.tasks, options.seeds))
    with ProcessPoolExecutor(options.jobs) as pool:
        figures = dict(zip(runs, pool.map(run, *zip(*runs, strict=True)), strict=True))
    rows, wrong = [], 0
    for name in options.tasks:
        for index, check in enumerate(TASKS[name].checks):
            found = [figures[name, seed][index] for seed in options.seeds]
            right = sum(check.low <= figure <= check.high for figure in found)
            bounds = f"{check.low} or more" if check.high == np.inf else f"{check.low} to {check.high}"
            by_seed = ", ".join(f"{float(f'{figure:.4g}'):g}" for figure in found)
            rows.append([name, f"{TASKS[name].steps:,}", check.name, bounds, by_seed, f"{right} of {len(found)}"])
            wrong += len(found) - right
    publish(
        "known-answers", markdown(["Task", "Steps", "Figure", "Right", "By seed", "Seeds right"], rows), options.keep
    )
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
