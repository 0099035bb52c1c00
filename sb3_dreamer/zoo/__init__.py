"""Dreamer in RL Zoo. Importing RL Zoo patches Gymnasium, so the package's root never imports this."""

from sb3_dreamer.zoo.baselines.dqn import DQN
from sb3_dreamer.zoo.baselines.redq import REDQ
from sb3_dreamer.zoo.registration import register
from sb3_dreamer.zoo.tuning.search_space import sample_dreamer_params

__all__ = ["DQN", "REDQ", "register", "sample_dreamer_params"]
