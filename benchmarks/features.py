"""Train the default preset with action masks, hindsight goals, mixed actions and a reused world model.

Each group prints a table. Runs are scored at intervals, with deterministic actions, and stop at their target.
It exits with 1 unless every run of Dreamer's meets its target. The peers' results are kept, and run again
only if they are taken out of benchmarks/results/features-peers.json.
"""

import io
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

from benchmarks import feature_tasks as tasks
from benchmarks.tables import FOLDER, command_line, markdown, publish
from sb3_dreamer import Dreamer, make_env

Make = Callable[[], gym.Env]
Rows = Iterator[tuple[list[str], bool]]  # each with whether its target is met
_PEERS = FOLDER / "features-peers.json"


def peer_result(name: str, seed: int, run: Callable[[int], Any]) -> Any:
    """Give a peer's kept result, or else run it and keep that."""
    kept, key = json.loads(_PEERS.read_text()) if _PEERS.exists() else {}, f"{name}, seed {seed}"
    if key not in kept:
        kept[key] = run(seed)
        _PEERS.write_text(json.dumps(kept, indent=2) + "\n")
    return kept[key]


def score(model: Any, make: Make, episodes: int) -> float:
    """Give the mean return of the same seeded episodes, or their share of successes if the env reports that."""
    env, figures = make(), []
    env.action_space.seed(0)  # sb3-contrib's env draws its states from it
    for seed in range(1000, 1000 + episodes):
        observation, state, total, is_over = env.reset(seed=seed)[0], None, 0.0, False
        while not is_over:
            masks = {"action_masks": env.get_wrapper_attr("action_masks")()} if isinstance(env, tasks.Referee) else {}
            action, state = model.predict(observation, state, deterministic=True, **masks)
            observation, reward, terminated, truncated, info = env.step(action)
            total, is_over = total + reward, terminated or truncated
        figures.append(info.get("is_success", total))
    return float(np.mean(figures))


def train_until(model: Any, measure: Callable[[Any], float], target: float, most: int, every: int) -> tuple[str, bool]:
    """Train until the figure reaches ``target``. Give the last one with its step, and whether it did."""
    figures = [-np.inf]

    def goes_on(*_: Any) -> bool:
        if model.num_timesteps % every == 0:
            figures.append(measure(model))
            print(type(model).__name__, model.seed, model.num_timesteps, f"{figures[-1]:.3g}", flush=True)
        return figures[-1] < target

    model.learn(most, goes_on)
    return f"{figures[-1]:.3g} at {model.num_timesteps:,}", figures[-1] >= target


def dreamer(make: Make, seed: int, **settings: Any) -> Dreamer:
    """Make an agent of the default preset."""
    return Dreamer("MlpPolicy", make(), seed=seed, device="cpu", **settings)


def row(task: str, target: str, runs: list[tuple[str, bool]], others: str) -> tuple[list[str], bool]:
    """Lay out one task."""
    met = sum(is_met for _, is_met in runs)
    return [task, target, "; ".join(text for text, _ in runs), f"{met} of {len(runs)}", others], met == len(runs)


def masked_task(name: str, make: Make, episodes: int, seeds: list[int], peer_seeds: list[int]) -> Rows:
    """Match MaskablePPO's score after 50,000 steps in a fifth of them. An illegal action ends the benchmark."""
    measure = partial(score, make=make, episodes=episodes)

    def run_peer(seed: int) -> float:
        return measure(MaskablePPO("MlpPolicy", make(), seed=seed, device="cpu").learn(50_000))

    peers = [peer_result(f"{name}, MaskablePPO", seed, run_peer) for seed in peer_seeds]
    runs = [train_until(dreamer(make, seed), measure, np.mean(peers), 10_000, 1000) for seed in seeds]
    others = f"MaskablePPO: {'; '.join(f'{each:.3g}' for each in peers)} at 50,000"
    yield row(name, f"Return {np.mean(peers):.3g} by 10,000", runs, others)


def goal_task(name: str, make: Make, peer: Any, settings: Any, seeds: list[int], peer_seeds: list[int]) -> Rows:
    """Succeed in 90% of episodes within 20,000 steps."""
    train = partial(train_until, measure=partial(score, make=make, episodes=100), target=0.9, most=20_000, every=1000)

    def run_peer(seed: int) -> str:
        her = dict(replay_buffer_class=HerReplayBuffer, buffer_size=100_000, **settings)
        return train(peer("MultiInputPolicy", make(), seed=seed, device="cpu", **her))[0]

    runs = [train(dreamer(make, seed, goal_relabeling=True)) for seed in seeds]
    peers = [peer_result(f"{name}, {peer.__name__}", seed, run_peer) for seed in peer_seeds]
    yield row(name, "Success 0.9 by 20,000", runs, f"{peer.__name__} with HER: {'; '.join(peers)}")


