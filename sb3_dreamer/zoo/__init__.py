"""Dreamer in RL Zoo. Importing RL Zoo patches Gymnasium, so the package's root never imports this."""

from sb3_dreamer.zoo.redq import REDQ
from sb3_dreamer.zoo.registration import register
from sb3_dreamer.zoo.search_space import sample_dreamer_params

__all__ = ["REDQ", "register", "sample_dreamer_params"]
