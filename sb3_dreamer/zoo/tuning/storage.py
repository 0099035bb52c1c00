"""Where a study lives, and the record of what its trials share."""

import argparse
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

import optuna
import sqlalchemy
from huggingface_sb3 import EnvironmentName
from optuna.trial import TrialState
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER

from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.files.archives import refuse_newer
from sb3_dreamer.zoo.config import secrets
from sb3_dreamer.zoo.config.experiment import Experiment
from sb3_dreamer.zoo.config.formats import as_in_format_1, with_later_settings
from sb3_dreamer.zoo.config.resolved import flattened, plain
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.tuning.journal import MendedJournal

_FORMAT, _SQLITE = 2, "sqlite:///"
_IN_QUERY = re.compile(r"([?&](?:\w*(?:passw(?:or)?d|pwd|token|secret)|odbc_connect)=)([^&]*)", re.I)
_AFTER_USER = re.compile(r"^([^:]*://[^:/]*:)(.*)(?=@)", re.DOTALL)  # up to the last @, as a password may hold one


class Storage:
    """What ``--storage`` and ``--study-name`` name. Only Optuna is given a password, and ``shown`` has none."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._name, self._log_folder, self._given = args.study_name, args.log_folder, args.storage
        self.shown = args.storage
        if args.storage and "://" in args.storage and not args.storage.startswith(_SQLITE):
            for pattern in (_IN_QUERY, _AFTER_USER):
                passwords = [password for _, password in pattern.findall(self.shown)]
                secrets.known.update(passwords, map(unquote, passwords))
                self.shown = pattern.sub(r"\1***", self.shown)
            if password := _AFTER_USER.match(_IN_QUERY.sub(r"\1", args.storage)):  # SQLAlchemy would stop at an @ in it
                self._given = args.storage.replace(password[0], password[1] + password[2].replace("@", "%40"), 1)

    def name(self, env_id: str) -> str:
        """Give ``--study-name``, or else the env's name."""
        return self._name or str(EnvironmentName(env_id))

    def folder(self, algo: str, env_id: str) -> Path:
        """Give the folder for a study's results. Its name is escaped, so that it stays inside the log folder."""
        if len(name := quote(self.name(env_id), safe="")) > 200:
            raise DreamerError("--study-name is too long to name a folder. Keep it under 200 plain characters.")
        return Path(self._log_folder, algo, f"study_{name}")

    def address(self, algo: str, env_id: str, shown: bool = False) -> str:
        """Give a journal's path or a database's URL."""
        address = (self.shown if shown else self._given) or str(self.folder(algo, env_id) / "journal.log")
        if "://" in address or address.endswith(".log"):
            return address
        if address.endswith((".db", ".sqlite", ".sqlite3")):
            return _SQLITE + address
        raise DreamerError("--storage takes a journal (.log), an SQLite file (.db) or a database URL.")

    def find(self, algo: str, env_id: str) -> optuna.Study | None:
        """Open the study if it exists, and create no file."""
        if (file := _file(address := self.address(algo, env_id))) and not file.is_file():
            return None
        storage, name = open_storage(address), self.name(env_id)
        return (
            optuna.load_study(study_name=name, storage=storage) if name in optuna.get_all_study_names(storage) else None
        )

    def trial_settings(self, number: int, algo: str, env_id: str) -> dict[str, Any]:
        """Give the sampled and the pinned settings of a trial."""
        if (study := self.find(algo, env_id)) is None:
            if (file := _file(address := self.address(algo, env_id))) and not file.is_file():
                raise DreamerError(f"There is no study at {str(file)!r}. Pass the --storage and --study-name of one.")
            names = optuna.get_all_study_names(open_storage(address))
            raise DreamerError(f"--study-name: {unknown_name('study', self.name(env_id), names)}")
        if number >= len(trials := study.trials):
            raise DreamerError(f"--trial-id: the study {study.study_name!r} has {len(trials)} trials, numbered from 0.")
        if not trials[number].params and "settings" not in trials[number].user_attrs:
            raise DreamerError(f"--trial-id: trial {number} of the study {study.study_name!r} has not begun.")
        with blaming(f"trial {number}"):  # a study from a plain script has only the parameters
            return trials[number].user_attrs.get("settings") or HYPERPARAMS_CONVERTER[algo](trials[number].params)


