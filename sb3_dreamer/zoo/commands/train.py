"""Train an agent, or tune one with -optimize. The flags are RL Zoo's, with a few added.

Every count is in agent steps, all envs together. On DeepMind Control, one agent step is two frames.
"""

import argparse
import copy
import os
import random
from contextlib import ExitStack, redirect_stdout

import torch
from rl_zoo3 import ALGOS

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.runtime.distributed import Ranks
from sb3_dreamer.runtime.exits import close_promptly
from sb3_dreamer.zoo.commands.flags import Parser, require_at_least
from sb3_dreamer.zoo.commands.planning import plan, plan_resumed
from sb3_dreamer.zoo.config.experiment import Experiment
from sb3_dreamer.zoo.config.resolved import resolved
from sb3_dreamer.zoo.runs.agents import SavedAgent, make_agent, users_callbacks
from sb3_dreamer.zoo.runs.envs import build_envs
from sb3_dreamer.zoo.runs.training import Training, settings_text
from sb3_dreamer.zoo.tuning.storage import Storage
from sb3_dreamer.zoo.tuning.study import tune


def parser() -> Parser:
    """Build the parser."""
    flag = (parser := Parser("train", __doc__)).flag
    flag("--algo", None, "The algorithm (default: dreamer)", choices=list(ALGOS))
    flag("--env", None, "A Gymnasium id, such as Pendulum-v1 or dm_control/walker-walk-v0 (default: CartPole-v1)")
    flag("--gym-packages", [], "Modules to import, which register envs")
    flag("--env-kwargs", dict, "Arguments of make_env, added to the entry's env_kwargs (pixels:True action_repeat:4)")
    flag("-conf --conf-file", None, "A YAML file, Python file or module of entries. Shipped ones need no path")
    flag("-params --hyperparams", dict, "Settings that replace the entry's (gamma:0.99). A study does not search these")
    flag("-n --n-timesteps", -1, "Agent steps to train for (default: the entry's n_timesteps)")
    flag("--seed", int, "The seed (default: a random one). With several, a run of each in turn", nargs="+")
    flag("--dry-run", False, "Check and print the resolved settings, and exit")
    flag("--vec-env", "dummy", "subproc gives each env a process", choices=["dummy", "subproc"])
    flag("--device", "auto", "PyTorch's device")
    flag("--num-threads", -1, "PyTorch's threads")

    flag("-f --log-folder", "logs", "Where run folders go (default: logs)")
    flag("-uuid --uuid", False, "Add a random suffix to the run folder's name")
    flag("--save-freq", -1, "Agent steps between saved agents that are all kept, each with a checkpoint")
    flag("--save-replay-buffer", False, "Save replay_buffer.pkl at the end")
    flag("--checkpoint-seconds", 300.0, "Seconds between checkpoints; negative for none at all", metavar="S")
    flag("--resume", None, "Go on with a run of Dreamer from its newest checkpoint. -n sets a new total", metavar="RUN")
    flag("-i --trained-agent", "", "A saved agent's .zip, to train for -n more steps in a new run, as its own run did")
    flag("--truncate-last-trajectory", True, "With -i, end the last episode in replay")

    flag("--eval-freq", int, "Agent steps between evaluations; negative for none (default: a tenth, 1000 to 25000)")
    flag("--eval-episodes", 5, "Episodes in an evaluation (default: 5)")
    flag("--n-eval-envs", 1, "Envs that play them at once")
    flag("--eval-env-kwargs", dict, "Arguments of make_env that differ in evaluation")

    flag("--verbose", 1, "0 for little output, 1 for the log, 2 to add the trials' logs and the tracebacks of errors")
    flag("-P --progress", False, "Show a progress bar")
    flag("--log-interval", -1, "Episodes between log dumps; -1 for the algorithm's default, -2 for none")
    flag("-tb --tensorboard-log", "", "A folder for TensorBoard")
    flag("--video-freq", 100_000, "With -tb, agent steps between videos, with one more at the end; negative for none")
    flag("--track", False, "Send the TensorBoard log to Weights & Biases")
    flag("--wandb-project-name", "sb3", "The project there")
    flag("--wandb-entity", None, "The team there")
    flag("--wandb-group", None, "The group there")
    flag("-tags --wandb-tags", [], "The run's tags there")

    flag("-optimize --optimize-hyperparameters", False, "Run trials of an Optuna study")
    flag("--maximize", "return", "What the study looks for: return (default), success, length, or a key of info")
    flag("--n-trials", 500, "Trials that this command runs (default: 500)")
    flag("--max-total-trials", int, "Trials of the whole study, in place of --n-trials")
    flag("--n-jobs", 1, "Trials to run at once, each in its own process")
    flag("--n-evaluations", 6, "Evaluations in a trial, at each of which it may be pruned (default: 6)")
    flag("--sampler", "tpe", "Optuna's sampler (default: tpe)", choices=["random", "tpe", "auto"])
    flag("--pruner", "median", "Optuna's pruner (default: median)", choices=["halving", "median", "none"])
    flag("--n-startup-trials", 10, "Random trials before the sampler takes over (default: 10)")
    flag("--storage", None, "A journal (.log), an SQLite file (.db) or a database URL (default: a journal in logs)")
    flag("--study-name", None, "The study to begin, join or resume (default: the env's name)")
    flag("--trial-id", int, "Train with the env and the settings of this trial of the study")
    flag("--optimization-log-path", None, "A folder for each trial's evaluations and best agent")
    flag("--no-optim-plots", False, "Has no effect: optuna-dashboard shows the plots")
    return parser


