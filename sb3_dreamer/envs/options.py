"""What ``make_env`` was asked for, checked."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from sb3_dreamer.config.validation import Checked, Count, CountOrZero, Number
from sb3_dreamer.errors import DreamerError

MOST_ENVS = 65_536

Size = tuple[int, int]
"""Height and width."""

Real = Annotated[float, Number(-math.inf)]


def as_size(name: str, value: Any) -> Size:
    """Read one side of a square, or a height and a width."""
    sides = value if isinstance(value, Sequence) and not isinstance(value, str) else (value, value)
    if len(sides) != 2:
        raise DreamerError(f"{name} must be a number or (height, width), not {value!r}.")
    height, width = (Number(1, 2048, whole=True).check(name, side) for side in sides)
    return height, width


def as_path(name: str, value: Any) -> Path:
    """Read the path of a file."""
    if not isinstance(value, str | Path):
        raise DreamerError(f"{name} must be a path, not {value!r}.")
    return Path(value).expanduser()


@dataclasses.dataclass(frozen=True)
class Options(Checked):
    """The arguments of ``make_env`` that are plain numbers and switches, with the suite's protocol filled in."""

    pixels: bool = False
    keep_state: bool = False
    grayscale: bool = False
    fast_render: bool = False
    frame_stack: Annotated[int, Number(1, 256, whole=True)] = 1
    action_repeat: Count = 1
    time_limit: Annotated[int | None, Number(1, whole=True, or_none=True)] = None
    noop_max: CountOrZero = 0
    rescale_action: bool = False
    reward_scale: Real = 1.0
    reward_shift: Real = 0.0
    normalize_steps: CountOrZero = 0


@dataclasses.dataclass(frozen=True)
class Request:
    """What a suite needs to know to build its env."""

    id: str
    image_size: Size | None
    """``None`` unless pixels are observed."""
    fast_render: bool
    lift_time_limit: bool
    """Whether ``make_env`` is about to apply a time limit in place of the suite's."""
    seed: int | None