class _Database(optuna.storages.RDBStorage):
    """SQLite ignores the row lock with which Optuna hands out a queued trial, so two workers could both run it."""

    def set_trial_state_values(self, trial_id: int, state: TrialState, values: Sequence[float] | None = None) -> bool:
        if self.engine.name == "sqlite":
            self.scoped_session().execute(sqlalchemy.text("BEGIN IMMEDIATE"))
        return super().set_trial_state_values(trial_id, state, values)


def open_storage(address: str) -> optuna.storages.BaseStorage:
    """Open a storage, or create it."""
    if (file := _file(address)) is not None:
        file.parent.mkdir(parents=True, exist_ok=True)
    with blaming("--storage"):
        if "://" not in address:
            return optuna.storages.JournalStorage(MendedJournal(address))
        for _ in range(3):
            try:
                return _Database(address)
            except sqlalchemy.exc.DBAPIError:  # workers that start together race to create the tables
                time.sleep(1)
        return _Database(address)


@dataclass(frozen=True)
class StudyRecord:
    """What makes the trials of a study comparable.

    :param settings: The entry with every default as it was when the study began
    :param pinned: The settings that are not searched
    :param scoring: The flags that say how a trial is scored, and the ``evaluation_seed``
    """

    experiment: Experiment
    settings: dict[str, Any]
    pinned: list[str]
    scoring: dict[str, Any]

    @classmethod
    def of(cls, study: optuna.Study) -> Self | None:
        """Read a study's record. One from a plain script has none."""
        if record := study.user_attrs.get("record"):
            refuse_newer(study.study_name, record["format_version"], _FORMAT)
            experiment, settings = Experiment(**record["experiment"]), record["settings"]
            settings = plain(with_later_settings(settings)) if experiment.algo == "dreamer" else settings
            return cls(experiment, settings, record["pinned"], record["scoring"])
        if not (setup := study.user_attrs.get("setup")):
            return None
        entry: dict[str, Any] = {}
        for name, value in setup.items():  # format 1 flattened the entry, also round a class's dotted name
            of_class = re.fullmatch(r"(\w*wrapper|callback)\.(.+)\.(\w+)", name)
            *outer, last = of_class.groups() if of_class else name.split(".")
            inner = entry
            for key in outer:
                inner = inner.setdefault(key, {})
            inner[last] = value
        algo, env_id, count, pinned = (entry.pop(flag) for flag in ("--algo", "--env", "--n-evaluations", "-params"))
        settings = plain(as_in_format_1(entry)) if algo == "dreamer" else entry
        return cls(Experiment(algo, env_id, entry), settings, pinned, {"n_evaluations": count, "maximize": "return"})

    def as_json(self) -> dict[str, Any]:
        """Give what :meth:`of` reads."""
        experiment = {key: value for key, value in vars(self.experiment).items() if key != "places"}
        return plain({**vars(self), "experiment": experiment, "format_version": _FORMAT})

    def compared(self) -> dict[str, Any]:
        """Give all that a worker must agree with, under the names that the user knows."""
        experiment = self.experiment
        flags = {"algo": experiment.algo, "env": experiment.env_id, "eval_env_kwargs": experiment.eval_env_kwargs}
        named = {f"--{name.replace('_', '-')}": value for name, value in (flags | self.scoring).items()}
        return flattened(plain({**named, "-params": sorted(self.pinned), **experiment.entry}))


def _file(address: str) -> Path | None:
    is_file = "://" not in address or address.startswith(_SQLITE)
    return Path(address.removeprefix(_SQLITE).partition("?")[0] if "://" in address else address) if is_file else None