def run(flags: argparse.Namespace) -> None:
    """Print the settings, tune, or train once for each seed."""
    ranks, storage = Ranks.current(), Storage(flags)
    _check_flags(flags, ranks)
    for count, seed in enumerate(seeds := flags.seed or [-1], 1):
        args = copy.deepcopy(flags)
        args.seed = ranks.collect(seed if seed >= 0 else random.SystemRandom().randrange(2**31))[0]
        args.storage = storage.shown
        experiment, earlier = plan_resumed(args) if args.resume else plan(args, storage)
        if ranks.size > 1 and experiment.algo != "dreamer":
            raise DreamerError(f"Only Dreamer trains across ranks. Run {experiment.algo} without torchrun.")
        if args.num_threads > 0:
            torch.set_num_threads(args.num_threads)
        if args.dry_run or args.optimize_hyperparameters:
            text, settings = _rehearse(args, experiment, earlier)
            return print(text, end="") if args.dry_run else tune(args, experiment, settings, storage)
        if args.eval_freq is None:
            args.eval_freq = min(max(experiment.entry["n_timesteps"] // 10, 1000), 25_000)
        with ExitStack() as quiet:
            if not ranks.leads:
                quiet.enter_context(redirect_stdout(quiet.enter_context(open(os.devnull, "w"))))
            Training(args, experiment, earlier).train(more_follow=count < len(seeds))


def _rehearse(args: argparse.Namespace, experiment: Experiment, earlier: SavedAgent | None) -> tuple[str, dict]:
    """Check that the envs can be built and that the algorithm takes them. Give all settings, also as text."""
    envs = [build_envs(experiment, args.seed, trains=True)]
    try:
        envs += [build_envs(experiment.in_evaluation(), args.seed)] if experiment.eval_env_kwargs else []
        users_callbacks(experiment)
        unbuilt = {} if earlier else {"_init_setup_model": False}
        model = make_agent(experiment, envs[0], earlier, device=args.device, **unbuilt)
        return settings_text(experiment, model), resolved(experiment.entry, experiment.algo, model)
    finally:
        close_promptly(envs, 1)


def _check_flags(args: argparse.Namespace, ranks: Ranks) -> None:
    require_at_least(args, eval_episodes=1, n_eval_envs=1, n_evaluations=1, n_jobs=1, n_trials=0, trial_id=0)
    seeds, optimizes = args.seed or [], args.optimize_hyperparameters
    if max(seeds, default=0) >= 2**32:
        raise DreamerError(f"--seed must be below 2**32, not {max(seeds)}.")
    if len(seeds) > 1 and (optimizes or args.resume):
        raise DreamerError("-optimize and --resume take one --seed.")
    if optimizes and (args.trained_agent or args.resume):
        raise DreamerError("-optimize trains each trial from scratch. Leave out -i and --resume.")
    if optimizes and ranks.size > 1:
        raise DreamerError("A trial trains in one process. Run -optimize without torchrun, with --n-jobs.")
    if args.trained_agent and (fixed := sorted({"policy", "policy_kwargs"} & {*(args.hyperparams or ())})):
        raise DreamerError(f"-params: an agent from -i keeps its {fixed[0]}. Leave that out, or train a new agent.")
