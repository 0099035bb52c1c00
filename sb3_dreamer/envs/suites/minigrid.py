"""MiniGrid and BabyAI."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX
from minigrid.envs.babyai.core.roomgrid_level import BabyAIMissionSpace
from minigrid.wrappers import DictObservationSpaceWrapper

from sb3_dreamer.envs.options import Request
from sb3_dreamer.envs.suites import registered

_BABYAI_WORDS = "after", "behind", "front", "in", "left", "next", "on", "right", "your"


def make(request: Request, **kwargs: Any) -> gym.Env:
    """Make a task whose pixels are the agent's own view, and whose state is numbers alone."""
    env = registered.make(request, **{"agent_pov": request.image_size is not None, **kwargs})
    base: Any = env.unwrapped
    if request.image_size and "tile_size" not in kwargs:
        base.tile_size = math.ceil(max(request.image_size) / base.agent_view_size)
    return SymbolicView(env)


class SymbolicView(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Declares the cells as categories, not as a nearly black image. A mission that varies is kept, as word numbers."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        given: Any = env.observation_space
        cell = [len(OBJECT_TO_IDX), len(COLOR_TO_IDX), len(STATE_TO_IDX)]
        entries = {
            "cells": spaces.MultiDiscrete(cell * math.prod(given["image"].shape[:2])),
            "direction": given["direction"],
        }
        self._numbering: Any = None
        if given["mission"].ordered_placeholders is not None or isinstance(given["mission"], BabyAIMissionSpace):
            words = [*DictObservationSpaceWrapper.get_minigrid_words(), *_BABYAI_WORDS]
            self._numbering = DictObservationSpaceWrapper(env, word_dict={word: i for i, word in enumerate(words)})
            entries["mission"] = self._numbering.observation_space["mission"]
        self.observation_space = spaces.Dict(entries)

    def observation(self, observation: Any) -> dict[str, Any]:
        entries = {"cells": observation["image"].ravel().astype(np.int64), "direction": observation["direction"]}
        if self._numbering:
            entries["mission"] = np.array(self._numbering.observation(observation)["mission"])
        return entries