def goals(*seeds: list[int]) -> Rows:
    """Run both tasks that have goals."""
    quick = dict(learning_rate=1e-3, gamma=0.95)
    dqn = dict(**quick, train_freq=1, target_update_interval=500)
    yield from goal_task("Flipping 10 bits", partial(BitFlippingEnv, 10), DQN, dqn, *seeds)
    yield from goal_task("Point reaching", tasks.PointReach, SAC, quick, *seeds)


def worst_value_error(model: Dreamer) -> float:
    """Give the largest relative error of ``predict_values`` over an episode, against its discounted returns."""
    env, state, values, rewards, is_over = tasks.Countdown(), None, [], [], False
    observation = env.reset()[0]
    while not is_over:
        values.append(model.predict_values(observation, state))
        action, state = model.predict(observation, state, deterministic=True)
        observation, reward, is_over, *_ = env.step(action)
        rewards.append(reward)
    returns = [np.polyval(rewards[step:][::-1], model.gamma) for step in range(len(rewards))]
    return float(np.abs(np.divide(values, returns) - 1).max())


def known(seeds: list[int], peer_seeds: list[int]) -> Rows:
    """Come within 5% of a known optimum with mixed actions, and predict known returns to within 15%."""
    measure = partial(score, make=tasks.Gearbox, episodes=20)
    runs = [train_until(dreamer(tasks.Gearbox, seed), measure, 19, 5000, 500) for seed in seeds]
    yield row("Gear and throttle", "Return 19 by 5,000", runs, "The optimum: 20")
    errors = [worst_value_error(dreamer(tasks.Countdown, seed).learn(2000)) for seed in seeds]
    runs = [(f"{error:.3g} at 2,000", error <= 0.15) for error in errors]
    yield row("Values of a countdown", "Worst relative error 0.15", runs, "")


class Transfer(NamedTuple):
    """Two tasks in one world."""

    name: str
    source: Make
    target: Make
    reward: Callable[[Any, Any, Any], np.ndarray]  # the target's
    steps: int  # in the source, and of a fresh run in the target


def transfer(task: Transfer, seeds: list[int], peer_seeds: list[int]) -> Rows:
    """Match a fresh run in a third of its steps. The control has the same relabelled replay and a fresh model."""
    measure, runs, others = partial(score, make=task.target, episodes=10), [], []
    for seed in seeds:
        source = dreamer(task.source, seed).learn(task.steps)
        source.save(agent := io.BytesIO())
        source.save_replay_buffer(replay := io.BytesIO())
        fresh, figures = measure(dreamer(task.target, seed).learn(task.steps)), []
        for model in (dreamer(task.target, seed).load_world_model(agent), dreamer(task.target, seed)):
            model.load_replay_buffer(replay)
            model.relabel_rewards(task.reward).learn_offline(task.steps)
            figures.append(measure(model.learn(task.steps // 3)))
        print(task.name, seed, fresh, *figures, flush=True)
        runs.append((f"{figures[0]:.0f} at {task.steps // 3:,}", figures[0] >= fresh))
        others.append((f"{fresh:.0f}", f"{figures[1]:.0f}"))
    fresh_runs, controls = map("; ".join, zip(*others, strict=True))
    text = f"Fresh: {fresh_runs} at {task.steps:,}. Relabelled replay alone: {controls} at {task.steps // 3:,}"
    yield row(task.name, "The same seed's fresh return", runs, text)


_WALK, _RUN = (partial(make_env, f"dm_control/walker-{task}-v0", action_repeat=2) for task in ("walk", "run"))
_INVALID = partial(InvalidActionEnvDiscrete, 80, n_invalid_actions=60)
_UPRIGHT = partial(gym.make, "Pendulum-v1")
GROUPS: dict[str, Callable[[list[int], list[int]], Rows]] = {
    "tic-tac-toe": partial(masked_task, "Tic-tac-toe", lambda: tasks.Referee(tasks.TicTacToe()), 1000),
    "invalid-actions": partial(masked_task, "Invalid actions", lambda: tasks.Referee(_INVALID()), 10),
    "goals": goals,
    "known": known,
    "pendulum": partial(
        transfer, Transfer("Pendulum, upright to spinning", _UPRIGHT, tasks.Spinning, tasks.spinning_reward, 1500)
    ),
    "walker": partial(transfer, Transfer("Walker, walk to run", _WALK, _RUN, tasks.running_reward, 50_000)),
}


def main() -> None:
    """Run the command."""
    parser = command_line(__doc__)
    parser.add_argument("groups", nargs="+", choices=GROUPS, help="walker takes hours, and the others minutes")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--peer-seeds", nargs="+", type=int, help="by default, the same")
    options, all_met = parser.parse_args(), True
    torch.set_num_threads(1)
    for name in options.groups:
        rows, met = zip(*GROUPS[name](options.seeds, options.peer_seeds or options.seeds), strict=True)
        table = markdown(["Task", "Target", "Dreamer, by seed, at step", "Seeds on target", "Others"], rows)
        publish(f"features-{name}", table, options.keep)
        all_met &= all(met)
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
