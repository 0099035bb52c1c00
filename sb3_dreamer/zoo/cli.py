"""The ``sb3-dreamer`` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import rl_zoo3.train

from sb3_dreamer.envs.make import register_env
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.native_libraries import import_triton_before_mesa
from sb3_dreamer.zoo import register
from sb3_dreamer.zoo.manager import DreamerManager, replaced


def train(arguments: Sequence[str]) -> None:
    """Run RL Zoo's training script on its own flags. ``--algo`` defaults to ``dreamer``."""
    register()
    try:
        # A later flag wins, so the user's --algo overrides ours, and the registered id overrides theirs.
        argv = [sys.argv[0], "--algo", "dreamer", *arguments, *_registered_env_flag(arguments)]
        with replaced(sys, "argv", argv), replaced(rl_zoo3.train, "ExperimentManager", DreamerManager):
            rl_zoo3.train.train()
    except DreamerError as error:
        sys.exit(f"error: {error}")


def _registered_env_flag(arguments: Sequence[str]) -> list[str]:
    """Register the env before the zoo looks for it, so that dm_control ids need no extra flag."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--env")
    parser.add_argument("--gym-packages", nargs="+", default=[])
    known, _ = parser.parse_known_args(arguments)
    import_triton_before_mesa()  # one of the packages may load Mesa
    for package in known.gym_packages:
        importlib.import_module(package)
    return [] if known.env is None else ["--env", register_env(known.env)]


def main() -> None:
    """Run a subcommand."""
    parser = argparse.ArgumentParser(prog="sb3-dreamer", description="Dreamer for Stable-Baselines3.")
    parser.add_argument("command", choices=["train"], help="train: RL Zoo's training script; see `train --help`")
    parser.parse_args(sys.argv[1:2])
    train(sys.argv[2:])
