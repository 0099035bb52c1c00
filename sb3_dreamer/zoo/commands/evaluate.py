"""Play trained agents on the same seeded episodes, beside a random policy and the best constant action.

Agents with equal settings are pooled as seeds, and their 95% interval is then taken over the seeds, not the episodes.
"""

import argparse
import csv
import io
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import stdtrit
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.dream.evaluation import evaluate_world_model
from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.files.atomic import replacing
from sb3_dreamer.zoo.baselines.simple import Blind, best_constant
from sb3_dreamer.zoo.commands.agent_flags import agent_parser, experiment_of, find_agent, is_deterministic, loaded
from sb3_dreamer.zoo.commands.flags import Parser, output_file, require_at_least
from sb3_dreamer.zoo.config.entry import algorithm_types
from sb3_dreamer.zoo.config.experiment import Experiment
from sb3_dreamer.zoo.config.resolved import distinguishing, flattened, plain
from sb3_dreamer.zoo.runs.agents import SavedAgent
from sb3_dreamer.zoo.runs.evaluation import Scores, metric, metrics, play
from sb3_dreamer.zoo.runs.folder import RunFolder

# These change what an agent sees, and not what its return means.
_ONLY_SEEN = ("pixels", "image_size", "keep_state", "center_crop", "grayscale", "fast_render", "frame_stack")
_ONLY_SEEN += ("normalize_steps", "statistics_file")  # type: ignore[assignment]
_FLATTEN = "gymnasium.wrappers.FlattenObservation"


def parser() -> Parser:
    """Build the parser."""
    flag = (parser := agent_parser("evaluate", __doc__, nargs="*")).flag
    flag("--episodes", 20, "Episodes for each agent (default: 20)")
    flag("--info", [], "Keys of info to show, as at an episode's last step. KEY:sum and KEY:mean are over its steps")
    flag("--world-model", False, "Also score each Dreamer's model, and draw it beside the agent's file")
    flag("--horizon", 20, "Agent steps that the model predicts for that (default: 20)")
    flag("-o --output", None, "A .csv file, or a folder (default: evaluation.csv)", type=Path)
    parser.set_defaults(seed=1_000_000)
    return parser


