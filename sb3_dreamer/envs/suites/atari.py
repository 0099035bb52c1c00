"""The Arcade Learning Environment. The rest of the Atari-100k protocol is in the table of suites."""

from typing import Any

import gymnasium as gym

from sb3_dreamer.envs.options import Request
from sb3_dreamer.envs.suites import registered
from sb3_dreamer.errors import DreamerError


def make(request: Request, **kwargs: Any) -> gym.Env:
    """Make an emulator that takes single frames, with no sticky actions unless they are asked for."""
    if kwargs.get("frameskip", 1) != 1:
        raise DreamerError("Skip Atari's frames with action_repeat, not frameskip: the two would multiply.")
    # The emulator's own cap would count the no-ops.
    protocol = {"frameskip": 1, "repeat_action_probability": 0.0, "max_num_frames_per_episode": 0}
    env = registered.make(request, **{**protocol, **kwargs})
    env.unwrapped.metadata = {**env.metadata, "render_fps": 60}
    return env
