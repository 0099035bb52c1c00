"""The one record of a run, which every command reads. It lies in the run's folder, and in each agent that it saves."""

import functools
import importlib.metadata
import pickle
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources.abc import Traversable
from typing import Any, Self

import cloudpickle
import yaml

from sb3_dreamer.envs.make import register_env
from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.archives import refuse_newer
from sb3_dreamer.zoo.config.entry import checked
from sb3_dreamer.zoo.config.experiment import Experiment
from sb3_dreamer.zoo.config.files import read_entry
from sb3_dreamer.zoo.config.secrets import OWN_VARIABLES, concealed
from sb3_dreamer.zoo.config.yaml_text import Placed, to_yaml, unplaced
from sb3_dreamer.zoo.reporting import blaming
from sb3_dreamer.zoo.runs.envs import import_packages

FORMAT = 2
_END = b"# End of the record\n"  # half of a YAML file is valid too, and would describe another env
_FACTS = {"format_version": 1, "frames_per_step": 1, "first_step": 0, "continues": None, "tensorboard": None}


@dataclass(frozen=True)
class Record:
    """The contents of the zoo's ``args.yml`` and ``config.yml``, and of our ``run.yml``."""

    flags: dict[str, Any]
    entry: dict[str, Any]
    facts: dict[str, Any]

    @classmethod
    def of(cls, experiment: Experiment, flags: Mapping[str, Any]) -> Self:
        """Begin the record of a new run. The zoo's own scripts look for the env among its flags."""
        ours = {
            "algo": experiment.algo,
            "env": experiment.env_id,
            "gym_packages": experiment.packages,
            "env_kwargs": experiment.entry.get("env_kwargs"),
            "eval_env_kwargs": experiment.eval_env_kwargs or None,
            "hyperparams": {key: experiment.entry.get(key) for key in flags["hyperparams"] or ()} or None,
        }
        return cls({**flags, **ours}, experiment.entry, {**_FACTS, "format_version": FORMAT, "versions": _versions()})

    @classmethod
    def read(cls, folder: Traversable) -> Self:
        """Read a record of any format, or what the zoo's own script leaves."""
        parts: list[dict[str, Any]] = []
        has_end = {}
        for file in (folder / "run.yml", folder / "args.yml", folder / "config.yml"):
            with blaming(str(file)):
                text = file.read_bytes() if file.is_file() or parts else b"{}"
                parts.append(dict(yaml.unsafe_load(text)))  # the zoo writes Python tags
            refuse_newer(folder, parts[0].get("format_version", 0), FORMAT)
            has_end[file.name] = _END.strip() in text
        if parts[0].get("format_version") != 1 and any(has_end.values()) and not all(has_end.values()):
            raise DreamerError(f"{min(has_end, key=has_end.__getitem__)} is cut short or missing.")
        facts, flags, entry = parts
        if "dry_run" not in flags:  # the zoo's script wrote it
            entry = {"make_env": False, **entry, "env_kwargs": flags.get("env_kwargs") or entry.get("env_kwargs", {})}
            entry |= {"n_timesteps": flags["n_timesteps"]} if flags["n_timesteps"] > 0 else {}
        return cls(flags, entry, _FACTS | facts)

    def files(self) -> dict[str, bytes]:
        """Give the files, ending with the one by which a folder is recognised."""
        texts = {
            "config.yml": _dump(self.entry),
            "run.yml": to_yaml(self.facts).encode(),
            "args.yml": _dump(self.flags),
        }
        return {name: text + _END for name, text in texts.items()}

    def described(self) -> Experiment:
        """Give the experiment, good for comparing with others. Nothing is imported."""
        flags = self.flags
        packages, eval_env_kwargs = flags["gym_packages"], flags["eval_env_kwargs"] or {}
        return Experiment(flags["algo"], flags["env"], self.entry, packages, eval_env_kwargs)

    def experiment(self, packages: list[str]) -> Experiment:
        """Give the experiment, ready to be built. ``packages`` are imported besides its own."""
        own, packages = self.described(), list(dict.fromkeys([*self.flags["gym_packages"], *packages]))
        import_packages(packages)
        env_id = register_env(own.env_id)
        if OWN_VARIABLES in repr(own.entry) and (config := self.flags["conf_file"]):
            with suppress(DreamerError):  # a secret that stood in the config is found there again
                checked(read_entry(config, own.algo, env_id), own.algo, env_id)
        entry = checked(Placed(own.entry, "the run's config.yml"), own.algo, env_id)
        eval_env_kwargs = unplaced(concealed(own.eval_env_kwargs, "eval_env_kwargs"))
        return Experiment(own.algo, env_id, entry, packages, eval_env_kwargs)


class _Pickled:
    """Stands for what YAML cannot name, such as a lambda in a Python config."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (cloudpickle.dumps(self._value),)


def _dump(values: Mapping[str, Any]) -> bytes:
    def readable(value: Any) -> Any:
        try:
            yaml.unsafe_load(yaml.dump(value))
        except (yaml.YAMLError, TypeError):
            return _Pickled(value)
        return value

    return yaml.dump({key: readable(value) for key, value in values.items()}).encode()


@functools.cache
def _versions() -> dict[str, str]:
    installed = {each.name: each.version for each in importlib.metadata.distributions() if each.name}
    return {"python": platform.python_version(), **dict(sorted(installed.items()))}
