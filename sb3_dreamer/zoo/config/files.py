"""Finding an env's entry in a config: a YAML file, a Python file or a module, as in RL Zoo."""

import difflib
import importlib
import re
import runpy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager

from sb3_dreamer.errors import DreamerError, unknown_name
from sb3_dreamer.zoo.config.entry import entry_types
from sb3_dreamer.zoo.config.formats import completed_if_written_out
from sb3_dreamer.zoo.config.yaml_text import Placed, read_yaml
from sb3_dreamer.zoo.reporting import blaming

_PACKAGE = Path(__file__).resolve().parents[2]
# Inside the package when installed from a wheel, and beside it in a checkout.
SHIPPED = next(folder / "hyperparams" for folder in (_PACKAGE, _PACKAGE.parent) if (folder / "hyperparams").is_dir())
ZOOS = Path(rl_zoo3.__file__).parent / "hyperparams"


def is_game(env_id: str) -> bool:
    """Tell whether the env is Atari's or MiniGrid's, which the zoo preprocesses, and plays with sampled actions."""
    return ExperimentManager.is_atari(env_id) or ExperimentManager.is_minigrid(env_id)


def read_entry(config: str | None, algo: str, env_id: str) -> Placed:
    """Read the entry for ``env_id`` from ``config``, or from the YAML that this package or else the zoo ships."""
    source = config or str((SHIPPED if (SHIPPED / f"{algo}.yml").exists() else ZOOS) / f"{algo}.yml")
    entries = _read_entries(source)
    if config:
        _refuse_strays(entries, entry_types(algo), env_id)
    key = _choose_key(entries, env_id, source, is_users=config is not None)
    if not isinstance(entries[key], Mapping):
        raise DreamerError(f"{entries.places[key]}: the entry {key!r} must be indented `name: value` lines.")
    entry = Placed(entries[key], entries.places[key])
    if is_game(env_id) and Path(source).parent == ZOOS:
        entry.pop("env_wrapper", None)  # so that a baseline meets the same env as Dreamer
    return completed_if_written_out(entry, Path(source).expanduser()) if algo == "dreamer" else entry


def _read_entries(source: str) -> Placed:
    path = Path(source).expanduser()
    if not path.exists() and (SHIPPED / path.name).is_file() and path.parent.name in ("", SHIPPED.name):
        path = SHIPPED / path.name
    entries: Any
    if path.suffix.lower() in (".yml", ".yaml") or (path.suffix != ".py" and path.exists() and not path.is_dir()):
        entries = read_yaml(_existing(path))
    elif path.suffix == ".py":
        script = str(_existing(path))
        with blaming(source):
            entries = runpy.run_path(script)["hyperparams"]
    else:
        with blaming(f"{source} is no config file, and as a module"):
            entries = importlib.import_module(source).hyperparams
    if not isinstance(entries, Mapping) or not entries:
        raise DreamerError(f"{source} holds no entries. Begin one with an env id or `default:` on a line of its own.")
    return Placed(entries, source)


def _existing(path: Path) -> Path:
    if not path.exists() or path.is_dir():
        nearby = [str(file) for pattern in ("*.yml", "*.yaml", "*.py") for file in path.parent.glob(pattern)]
        nearest = difflib.get_close_matches(str(path), [*nearby, *(file.name for file in SHIPPED.iterdir())], 1, 0)
        raise DreamerError(f"There is no config file {str(path)!r}. Did you mean {nearest[0]!r}?")
    return path


def _refuse_strays(entries: Placed, settings: Collection[str], env_id: str) -> None:
    """Refuse what its indentation hides: an entry inside another, or a setting with no anchor among the env ids."""
    for key, value in entries.items():
        if isinstance(value, Placed) and env_id in value:
            raise DreamerError(f"{value.places[env_id]}: the entry {env_id!r} is indented under {key!r}. Unindent it.")
        is_stray = str(key).strip() in settings or not isinstance(value, Mapping | None)
        if is_stray and key not in entries.anchored:
            raise DreamerError(
                f"{entries.places[key]}: {key!r} is no entry. If it is a setting, indent it under its env id, "
                "with plain spaces."
            )


def _choose_key(entries: Placed, env_id: str, source: str, is_users: bool) -> Any:
    keys = {str(key).rpartition(":")[2].strip().lower(): key for key in entries}  # an id may be `module:id`
    if env_id in entries:
        return env_id
    for name in (env_id.lower(), env_id.lower().rpartition("/")[2]):
        for spelling in (name, re.sub(r"-v\d+$", "", name)):
            if spelling in keys and (spelling == env_id.lower() or keys[spelling] not in gym.registry):
                return keys[spelling]
    # A misspelt id must not fall through to the default entry.
    strangers = [word for word, key in keys.items() if key not in gym.registry] if is_users else []
    for word in difflib.get_close_matches(env_id.lower(), strangers, 1, cutoff=0.85):
        raise DreamerError(f"{entries.places[keys[word]]}: {unknown_name('env id', keys[word], [env_id])}")
    for fallback in ("atari", "default") if ExperimentManager.is_atari(env_id) else ("default",):
        if fallback in keys:
            return keys[fallback]
    nearest = difflib.get_close_matches(env_id.lower(), keys, 1, cutoff=0)[0]
    raise DreamerError(f"{source} has no entry for {env_id!r} and no `default`. The nearest is {keys[nearest]!r}.")
