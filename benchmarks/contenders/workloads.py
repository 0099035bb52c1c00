"""What every contender is asked to do."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

ACTIONS = 6
HORIZON = 15
BATCH_SIZE = 16


class Workload(NamedTuple):
    """V3 is at size 1M, and V1 at its published size."""

    version: int
    pixels: bool
    batch_length: int

    @property
    def observation_shape(self) -> tuple[int, ...]:
        """A picture, or Walker's 24 numbers."""
        return (3, 64, 64) if self.pixels else (24,)


WORKLOADS = {
    "v3-state": Workload(3, False, 64),
    "v3-pixels": Workload(3, True, 64),
    "v1-state": Workload(1, False, 50),
    "v1-pixels": Workload(1, True, 50),
}


# These are timed on walker-walk against an earlier release, whose networks and settings stay the fixed workload.
RECIPES = ["dmc", "MlpPolicy", "dmc-vision"]
RELEASE = "c28ffd4"


class Setup(NamedTuple):
    """How to run it."""

    workload: Workload
    mode: str
    device: str
    precision: str


class Contender(NamedTuple):
    """A library, ready to be timed."""

    parameters: Iterable[Any]  # the trainable ones
    update: Callable[[], Any]
    act: Callable[[], Any]  # from one NumPy observation to a NumPy action, keeping the recurrent state
    count_flops: Callable[[], int] | None = None
    learn: Callable[[int], Any] | None = None  # for so many env steps
