"""What a run leaves on disk. The layout is the zoo's, with a few files added; docs/zoo.md describes it."""

import importlib.metadata
import itertools
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from huggingface_sb3 import EnvironmentName

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.archives import refuse_newer
from sb3_dreamer.files.atomic import replacing
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.yaml_text import read_yaml, to_yaml, unplaced

_FORMAT_VERSION = 1
_STATISTICS = "observation_statistics.json"


@dataclass(frozen=True)
class RunFolder:
    """One run's folder, ``<log folder>/<algo>/<env name>_<number>``."""

    path: Path
    env_name: str

    @classmethod
    def at(cls, path: Path) -> Self | None:
        """Recognise a run folder, wherever it has been moved to and whatever it is now called."""
        found = sorted(path.glob("*/args.yml"))
        return cls(path, found[0].parent.name) if found else None

    @classmethod
    def all(cls, algo_folder: Path, env_id: str) -> list[Self]:
        """List an env's runs, oldest first."""
        name = str(EnvironmentName(env_id))
        runs = [cls(path, name) for path in algo_folder.glob("*") if _number(path, name) is not None]
        return sorted(runs, key=lambda run: (run.number, run.path))

    @classmethod
    @contextmanager
    def claim(cls, algo_folder: Path, env_id: str, suffix: str = "") -> Iterator[Self]:
        """Make the next folder, which no other process can also take. Remove it again if the block raises."""
        name = str(EnvironmentName(env_id))
        if not name.strip("."):
            raise DreamerError(f"The env id {env_id!r} cannot name a folder. Register the env under another.")
        new_parents = [folder for folder in (algo_folder, *algo_folder.parents) if not folder.exists()]
        algo_folder.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(max((run.number for run in cls.all(algo_folder, env_id)), default=0) + 1):
            with suppress(FileExistsError):
                (path := algo_folder / f"{name}_{number}{suffix}").mkdir()
                break
        try:
            yield cls(path, name)
        except BaseException:
            shutil.rmtree(path)
            with suppress(OSError):  # another run has arrived
                for folder in new_parents:
                    folder.rmdir()
            raise

    @property
    def number(self) -> int:
        """The zoo's experiment id."""
        return _number(self.path, self.env_name) or 0

    @property
    def details(self) -> Path:
        """The folder of settings and ``VecNormalize`` statistics."""
        return self.path / self.env_name

    @property
    def checkpoints(self) -> Path:
        """The folder that ``--resume`` reads."""
        return self.path / "checkpoints"

    @property
    def evaluation_times(self) -> Path:
        """Lines of ``agent steps,seconds``, one for each evaluation."""
        return self.path / "evaluation_times.csv"

    def model(self, best: bool = False, checkpoint: int | None = None, last_checkpoint: bool = False) -> Path:
        """Name the final model, or another that the zoo's flags choose. It need not exist."""
        if best:
            return self.path / "best_model.zip"
        if checkpoint is None and last_checkpoint:
            names = (re.fullmatch(r"rl_model_(\d+)_steps\.zip", file.name) for file in self.path.iterdir())
            checkpoint = max((int(name[1]) for name in names if name), default=0)
        return self.path / (f"{self.env_name}.zip" if checkpoint is None else f"rl_model_{checkpoint}_steps.zip")

    def with_statistics(self, env_kwargs: dict[str, Any]) -> dict[str, Any]:
        """Have ``make_env`` keep what ``normalize_steps`` measures in this run, unless a file is named already."""
        if not env_kwargs.get("normalize_steps") or env_kwargs.get("statistics_file"):
            return env_kwargs
        return {**env_kwargs, "statistics_file": str(self.details / _STATISTICS)}

    def inherit_statistics(self, agent: Path) -> None:
        """Take over those of the run that trained ``agent``, since measuring again may give others."""
        earlier = self.at(agent.parent)
        if earlier and (earlier.details / _STATISTICS).exists() and not (self.details / _STATISTICS).exists():
            self.details.mkdir(exist_ok=True)
            shutil.copy(earlier.details / _STATISTICS, self.details)

    def flags(self) -> dict[str, Any]:
        """Read the flags that the run was started with."""
        return self._read_zoos("args.yml")

    def entry(self) -> dict[str, Any]:
        """Read the run's entry, with the command line's changes."""
        return self._read_zoos("config.yml")

    def settings(self) -> dict[str, Any]:
        """Read the resolved settings. A run of the zoo's own script has none."""
        path = self.details / "settings.yml"
        return unplaced(next(iter(read_yaml(path).values()))) if path.exists() else {}

    def facts(self) -> dict[str, Any]:
        """Read ``run.yml``. A run of the zoo's own script has none."""
        path = self.details / "run.yml"
        with blaming(str(path)):
            facts = {
                "frames_per_step": 1,
                "first_step": 0,
                "continues": None,
                **(read_yaml(path) if path.exists() else {}),
            }
        refuse_newer(self.path, facts.get("format_version", 0), _FORMAT_VERSION)
        return facts

    def describe(self, settings_text: str, **facts: Any) -> None:
        """Write ``settings.yml``, and ``run.yml`` with the version of every installed package."""
        installed = {each.name: each.version for each in importlib.metadata.distributions() if each.name}
        versions = {"python": platform.python_version(), **dict(sorted(installed.items()))}
        run = {"format_version": _FORMAT_VERSION, **facts, "versions": versions}
        for name, text in (("settings.yml", settings_text), ("run.yml", to_yaml(run))):
            with replacing(self.details / name) as file:
                file.write(text.encode())

    def _read_zoos(self, name: str) -> dict[str, Any]:
        with blaming(str(self.details / name)):
            return dict(yaml.unsafe_load((self.details / name).read_bytes()))  # the zoo writes Python tags


def _number(path: Path, env_name: str) -> int | None:
    match = re.fullmatch(rf"{re.escape(env_name)}_(\d+)(_[0-9a-f-]{{36}})?", path.name)  # -uuid adds the suffix
    return int(match[1]) if match else None
