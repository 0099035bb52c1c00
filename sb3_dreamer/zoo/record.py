"""Write a video of a trained agent, as MP4 or GIF, at the env's own speed."""

import argparse
import itertools
from contextlib import closing
from pathlib import Path

from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.video import play, steps_per_second, write_video
from sb3_dreamer.zoo.flags import Parser
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.trained_run import find_agent, rebuild_env, run_parser

_LONGEST_EPISODE = 10_000


def parser() -> Parser:
    """Build a parser with the flags of the zoo's ``record_video``."""
    parser = run_parser("record", __doc__)
    parser.remove("--num-threads", "--norm-reward", "--reward-log", "--custom-objects", "--progress")
    parser.amend(
        "-n", default=None, help=f"Agent steps to record (default: one episode, of at most {_LONGEST_EPISODE})"
    )
    parser.amend("--no-render", help="Has no effect: recording opens no window")
    parser.add_argument(
        "-o",
        "--output",
        "--output-folder",
        type=Path,
        help="An .mp4 or .gif file, or a folder for an MP4 (default: videos/ in the run folder)",
    )
    return parser


def run(args: argparse.Namespace) -> None:
    """Record."""
    folder, model_file = find_agent(args)
    path = args.output or folder.path / "videos"
    if path.is_dir() or not path.suffix:
        path /= f"{model_file.stem}.mp4"
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise DreamerError(f"-o takes an .mp4 or .gif file, or a folder, not {str(path)!r}.")
    env_id = args.env.gym_id
    is_evaluated_stochastically = ExperimentManager.is_atari(env_id) or ExperimentManager.is_minigrid(env_id)
    deterministic = not args.stochastic and (args.deterministic or not is_evaluated_stochastically)
    with closing(rebuild_env(folder, args)) as env:
        with blaming(str(model_file)):
            # A model-free agent would allocate its whole replay buffer.
            unused = {} if args.algo == "dreamer" else {"buffer_size": 1}
            model = ALGOS[args.algo].load(model_file, device=args.device, custom_objects=unused, seed=args.seed)
        frames = play(model, env, deterministic, one_episode=args.n_timesteps is None)
        write_video(path, itertools.islice(frames, args.n_timesteps or _LONGEST_EPISODE), steps_per_second(env))
    print(f"Wrote {path}")
