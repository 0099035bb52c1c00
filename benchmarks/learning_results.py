"""The small files in benchmarks/results/, one for each run."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.tables import FOLDER
from sb3_dreamer.config.presets import PRESETS
from sb3_dreamer.files.atomic import replacing

_NARROW = {"policy_kwargs": dict(width=64, recurrent_size=64, rssm_width=64, latent_size=16, latent_classes=8)}
# Each agent of ours, as a preset and its departures from it.
_AGENTS: dict[str, tuple[str, dict[str, Any]]] = {name: (name, {}) for name in PRESETS} | {
    "narrow-v1": ("dreamer-v1", _NARROW),
    "prefilled-v1": ("dreamer-v1", _NARROW | {"learning_starts": 20_000}),
    "narrow-v2": ("dreamer-v2", _NARROW),
    "prefilled-v2": ("dreamer-v2", _NARROW | {"learning_starts": 20_000}),
    "dreamer-v3": ("dreamer-v3", {"size": "1m"}),
}
# From pixels, DeepMind Control is scored with these action repeats, and from state with 2.
_PIXEL_REPEATS = {"cartpole": 8, "cheetah": 4, "walker": 2, "finger": 2}


@dataclass(frozen=True, order=True)
class Run:
    """One agent on one task."""

    task: str  # a Gymnasium id, or a task of DeepMind Control with no namespace or version
    agent: str  # one of ours, or one of RL Zoo's algorithms
    threads: int
    seed: int

    @property
    def preset(self) -> str | None:
        """The agent's preset, if it is a Dreamer."""
        return _AGENTS[self.agent][0] if self.agent in _AGENTS else None

    @property
    def changes(self) -> dict[str, Any]:
        """A Dreamer's departures from its preset."""
        return _AGENTS[self.agent][1]

    @property
    def is_dm_control(self) -> bool:
        """Whether the task has no version."""
        return not self.task.rpartition("-v")[2].isdigit()

    @property
    def env_id(self) -> str:
        """The Gymnasium id."""
        return f"dm_control/{self.task}-v0" if self.is_dm_control else self.task

    @property
    def frames_per_step(self) -> int:
        """The action repeat."""
        if self.is_dm_control and self.preset == "dmc-vision":
            return _PIXEL_REPEATS.get(self.task.partition("-")[0], 4)
        return 2 if self.is_dm_control else 1

    @property
    def name(self) -> str:
        """What sets the run apart within its task."""
        return f"{self.agent}-threads{self.threads}-seed{self.seed}"

    @property
    def file(self) -> Path:
        """Where its result is kept."""
        return FOLDER / self.task.replace("/", "-") / f"{self.name}.json"


@dataclass(frozen=True)
class Result:
    """The mean return of each evaluation, when it was taken, and all that is needed to repeat it."""

    run: Run
    frames: list[int]
    minutes: list[float]
    returns: list[float]
    command: str
    hardware: str
    versions: dict[str, str]
    settings: dict[str, Any]
    commit: str

    @classmethod
    def all(cls) -> list[Self]:
        """Read every result, in the order of their runs."""
        contents = (json.loads(file.read_text()) for file in FOLDER.glob("*/*.json"))
        return sorted((cls(**each | {"run": Run(**each["run"])}) for each in contents), key=lambda result: result.run)

    def write(self) -> None:
        """Write JSON with one line a field."""
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in asdict(self).items())
        with replacing(self.run.file) as file:
            file.write(f"{{\n{lines}\n}}\n".encode())
