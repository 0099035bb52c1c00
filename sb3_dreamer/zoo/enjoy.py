"""Watch a trained agent in a window, and print its returns. The flags are RL Zoo's."""

import argparse
import os
import sys

import numpy as np
import rl_zoo3.enjoy
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dreamer.video import render_frame, steps_per_second
from sb3_dreamer.zoo.flags import Parser
from sb3_dreamer.zoo.patching import run_script
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.trained_run import find_agent, rebuild_env, run_parser

_SMALLEST_WINDOW = 400


def parser() -> Parser:
    """Build the zoo's parser, with this package's defaults."""
    parser = run_parser("enjoy", __doc__)
    parser.amend("-n", help="Agent steps to play (default: 1000)")
    return parser


def run(args: argparse.Namespace) -> None:
    """Run the zoo's script on a local run. It never turns to the Hugging Face Hub."""
    folder, model = find_agent(args)
    screens = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    if not args.no_render and sys.platform == "linux" and not any(map(os.environ.get, screens)):
        print("There is no display, so only the returns are shown. `sb3-dreamer record` writes a video.")
        args.no_render = True
    env = rebuild_env(folder, args, args.reward_log or None)
    with blaming(str(model)):
        run_script(
            rl_zoo3.enjoy.enjoy,
            args,
            get_model_path=lambda *_: ("", str(model), str(folder.path)),
            create_test_env=lambda *_, **__: env if args.no_render else _Window(env),
        )


class _Window(VecEnvWrapper):
    """Shows frames at the env's own speed. An env's "human" mode could not also give the agent its pixels."""

    def __init__(self, venv: VecEnv) -> None:
        import pygame

        os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")  # SDL would share OpenGL with MuJoCo, and end it
        super().__init__(venv)
        self._clock, self._rate = pygame.time.Clock(), steps_per_second(venv)

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()

    def render(self, mode: str | None = None) -> np.ndarray | None:
        import pygame

        picture = pygame.surfarray.make_surface(render_frame(self.venv).swapaxes(0, 1))
        picture = pygame.transform.scale_by(picture, max(_SMALLEST_WINDOW // max(picture.get_size()), 1))
        window = pygame.display.get_surface() or pygame.display.set_mode(picture.get_size())
        window.blit(picture, (0, 0))
        pygame.display.flip()
        if pygame.event.get(pygame.QUIT):
            raise KeyboardInterrupt  # which the zoo's loop takes as the end
        pygame.event.clear()
        self._clock.tick(self._rate)
        return None
