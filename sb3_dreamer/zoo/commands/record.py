"""Write a video of a trained agent, as MP4 or GIF, at the env's own speed."""

import argparse
import itertools
from pathlib import Path
from typing import Any

from sb3_dreamer.dream.pictures import CONTEXT, Comparison
from sb3_dreamer.dream.recording import play_episodes
from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.video import play, steps_per_second, write_video
from sb3_dreamer.zoo.commands.agent_flags import agent_parser, experiment_of, find_agent, is_deterministic, loaded
from sb3_dreamer.zoo.commands.flags import Parser, output_file

_LONGEST_EPISODE, _DREAM_STEPS = 10_000, 100


def parser() -> Parser:
    """Build a parser with the flags of the zoo's ``record_video``."""
    flag = (parser := agent_parser("record", __doc__)).flag
    flag("-n --n-timesteps", int, f"Agent steps to record (default: one episode, of at most {_LONGEST_EPISODE})")
    flag("-o --output --output-folder", None, "An .mp4 or .gif file, or a folder (default: videos/)", type=Path)
    flag("--dream", False, f"Show the world model's predictions beside the first -n steps (default: {_DREAM_STEPS})")
    flag("--no-render", False, "Has no effect: recording opens no window")
    return parser


def run(args: argparse.Namespace) -> None:
    """Record."""
    experiment = experiment_of(agent := find_agent(args, args.run), args)
    if args.dream and agent.algo != "dreamer":
        raise DreamerError(f"--dream shows a world model, and this agent's algorithm, {agent.algo}, has none.")
    default = (
        (agent.run.path if agent.run else agent.file.parent)
        / "videos"
        / f"{agent.file.stem}{'-dream' * args.dream}.mp4"
    )
    path, deterministic = output_file(args.output, default, ".mp4", ".gif"), is_deterministic(args, experiment)
    with loaded(agent, experiment, args) as model:
        env: Any = model.env
        if isinstance(model, Dreamer) and args.dream:
            (imagination := model._imagination(deterministic, args.seed)).require_decoder()
            (episode,) = play_episodes(model.policy, env, env, 1, deterministic, args.n_timesteps or _DREAM_STEPS)
            frames = Comparison(imagination, episode, CONTEXT).video()
        else:
            frames = play(model, env, deterministic, one_episode=args.n_timesteps is None)
            frames = itertools.islice(frames, args.n_timesteps or _LONGEST_EPISODE)
        write_video(path, frames, steps_per_second(env))
    print(f"Wrote {path}")
