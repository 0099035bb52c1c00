"""Train an agent, or tune one with -optimize. The flags are RL Zoo's, with a few added.

Every count is in agent steps, all envs together. On DeepMind Control, one agent step is two frames.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import rl_zoo3.train

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.zoo.experiment import plan
from sb3_dreamer.zoo.flags import Parser, require_at_least
from sb3_dreamer.zoo.manager import DreamerManager
from sb3_dreamer.zoo.patching import replaced, run_script
from sb3_dreamer.zoo.ranks import FollowerManager, as_rank
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.resumable import ResumableManager
from sb3_dreamer.zoo.resume_flags import plan_resumed
from sb3_dreamer.zoo.storage import storage_address, without_password
from sb3_dreamer.zoo.study import StudyManager

_HELP = {
    "--algo": "The algorithm (default: dreamer)",
    "--env": "A Gymnasium id, such as Pendulum-v1 or dm_control/walker-walk-v0 (default: CartPole-v1)",
    "-i": "A saved agent's .zip, to train for -n more steps in a new run folder. Its run's settings are the defaults",
    "-n": "Agent steps to train for (default: the entry's n_timesteps)",
    "--eval-freq": "Agent steps between evaluations; negative for none (default: a tenth of the run, 1000 to 25000)",
    "--save-freq": "Agent steps between saved agents that are all kept, each with a checkpoint; negative for none",
    "--env-kwargs": "Arguments of make_env, added to the entry's env_kwargs (pixels:True action_repeat:4)",
    "--eval-env-kwargs": "Arguments of make_env that differ in evaluation",
    "-params": "Settings that replace the entry's (gamma:0.99 policy:dreamer-v3). A study does not search these",
    "-conf": "A YAML file, Python file or module of entries. Shipped ones, such as dreamer_pixels.yml, need no path",
    "--n-evaluations": "Evaluations in a trial, at each of which it may be pruned (default: 6)",
    "--n-jobs": "Trials to run at once, each in its own process",
    "--storage": "A journal (.log), an SQLite file (.db) or a database URL (default: a journal in the study's folder)",
    "--study-name": "The study to begin, join or resume (default: the env's name)",
    "--trial-id": "Train with the settings of this trial of the study",
    "--no-optim-plots": "Has no effect: optuna-dashboard shows the plots",
    "--verbose": "0 for little output, 1 for the log, 2 to add the trials' logs and the tracebacks of errors",
}


def parser() -> Parser:
    """Build the zoo's parser, with this package's defaults and additions."""
    parser = Parser("train", __doc__, rl_zoo3.train.train)
    for flag, text in _HELP.items():
        parser.amend(flag, help=text)
    parser.set_defaults(algo=None, env=None, eval_freq=None, n_evaluations=6)
    parser.add_argument("--dry-run", action="store_true", help="Check and print the resolved settings, and exit")
    parser.add_argument(
        "--video-freq",
        type=int,
        default=100_000,
        help="With -tb, agent steps between videos, of which there is also one at the end; negative for none",
    )
    parser.add_argument(
        "--resume",
        metavar="RUN_FOLDER",
        help="Go on with a run of Dreamer, in its own folder, from its newest checkpoint. -n sets a new total",
    )
    parser.add_argument(
        "--checkpoint-seconds",
        type=float,
        default=300.0,
        metavar="S",
        help="Seconds between the checkpoints that --resume reads, which include replay; negative for none at all",
    )
    return parser


def run(args: argparse.Namespace) -> None:
    """Check everything that can be checked, and only then let the zoo's script start."""
    _check_flags(args)
    experiment = plan(args) if args.resume is None else plan_resumed(args)
    frames = DreamerManager(experiment, args, args.algo, args.env, args.log_folder, verbose=0).rehearse()
    if args.dry_run:
        print(experiment.settings_text(frames), end="")
        return
    if args.eval_freq is None:
        args.eval_freq = min(max(experiment.entry["n_timesteps"] // 10, 1000), 25_000)
    ranks = Ranks.current()
    manager = partial(_manager_for(args, ranks), experiment)
    with _password_hidden(args), as_rank(args, ranks):
        run_script(rl_zoo3.train.train, args, ExperimentManager=manager)


def _manager_for(args: argparse.Namespace, ranks: Ranks) -> Callable[..., DreamerManager]:
    if args.optimize_hyperparameters:
        return partial(StudyManager, address=storage_address(args))
    if args.algo != "dreamer":
        return DreamerManager
    return ResumableManager if ranks.leads else FollowerManager


def _password_hidden(args: argparse.Namespace) -> AbstractContextManager[None]:
    """The zoo writes the flags and the command into the run, and W&B uploads them."""
    if not (address := args.storage):
        return nullcontext()
    with blaming("--storage"):
        args.storage = without_password(address)
    argv, orig_argv = ([word.replace(address, args.storage) for word in words] for words in (sys.argv, sys.orig_argv))
    return replaced(sys, argv=argv, orig_argv=orig_argv)


def _check_flags(args: argparse.Namespace) -> None:
    require_at_least(args, eval_episodes=1, n_eval_envs=1, n_evaluations=1, n_jobs=1, n_trials=0, trial_id=0)
    if args.seed >= 2**32:
        raise DreamerError(f"--seed must be below 2**32, not {args.seed}.")
    if args.optimize_hyperparameters and args.trained_agent:
        raise DreamerError("-optimize trains each trial from scratch, so it cannot continue an agent. Leave out -i.")
    if args.trained_agent and (fixed := sorted({"policy", "policy_kwargs"} & {*(args.hyperparams or ())})):
        raise DreamerError(f"-params: an agent from -i keeps its {fixed[0]}. Leave that out, or train a new agent.")
    if args.track:
        with blaming("--track needs `pip install wandb`"):
            import wandb  # noqa: F401
