"""Where a study lives: its folder, and its Optuna storage."""

import argparse
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import optuna
import sqlalchemy
from huggingface_sb3 import EnvironmentName
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER

from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.zoo.reporting import blaming

_SQLITE = "sqlite:///"


def study_name(args: argparse.Namespace) -> str:
    """Give ``--study-name``, or else the env's name."""
    return args.study_name or str(EnvironmentName(args.env))


def study_folder(args: argparse.Namespace) -> Path:
    """Give the folder for a study's results. Its name is escaped, so that it stays inside the log folder."""
    name = quote(study_name(args), safe="")
    if len(name) > 200:
        raise DreamerError("--study-name is too long to name a folder. Keep it under 200 plain characters.")
    return Path(args.log_folder, args.algo, f"study_{name}")


def storage_address(args: argparse.Namespace) -> str:
    """Give a journal's path or a database's URL."""
    address = args.storage or str(study_folder(args) / "journal.log")
    if "://" in address or address.endswith(".log"):
        return address
    if address.endswith((".db", ".sqlite", ".sqlite3")):
        return _SQLITE + address
    raise DreamerError(f"--storage takes a journal (.log), an SQLite file (.db) or a database URL, not {address!r}.")


def without_password(address: str) -> str:
    """Give an address that is safe to print."""
    return address if _file(address) else sqlalchemy.make_url(address).render_as_string(hide_password=True)


def open_storage(address: str, create: bool) -> optuna.storages.BaseStorage:
    """Open a storage. Unless ``create`` is true, one that is a file must exist."""
    if (file := _file(address)) is not None:
        if not create and not file.is_file():
            raise DreamerError(f"There is no study at {str(file)!r}. Pass the --storage and --study-name of one.")
        file.parent.mkdir(parents=True, exist_ok=True)
    with blaming("--storage"):
        if "://" not in address:
            # The default lock, a symbolic link, needs privileges on Windows.
            return optuna.storages.JournalStorage(JournalFileBackend(address, JournalFileOpenLock(address)))
        for _ in range(3):
            try:
                return optuna.storages.RDBStorage(address)
            except sqlalchemy.exc.DBAPIError:  # workers that start together race to create the tables
                time.sleep(1)
        return optuna.storages.RDBStorage(address)


def trial_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Give the sampled and the pinned settings of the trial that ``--trial-id`` names."""
    storage = open_storage(storage_address(args), create=False)
    names = optuna.get_all_study_names(storage)
    if (name := study_name(args)) not in names:
        raise DreamerError(f"--study-name: {unknown_name('study', name, names)}")
    trials = optuna.load_study(study_name=name, storage=storage).trials
    if args.trial_id >= len(trials):
        raise DreamerError(f"--trial-id: the study {name!r} has {len(trials)} trials, numbered from 0.")
    trial = trials[args.trial_id]
    if not trial.params and "settings" not in trial.user_attrs:
        raise DreamerError(f"--trial-id: trial {args.trial_id} of the study {name!r} has not begun.")
    with blaming(f"trial {args.trial_id}"):  # a study from a plain script has only the parameters
        return trial.user_attrs.get("settings") or HYPERPARAMS_CONVERTER[args.algo](trial.params)


def _file(address: str) -> Path | None:
    is_file = "://" not in address or address.startswith(_SQLITE)
    return Path(address.removeprefix(_SQLITE).partition("?")[0] if "://" in address else address) if is_file else None
