"""Write a video of a trained agent, as MP4 or GIF, at the env's own speed."""

import argparse
import itertools
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from rl_zoo3 import ALGOS
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.dream.pictures import CONTEXT, Comparison
from sb3_dreamer.dream.replayed import Episode
from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.replay.normalization import Normalization
from sb3_dreamer.video import play, steps_per_second, write_video
from sb3_dreamer.zoo.config_file import is_game
from sb3_dreamer.zoo.flags import Parser
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.trained_run import find_agent, rebuild_env, restore_reward_scaling, run_parser

_LONGEST_EPISODE, _DREAM_STEPS = 10_000, 100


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
    parser.add_argument(
        "--dream",
        action="store_true",
        help=f"Show the world model's predictions beside the first -n steps (default: {_DREAM_STEPS}) of one episode",
    )
    return parser


def run(args: argparse.Namespace) -> None:
    """Record."""
    folder, model_file = find_agent(args)
    if args.dream and args.algo != "dreamer":
        raise DreamerError(
            f"--dream shows a world model, and this run's algorithm, {args.algo}, has none. Leave it out."
        )
    path = args.output or folder.path / "videos"
    if path.is_dir() or not path.suffix:
        path /= f"{model_file.stem}{'-dream' * args.dream}.mp4"
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise DreamerError(f"-o takes an .mp4 or .gif file, or a folder, not {str(path)!r}.")
    deterministic = not args.stochastic and (args.deterministic or not is_game(args.env.gym_id))
    with closing(rebuild_env(folder, args)) as env:
        with blaming(str(model_file)):
            # A model-free agent would allocate its whole replay buffer.
            unused = {} if args.algo == "dreamer" else {"buffer_size": 1}
            model = ALGOS[args.algo].load(
                model_file, env if args.dream else None, device=args.device, custom_objects=unused, seed=args.seed
            )
        if isinstance(model, Dreamer) and args.dream:
            restore_reward_scaling(folder, env)
            frames = _dream(model, args.n_timesteps or _DREAM_STEPS, deterministic, args.seed)
        else:
            frames = play(model, env, deterministic, one_episode=args.n_timesteps is None)
            frames = itertools.islice(frames, args.n_timesteps or _LONGEST_EPISODE)
        write_video(path, frames, steps_per_second(env))
    print(f"Wrote {path}")


def _dream(model: Dreamer, steps: int, deterministic: bool, seed: int) -> Iterator[np.ndarray]:
    assert model.env is not None
    imagination = model._imagination(deterministic, seed)
    imagination.require_decoder()
    return Comparison(imagination, _play_episode(model, model.env, steps, deterministic), CONTEXT).video()


def _play_episode(model: Dreamer, env: VecEnv, most_steps: int, deterministic: bool) -> Episode:
    """Keep the first env's steps as replay would."""
    codec, normalization = model.policy.observations, Normalization(env)
    observation, state, done = env.reset(), None, False
    seen = [{key: values[0] for key, values in normalization.latest_raw(codec.split(observation)).items()}]
    actions: list[np.ndarray] = []
    rewards = []
    while not done and len(actions) < most_steps:
        action, state = model.predict(observation, state, deterministic=deterministic)  # type: ignore[arg-type]
        observation, reward, (done, *_), (info, *_) = env.step(action)
        latest = {key: values[0] for key, values in normalization.latest_raw(codec.split(observation)).items()}
        seen.append(normalization.undo(codec.split(info["terminal_observation"])) if done else latest)
        actions.append(action[0])
        rewards.append(normalization.latest_raw_reward(reward)[0])
    observations = {key: np.stack([each[key] for each in seen]) for key in codec.entries}
    return Episode(observations, np.stack(actions), np.stack(rewards), done and not info.get("TimeLimit.truncated"))
