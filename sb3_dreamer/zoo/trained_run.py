"""Finding a trained agent by the flags of the zoo's ``enjoy``, and rebuilding its env."""

import argparse
import difflib
from pathlib import Path
from typing import Any

import rl_zoo3.enjoy
import rl_zoo3.utils
from huggingface_sb3 import EnvironmentName
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_dreamer.envs.make import register_env
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.zoo.env_building import blaming_env_kwargs, import_packages, vec_env_maker
from sb3_dreamer.zoo.flags import Parser, require_at_least
from sb3_dreamer.zoo.patching import replaced
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.run_folder import RunFolder


def run_parser(command: str, description: str | None) -> Parser:
    """Build the parser of the zoo's ``enjoy``, for runs on this machine."""
    parser = Parser(command, description, rl_zoo3.enjoy.enjoy)
    parser.add_argument("run", nargs="?", type=Path, help="A run folder, in place of --algo, --env, -f and --exp-id")
    parser.amend("--algo", default="dreamer", help="The algorithm (default: dreamer)")
    parser.amend("--env", type=str, help="The env's id (default: CartPole-v1)")
    parser.amend("--folder", default="logs", help="The log folder (default: logs)")
    parser.amend("--exp-id", help="The run's number (default: 0, the latest that has the model asked for)")
    parser.amend("--load-checkpoint", help="Load the checkpoint from this many agent steps")
    parser.amend("--env-kwargs", help="Arguments of make_env that differ from training")
    return parser


def find_agent(args: argparse.Namespace) -> tuple[RunFolder, Path]:
    """Find the run and its model's file, and complete ``args`` with how the run was trained."""
    require_at_least(args, n_timesteps=1, n_envs=1, seed=0)
    which = args.load_best, args.load_checkpoint, args.load_last_checkpoint
    runs = _candidates(args)
    run = next((run for run in reversed(runs) if run.model(*which).is_file()), runs[-1])
    if not run.model(*which).is_file():
        others = ", ".join(sorted(file.name for file in run.path.glob("*.zip"))[:5]) or "no model at all"
        raise DreamerError(
            f"There is no {run.model(*which)}. The run has {others}; see --load-best and --load-last-checkpoint."
        )
    adopt_flags(run, args)
    return run, run.model(*which)


def adopt_flags(run: RunFolder, args: argparse.Namespace) -> None:
    """Complete ``args`` with the run's algorithm, env and packages."""
    run.facts()  # refuses a newer format
    flags = run.flags()
    args.algo, args.gym_packages = flags["algo"], [*flags["gym_packages"], *args.gym_packages]
    import_packages(args.gym_packages)
    args.env = EnvironmentName(register_env(flags["env"]))


def rebuild_env(run: RunFolder, args: argparse.Namespace, log_dir: str | None = None) -> VecEnv:
    """Build the run's env as training did, with its wrappers and its normalisation."""
    entry, statistics = rl_zoo3.utils.get_saved_hyperparams(str(run.details))
    env_kwargs: dict[str, Any] = {**entry.get("env_kwargs", {}), **(run.flags()["env_kwargs"] or {})}
    changes, env_id = args.env_kwargs or {}, args.env.gym_id
    with (
        blaming_env_kwargs(env_id, dict.fromkeys(changes, "--env-kwargs")),
        replaced(rl_zoo3.utils, make_vec_env=vec_env_maker(env_id, args.algo, args.gym_packages)),
    ):
        return rl_zoo3.utils.create_test_env(
            env_id, args.n_envs, statistics, args.seed, log_dir, False, entry, run.with_statistics(env_kwargs) | changes
        )


def restore_reward_scaling(run: RunFolder, env: VecEnv) -> None:
    """Have a rebuilt env normalise rewards if training did. The zoo turns that off, but a world model needs it."""
    if (wrapper := unwrap_vec_normalize(env)) is not None:
        entry, _ = rl_zoo3.utils.get_saved_hyperparams(str(run.details), norm_reward=True)
        wrapper.norm_reward = entry["normalize_kwargs"].get("norm_reward", True)


def _candidates(args: argparse.Namespace) -> list[RunFolder]:
    algo_folder = Path(args.folder, args.algo)
    if args.run or args.exp_id < 0:
        if (run := RunFolder.at(args.run or algo_folder)) is None:
            example = "logs/dreamer/Pendulum-v1_1"
            raise DreamerError(f"{str(args.run or algo_folder)!r} is no run folder. Name one such as {example}.")
        return [run]
    import_packages(args.gym_packages)
    if not (runs := RunFolder.all(algo_folder, args.env)):
        with blaming("--env"):
            runs = RunFolder.all(algo_folder, register_env(args.env))
    chosen = [run for run in runs if args.exp_id in (0, run.number)]
    if not chosen:
        found = sorted(str(path.parent.parent) for path in Path(args.folder).glob("*/*/*/args.yml"))
        wanted = algo_folder / f"{EnvironmentName(args.env)}_{args.exp_id or 1}"
        nearest = difflib.get_close_matches(str(wanted), found, 1, cutoff=0)
        hint = f"The nearest is {nearest[0]}." if nearest else "Train first, or name the log folder with -f."
        raise DreamerError(f"There is no run {wanted}. {hint}")
    return chosen