def run(args: argparse.Namespace) -> None:
    """Print a table for each task, and write them all as one CSV file."""
    require_at_least(args, episodes=1, horizon=1)
    path, rows = output_file(args.output, Path("evaluation.csv"), ".csv"), []
    tasks: dict[str, list[tuple[SavedAgent, Experiment]]] = defaultdict(list)
    for agent in _find_agents(args):
        experiment = experiment_of(agent, args, in_evaluation=True)
        tasks[_task_name(experiment)].append((agent, experiment))
    for task, agents in tasks.items():
        rows += [{"task": task, **row} for row in _compare(agents, args)]
        print(f"{task}, on {args.episodes} episodes from seed {args.seed}")
        print(_table([row for row in rows if row["task"] == task]))
    writer = csv.DictWriter(
        text := io.StringIO(), dict.fromkeys(key for row in rows for key in row), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(rows)
    with replacing(path) as file:
        file.write(text.getvalue().encode())
    print(f"Wrote {path}")


def _find_agents(args: argparse.Namespace) -> list[SavedAgent]:
    """A folder that holds runs stands for all those that have the agent asked for."""
    paths: list[Any] = []
    for path in args.run or [None]:
        inside = [] if not path or RunFolder.at(path) else sorted(file.parents[1] for file in path.glob("**/args.yml"))
        which = args.load_best, args.load_checkpoint, args.load_last_checkpoint
        ready = [each for each in inside if (run := RunFolder.at(each)) and run.model(*which).is_file()]
        for each in inside if ready else ():
            if each not in ready:
                print(f"{each} has no such agent yet, and is left out.")
        paths += ready or inside or [path]
    return list({(agent := find_agent(args, path)).file.resolve(): agent for path in paths}.values())


def _task_name(experiment: Experiment) -> str:
    task = {key.removeprefix("env_kwargs."): value for key, value in experiment.task().items()}
    wrappers = task.pop("env_wrapper", [])
    task["env_wrapper"] = [
        each for each in (wrappers if isinstance(wrappers, list) else [wrappers]) if each != _FLATTEN
    ]
    shown = {key: value for key, value in task.items() if key not in ("env", *_ONLY_SEEN) and value != []}
    return " ".join([experiment.env_id, *(f"{key}:{value}" for key, value in shown.items())])


def _compare(agents: list[tuple[SavedAgent, Experiment]], args: argparse.Namespace) -> list[dict[str, Any]]:
    groups: dict[str, tuple[dict[str, Any], list[Scores]]] = {}
    references: list[dict[str, Any]] = []
    for agent, experiment in agents:
        with loaded(agent, experiment, args) as model:
            env: Any = model.env
            scores = play(model, env, args.episodes, args.seed, deterministic := is_deterministic(args, experiment))
            _row("", [scores], args.info)  # refuses an unknown key of info before more is played
            if args.world_model and isinstance(model, Dreamer):
                scores |= _judge_model(model, agent, args, deterministic)
            references = references or _references(env, args)
        chosen = "best" if agent.file.stem == "best_model" else agent.steps
        saved = {key: agent.data.get(key) for key in algorithm_types(agent.algo)}
        saved = {key: value for key, value in saved.items() if ":serialized:" not in str(value)}
        settings = flattened(plain({**experiment.entry, **saved, "algo": agent.algo, "steps": chosen}))
        groups.setdefault(repr(settings), (settings, []))[1].append(scores)
    rows = []
    for algo in dict.fromkeys(settings["algo"] for settings, _ in groups.values()):
        own = [group for group in groups.values() if group[0]["algo"] == algo]
        for name, (_, seeds) in zip(distinguishing([settings for settings, _ in own]), own, strict=True):
            rows.append(_row(f"{algo} {name}".strip(), seeds, args.info))
    return rows + references


def _judge_model(model: Dreamer, agent: SavedAgent, args: argparse.Namespace, deterministic: bool) -> Scores:
    options = {"deterministic": deterministic, "seed": args.seed}
    report = evaluate_world_model(model, model.env, args.episodes, args.horizon, **options)
    with replacing(path := agent.file.with_name(f"{agent.file.stem}-world-model.png")) as file:
        report.plot().savefig(file, format="png")
    print(f"Wrote {path}")
    return {f"model/{name}": np.array([value]) for name, value in report.summary().items()}


def _references(env: VecEnv, args: argparse.Namespace) -> list[dict[str, Any]]:
    """The constant is chosen on other episodes than it is scored on."""

    def score(policy: Any, episodes: int, seed: int = args.seed + args.episodes) -> float:
        return float(play(policy, env, episodes, seed, True)["results"].mean())

    constant = best_constant(env, args.seed, score, min(args.episodes, 10))
    policies: list[Any] = [Blind(env, args.seed), constant]
    scores = {str(policy): play(policy, env, args.episodes, args.seed, True) for policy in policies}
    return [_row(name, [each], [key for key in args.info if key in metrics(each)]) for name, each in scores.items()]


def _row(name: str, seeds: list[Scores], info_keys: list[str]) -> dict[str, Any]:
    returns = seeds[0]["results"] if len(seeds) == 1 else np.array([each["results"].mean() for each in seeds])
    margin = stdtrit(count - 1, 0.975) * returns.std(ddof=1) / count**0.5 if (count := len(returns)) > 1 else np.nan
    mean = returns.mean()
    row = {
        "agent": name,
        "seeds": len(seeds),
        "return": mean,
        "return_low": mean - margin,
        "return_high": mean + margin,
    }
    has_success = any("successes" in each for each in seeds)
    for key in ("length", "terminated", *["success"] * has_success, *info_keys):
        row[key] = np.nanmean([metric({"successes": np.zeros_like(each["results"]), **each}, key) for each in seeds])
    for key in dict.fromkeys(key for each in seeds for key in each if key.startswith("model/")):
        row[key] = np.mean([each[key] for each in seeds if key in each])
    return row


def _table(rows: list[dict[str, Any]]) -> str:
    """Lay out the rows, with the figures of the models turned on their side below."""

    def lines(cells: list[list[Any]]) -> str:
        texts = [[f"{cell:.6g}" if isinstance(cell, float) else str(cell) for cell in line] for line in cells]
        widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
        return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in texts)

    rows = [
        {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()}
        for row in rows
    ]
    keys = list(dict.fromkeys(key for row in rows for key in row if key != "task"))
    shown, of_model = ([key for key in keys if key.startswith("model/") == wanted] for wanted in (False, True))
    judged = [row for row in rows if row.keys() & set(of_model)]
    text = lines([shown, *([row.get(key, "") for key in shown] for row in rows)])
    return text + (
        "\n" + lines([[key, *(row.get(key, "") for row in judged)] for key in ("agent", *of_model)]) if judged else ""
    )
