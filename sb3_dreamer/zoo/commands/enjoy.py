"""Watch a trained agent in a window, and print its returns. The flags are RL Zoo's."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv
from tqdm import trange

from sb3_dreamer.collection.player import Player
from sb3_dreamer.video import render_frame, steps_per_second
from sb3_dreamer.zoo.commands.agent_flags import agent_parser, experiment_of, find_agent, is_deterministic, loaded
from sb3_dreamer.zoo.commands.flags import Parser

_SMALLEST_WINDOW = 400


def parser() -> Parser:
    """Build the parser."""
    flag = (parser := agent_parser("enjoy", __doc__)).flag
    flag("-n --n-timesteps", 1000, "Agent steps to play (default: 1000)")
    flag("--no-render", False, "Open no window")
    flag("--reward-log", "", "A folder for monitor files")
    flag("--num-threads", -1, "PyTorch's threads")
    flag("-P --progress", False, "Show a progress bar")
    flag("--norm-reward", False, "Has no effect: returns are the env's own")
    flag("--custom-objects", False, "Has no effect: schedules are never unpickled")
    return parser


def run(args: argparse.Namespace) -> None:
    """Play until the steps are over, the window is closed, or Ctrl-C."""
    experiment = experiment_of(agent := find_agent(args, args.run), args)
    screens = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    if not args.no_render and sys.platform == "linux" and not any(map(os.environ.get, screens)):
        print("There is no display, so only the returns are shown. `sb3-dreamer record` writes a video.")
        args.no_render = True
    if args.num_threads > 0:
        torch.set_num_threads(args.num_threads)
    if folder := Path(args.reward_log) if args.reward_log else None:
        folder.mkdir(parents=True, exist_ok=True)
    print(f"Loading {agent.file}")
    returns = []
    with loaded(agent, experiment, args, monitor_folder=folder) as model, suppress(KeyboardInterrupt):
        assert model.env is not None
        player = Player(model, model.env, is_deterministic(args, experiment))
        show = (lambda: None) if args.no_render else _window(model.env)
        for _ in trange(args.n_timesteps, disable=not args.progress):
            show()
            for episode in filter(None, (info.get("episode") for info in player.step().infos)):
                returns.append(episode["r"])
                if args.verbose:
                    print(f"Episode Reward: {episode['r']:.2f}\nEpisode Length {episode['l']}")
    if returns and args.verbose:
        print(f"{len(returns)} Episodes\nMean reward: {np.mean(returns):.2f} +/- {np.std(returns):.2f}")


def _window(env: VecEnv) -> Callable[[], None]:
    """Show frames at the env's own speed. An env's "human" mode could not also give the agent its pixels."""
    import pygame

    os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")  # SDL would share OpenGL with MuJoCo, and end it
    clock, rate = pygame.time.Clock(), steps_per_second(env)

    def show() -> None:
        picture = pygame.surfarray.make_surface(render_frame(env).swapaxes(0, 1))
        picture = pygame.transform.scale_by(picture, max(_SMALLEST_WINDOW // max(picture.get_size()), 1))
        window = pygame.display.get_surface() or pygame.display.set_mode(picture.get_size())
        window.blit(picture, (0, 0))
        pygame.display.flip()
        if pygame.event.get(pygame.QUIT):
            raise KeyboardInterrupt
        pygame.event.clear()
        clock.tick(rate)

    return show
