"""``--resume``: the flags and the experiment of an earlier run."""

import argparse
from pathlib import Path
from typing import Any

from sb3_dreamer.envs.make import register_env
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.zoo.checkpoints import Checkpoints
from sb3_dreamer.zoo.entry import checked
from sb3_dreamer.zoo.env_building import import_packages, register_env_flag
from sb3_dreamer.zoo.experiment import Experiment
from sb3_dreamer.zoo.run_folder import RunFolder
from sb3_dreamer.zoo.yaml_text import Placed

# These say how or how long to run, not what.
_MAY_CHANGE = {
    "device",
    "num_threads",
    "vec_env",
    "checkpoint_seconds",
    "progress",
    "verbose",
    "log_interval",
}
_NOT_RESTORED = {"resume", "n_timesteps", "log_folder", "storage", "dry_run", "typed"}


def plan_resumed(args: argparse.Namespace) -> Experiment:
    """Complete ``args`` with the run's own flags, and make ``args.resume`` its ``RunFolder``."""
    if (run := RunFolder.at(Path(args.resume).expanduser())) is None:
        nearby = sorted(Path(args.resume).glob("*/*/args.yml")) + sorted(Path(args.resume).glob("*/*/*/args.yml"))
        example = str(nearby[-1].parent.parent) if nearby else "logs/dreamer/Pendulum-v1_1"
        raise DreamerError(f"--resume takes a run folder, and {args.resume!r} is none. Name one such as {example}.")
    run.facts()  # refuses a newer format
    saved = run.flags()
    if saved["algo"] != "dreamer":
        raise DreamerError(f"Only Dreamer's runs keep checkpoints, and {run.path} is {saved['algo']}'s. Use -i.")
    import_packages(saved["gym_packages"])
    if args.env:
        register_env_flag(args)
    for name, given in list(vars(args).items()):
        if name in _NOT_RESTORED or name not in saved or (name in _MAY_CHANGE and name in args.typed):
            continue
        if name in args.typed and not _agrees(given, saved[name]):
            raise DreamerError(
                f"A resumed run keeps its settings, and this one has {name}={saved[name]!r}, not {given!r}. "
                "Leave that flag out, or continue its agent in a new run with -i."
            )
        setattr(args, name, saved[name])
    if Checkpoints(run.checkpoints).all():
        args.trained_agent = ""  # the agent that the run began with may be gone, and is not needed
    args.env, args.resume = register_env(args.env), run
    entry = checked(Placed(run.entry(), str(run.details / "config.yml")), args.algo, args.env)
    if args.n_timesteps > 0:
        entry["n_timesteps"] = args.n_timesteps
    return Experiment(args.algo, args.env, entry, {}, {})


def _agrees(given: Any, saved: Any) -> bool:
    if isinstance(given, dict) and isinstance(saved, dict):  # the saved env_kwargs include the entry's
        return all(key in saved and repr(saved[key]) == repr(value) for key, value in given.items())
    return bool(given == saved)
