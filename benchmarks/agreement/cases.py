"""The cases that are compared, and their weights and batches. Both sides import this, so it needs only PyTorch."""

import math
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ROWS, SEQUENCES = 6, 3  # T and B
SENSORS, ACTIONS = 5, 3
RECURRENT, WIDTH, VARIABLES, CLASSES = 16, 16, 4, 3
RETURN_RANGE = (-2.0, 5.0)  # wider than 1, so that V3's scale is off its floor

Tensors = dict[str, Tensor]


class Case(NamedTuple):
    """One preset against one peer."""

    version: int
    peer: str
    discrete: bool
    observes: tuple[str, ...]

    @property
    def name(self) -> str:
        """Name the case in the kept file."""
        return f"v{self.version}-{self.peer}-{'discrete' if self.discrete else 'continuous'}"

    @property
    def conv_depth(self) -> int:
        """The smallest that the preset allows."""
        return 2 if self.version == 3 else 1


CASES = [
    Case(1, "torchrl", False, ("image",)),
    *(Case(version, "sheeprl", False, ("image", "vector")) for version in (1, 2, 3)),
    *(Case(version, "sheeprl", True, ("vector",)) for version in (1, 2, 3)),
]


def _random(name: str) -> np.random.RandomState:
    # NumPy promises that this older generator's numbers never change, so the kept file need not hold them.
    return np.random.RandomState(zlib.crc32(name.encode()))


def normal(name: str, *shape: int) -> Tensor:
    """Draw standard normal numbers, always the same ones for a name."""
    return torch.from_numpy(_random(name).standard_normal(shape)).float()


def make_weights(case: Case, shapes: Mapping[str, torch.Size]) -> Tensors:
    """Draw a value for each of our parameters. None starts at 0 or 1, where it could hide a fault."""
    weights = {}
    for name, shape in shapes.items():
        value = normal(name, *shape)
        if name.endswith("bias") and shape == (255,):
            # Two-hot heads predict a few units, as trained ones do. Random logits would predict millions.
            weights[name] = 0.3 * value - 0.5 * ((torch.arange(255) - 132) / 5) ** 2
        elif len(shape) == 1 or name.endswith("bias"):
            weights[name] = 0.2 * value + name.endswith("weight")
        else:
            weights[name] = value / math.sqrt(shape[-1] if len(shape) == 3 else shape[1:].numel())
    # The continuous cases have steps on both sides of the free nats, and the discrete ones have all steps below.
    for network in ("prior_net", "posterior_net"):
        for name in [name for name in weights if network in name][-2:]:
            weights[name] *= 0.3 if case.discrete else (1.9 if case.version == 2 else 1.0)
    if case.peer == "torchrl":
        # It has no continue head, so ours is held at gamma.
        weight, bias = [name for name in weights if "continue_head" in name][-2:]
        weights[weight].zero_()
        weights[bias].fill_(math.log(0.99 / 0.01))
    return weights


def make_batch(case: Case) -> Tensors:
    """Draw rows (T, B, ...) in our layout, with every kind of episode boundary that the peer can take."""
    rows = ROWS, SEQUENCES
    is_first, is_last, is_terminal = torch.zeros(3, *rows, dtype=torch.bool)
    if case.version < 3:
        is_first[0] = True  # their windows start from the zero state
    if case.peer == "sheeprl":
        is_last[1, 0] = is_first[2, 0] = True  # a time limit
        is_last[-1, 1] = is_terminal[-1, 1] = True
    if case.version > 1:  # in V1's replay only a window's last row can be terminal
        is_last[2, 2] = is_terminal[2, 2] = is_first[3, 2] = True
    action = normal("action", *rows, ACTIONS).tanh()
    return {
        "image": torch.from_numpy(_random("image").randint(256, size=(*rows, 64, 64, 3)).astype(np.uint8)),
        "vector": 2 * normal("vector", *rows, SENSORS),
        "action": torch.eye(ACTIONS)[action.argmax(-1)] if case.discrete else action,
        "reward": 2 * normal("reward", *rows) * ~is_first,  # as in replay, nothing is paid on a first row
        "is_first": is_first,
        "is_last": is_last,
        "is_terminal": is_terminal,
        # The stored latent of the row before, which only V3 reads.
        "context_recurrent": normal("context", SEQUENCES, RECURRENT).tanh(),
        "context_classes": normal("classes", SEQUENCES, VARIABLES, CLASSES).argmax(-1),
    }
