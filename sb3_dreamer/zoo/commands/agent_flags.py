"""Finding a trained agent by the flags of the zoo's ``enjoy``, and loading it into the env that it learnt in."""

import argparse
import difflib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_sb3 import EnvironmentName
from rl_zoo3 import ALGOS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.runtime.exits import close_promptly
from sb3_dreamer.zoo.commands.flags import Parser, require_at_least
from sb3_dreamer.zoo.commands.planning import registered_env
from sb3_dreamer.zoo.config.entry import checked_env_kwargs
from sb3_dreamer.zoo.config.experiment import Experiment
from sb3_dreamer.zoo.config.files import is_game
from sb3_dreamer.zoo.config.secrets import concealed
from sb3_dreamer.zoo.config.yaml_text import Placed, unplaced
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.runs.agents import SavedAgent, restore_statistics
from sb3_dreamer.zoo.runs.envs import build_envs
from sb3_dreamer.zoo.runs.folder import RunFolder


def agent_parser(command: str, description: str | None, plays: bool = True, nargs: str = "?") -> Parser:
    """Build a parser with the flags that choose an agent and its env and, if it ``plays``, those that say how."""
    flag = (parser := Parser(command, description)).flag
    text = "A run folder or an agent's .zip, in place of --algo, --env, -f and --exp-id"
    parser.add_argument("run", nargs=nargs, type=Path, help=text)
    flag("--algo", "dreamer", "The algorithm (default: dreamer)", choices=list(ALGOS))
    flag("--env", None, "The env's id (default: CartPole-v1). An agent that a script has saved needs it")
    flag("-f --folder", "logs", "The log folder (default: logs)")
    flag("--exp-id", 0, "The run's number (default: 0, the latest that has the model asked for)")
    flag("--load-best", False, "Load the run's best agent, not its last")
    flag("--load-checkpoint", int, "Load the agent that --save-freq saved at this many agent steps")
    flag("--load-last-checkpoint", False, "Load the last agent that --save-freq saved")
    flag("--gym-packages", [], "Modules to import besides the run's own")
    flag("--env-kwargs", dict, "Arguments of make_env that differ from the run's")
    flag("--verbose", 1, "0 for little output, 2 to add the tracebacks of errors")
    if plays:
        flag("--seed", 0, "The seed of the first episode (default: %(default)s)")
        flag("--n-envs", 1, "Envs that play at once")
        flag("--device", "auto", "PyTorch's device")
        flag("--deterministic", False, "Take the likeliest action: the default, except in Atari and MiniGrid")
        flag("--stochastic", False, "Sample the actions")
    return parser


def find_agent(args: argparse.Namespace, path: Path | None) -> SavedAgent:
    """Find the agent at ``path`` or, without one, by the zoo's flags."""
    require_at_least(args, n_timesteps=1, n_envs=1, seed=0)
    which = args.load_best, args.load_checkpoint, args.load_last_checkpoint
    if path and not path.is_dir() and (path.is_file() or path.suffix == ".zip"):
        if which != (False, None, False):
            raise DreamerError(f"The --load flags choose among a run's agents, but {path} is one. Name its folder.")
        return SavedAgent.at(path)
    runs = _candidates(args, path)
    run = next((run for run in reversed(runs) if run.model(*which).is_file()), runs[-1])
    if not run.model(*which).is_file():
        others = ", ".join(sorted(file.name for file in run.path.glob("*.zip"))[:5]) or "no model at all"
        raise DreamerError(
            f"There is no {run.model(*which)}. The run has {others}; see --load-best and --load-last-checkpoint."
        )
    return SavedAgent.at(run.model(*which))


def experiment_of(agent: SavedAgent, args: argparse.Namespace, in_evaluation: bool = False) -> Experiment:
    """Give what the agent's run trained on, or evaluated on, with the changes that the flags make."""
    if agent.record:
        experiment = agent.record.experiment(args.gym_packages)
        experiment = experiment.in_evaluation() if in_evaluation else experiment
    elif args.env:
        env_id, packages = registered_env(args.env, args.gym_packages)
        experiment = Experiment(agent.algo, env_id, agent.env_entry(), packages)
    else:
        raise DreamerError(f"{agent.file} does not come from `sb3-dreamer train`, so name its env with --env.")
    changes = checked_env_kwargs(Placed(args.env_kwargs or {}, "--env-kwargs"), experiment.env_id)
    return experiment.with_env_kwargs(unplaced(concealed(changes, "env_kwargs")), "--env-kwargs")


@contextmanager
def loaded(
    agent: SavedAgent, experiment: Experiment, args: argparse.Namespace, **options: Any
) -> Iterator[BaseAlgorithm]:
    """Load the agent into new envs, which normalise as they did when it was saved. ``options`` are for the envs."""
    seed, device = getattr(args, "seed", 0), getattr(args, "device", "cpu")
    with tempfile.TemporaryDirectory() as folder:
        agent.copy_observation_statistics(statistics := Path(folder, "statistics.json"))
        env = build_envs(experiment, seed, range(getattr(args, "n_envs", 1)), statistics_file=statistics, **options)
    try:
        with blaming(str(agent.file)):
            restore_statistics(env, saved := agent.statistics())
            if saved and (wrapper := unwrap_vec_normalize(env)):
                wrapper.norm_reward = saved.norm_reward  # a world model predicts rewards on that scale
            # A model-free agent would allocate its whole replay buffer, and needs no schedule that it cannot unpickle.
            unused = {"buffer_size": 1, "learning_rate": 0.0, "lr_schedule": None, "clip_range": 0.0}
            custom_objects = {} if agent.algo == "dreamer" else unused
            model = ALGOS[agent.algo].load(agent.file, env, device, custom_objects, seed=seed)
        yield model
    finally:
        close_promptly([env], 1)


def is_deterministic(args: argparse.Namespace, experiment: Experiment) -> bool:
    """Read ``--deterministic`` and ``--stochastic``."""
    return not args.stochastic and (args.deterministic or not is_game(experiment.env_id))


def _candidates(args: argparse.Namespace, path: Path | None) -> list[RunFolder]:
    algo_folder, env = Path(args.folder, args.algo), args.env or "CartPole-v1"
    if path or args.exp_id < 0:
        if (run := RunFolder.at(path or algo_folder)) is None:
            example = "logs/dreamer/Pendulum-v1_1"
            raise DreamerError(f"{str(path or algo_folder)!r} is no run folder. Name one such as {example}.")
        return [run]
    runs = RunFolder.all(algo_folder, env) or RunFolder.all(algo_folder, registered_env(env, args.gym_packages)[0])
    if not (chosen := [run for run in runs if args.exp_id in (0, run.number)]):
        found = sorted(str(file.parent.parent) for file in Path(args.folder).glob("*/*/*/args.yml"))
        wanted = algo_folder / f"{EnvironmentName(env)}_{args.exp_id or 1}"
        nearest = difflib.get_close_matches(str(wanted), found, 1, cutoff=0)
        hint = f"The nearest is {nearest[0]}." if nearest else "Train first, or name the log folder with -f."
        raise DreamerError(f"There is no run {wanted}. {hint}")
    return chosen
