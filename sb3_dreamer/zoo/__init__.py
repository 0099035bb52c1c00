"""Dreamer in RL Zoo. Importing RL Zoo patches Gymnasium, so the package's root never imports this."""

import rl_zoo3

from sb3_dreamer.dreamer import Dreamer

__all__ = ["register"]


def register() -> None:
    """Make ``--algo dreamer`` known to RL Zoo. Call this before the zoo parses its arguments."""
    rl_zoo3.ALGOS["dreamer"] = Dreamer
