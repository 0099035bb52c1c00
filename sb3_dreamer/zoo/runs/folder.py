"""What a run leaves on disk. The layout is the zoo's, with a few files added; docs/zoo.md describes it."""

import itertools
import re
import shutil
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_sb3 import EnvironmentName

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.archives import NewerFormatError
from sb3_dreamer.zoo.config.formats import completed_if_written_out
from sb3_dreamer.zoo.config.yaml_text import read_yaml, unplaced
from sb3_dreamer.zoo.runs.record import Record

IN_AGENT = "run/"  # the folder in a saved agent's zip that holds the record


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
    def around(cls, agent: Path) -> Self | None:
        """Find the run that a saved agent lies in, perhaps as a checkpoint."""
        is_checkpoint = agent.resolve().parent.parent.name == "checkpoints"
        return cls.at(agent.resolve().parents[2] if is_checkpoint else agent.parent)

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
    def statistics(self) -> Path:
        """What ``make_env`` has measured for ``normalize_steps``."""
        return self.details / "observation_statistics.json"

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

    def record(self) -> Record:
        """Read the record. If that is damaged, the newest agent has a copy."""
        try:
            return Record.read(self.details)
        except NewerFormatError:
            raise
        except (DreamerError, KeyError) as error:
            agents = [*self.path.glob("*.zip"), *self.checkpoints.glob("*/agent.zip")]
            for agent in sorted(agents, key=lambda path: -path.stat().st_mtime):
                with suppress(DreamerError, zipfile.BadZipFile), zipfile.ZipFile(agent) as archive:
                    record = Record.read(zipfile.Path(archive, IN_AGENT))
                    warnings.warn(f"The run's record is taken from {agent}. {error}", stacklevel=1)
                    return record
            raise DreamerError(f"{self.details} holds no whole record of the run: {error}") from error

    def settings(self) -> dict[str, Any]:
        """Read the resolved settings. A run of the zoo's own script has only its entry."""
        if not (path := self.details / "settings.yml").exists():
            return self.record().entry
        return unplaced(completed_if_written_out(next(iter(read_yaml(path).values())), path))


def _number(path: Path, env_name: str) -> int | None:
    match = re.fullmatch(rf"{re.escape(env_name)}_(\d+)(_[0-9a-f-]{{36}})?", path.name)  # -uuid adds the suffix
    return int(match[1]) if match else None
