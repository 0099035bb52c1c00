"""From the flags to one checked experiment: config < an Optuna trial < ``-params`` < other flags."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sb3_dreamer.errors import DreamerError
from sb3_dreamer.files.archives import opened_archive, read_json
from sb3_dreamer.zoo.config_file import read_entry
from sb3_dreamer.zoo.entry import algorithm_types, checked, overlay
from sb3_dreamer.zoo.env_building import blaming_env_kwargs, fit_baseline, import_packages, register_env_flag
from sb3_dreamer.zoo.resolved import entry_text, resolved
from sb3_dreamer.zoo.run_folder import RunFolder
from sb3_dreamer.zoo.storage import trial_settings
from sb3_dreamer.zoo.yaml_text import Placed


@dataclass(frozen=True)
class Experiment:
    """What to train, checked.

    :param entry: The zoo's ``hyperparams``: only what the user set
    :param env_places: Where each key of ``env_kwargs`` was set
    :param inherited: The settings inside the agent that ``-i`` continues
    """

    algo: str
    env_id: str
    entry: dict[str, Any]
    env_places: Mapping[str, str]
    inherited: Mapping[str, Any]

    def settings(self) -> dict[str, Any]:
        """Give every setting, defaults included."""
        entry = Placed(self.inherited)
        overlay(entry, Placed(self.entry))
        if self.inherited:  # the zoo keeps a loaded agent's networks
            entry["policy_kwargs"] = self.inherited.get("policy_kwargs", self.entry.get("policy_kwargs", {}))
        return resolved(entry, self.algo)

    def settings_text(self, frames_per_step: int) -> str:
        """Give every setting as a config file."""
        frames = f"{frames_per_step} frame{'s' * (frames_per_step > 1)}"
        return entry_text(self.env_id, self.settings(), f"--algo {self.algo}. Counts are agent steps of {frames} each.")

    def but(self, changes: Mapping[str, Any]) -> "Experiment":
        """Derive an experiment with some settings replaced."""
        entry = Placed(self.entry, "the config")
        overlay(entry, Placed(changes, "the trial"))
        return replace(self, entry=checked(entry, self.algo, self.env_id))


def plan(args: argparse.Namespace) -> Experiment:
    """Work out the experiment, and complete ``args`` with the algorithm, the registered id and its ``env_kwargs``."""
    earlier = _earlier_run(args.trained_agent)
    defaults = earlier.flags() if earlier else {"algo": "dreamer", "env": "CartPole-v1"}
    for name in ("algo", "env", "gym_packages", "eval_env_kwargs"):
        setattr(args, name, getattr(args, name) or defaults.get(name, getattr(args, name)))
    import_packages(args.gym_packages)
    register_env_flag(args)

    if earlier and not args.conf_file and (args.algo, args.env) == (defaults["algo"], defaults["env"]):
        entry = Placed(earlier.entry(), str(earlier.details / "config.yml"))
    else:
        entry = read_entry(args.conf_file, args.algo, args.env)
    if args.trial_id is not None:
        overlay(entry, Placed(trial_settings(args), f"trial {args.trial_id}"))
    overlay(entry, Placed(args.hyperparams or {}, "-params"))
    if args.n_timesteps != -1:
        overlay(entry, Placed({"n_timesteps": args.n_timesteps}, "-n"))
    given = entry.get("env_kwargs")
    env_kwargs = Placed(given if isinstance(given, Mapping) else {}, entry.places.get("env_kwargs", ""))
    if args.env_kwargs:
        env_kwargs.overlay(Placed(args.env_kwargs, "--env-kwargs"))
        entry.overlay(Placed({"env_kwargs": env_kwargs}, "--env-kwargs"))

    values = checked(entry, args.algo, args.env)
    if args.algo != "dreamer":
        with blaming_env_kwargs(args.env, env_kwargs.places):
            fit_baseline(values, args.env, choose_policy=not args.conf_file and entry.places.get("policy") != "-params")
    args.env_kwargs = values.get("env_kwargs")
    return Experiment(args.algo, args.env, values, env_kwargs.places, _saved_settings(args.trained_agent, args.algo))


def _earlier_run(agent: str) -> RunFolder | None:
    if agent and not (agent.endswith(".zip") and Path(agent).is_file()):
        nearby = sorted((Path(agent) if Path(agent).is_dir() else Path(agent).parent).glob("*.zip"))
        hint = f" Did you mean {str(nearby[0])!r}?" if nearby else ""
        raise DreamerError(f"-i takes a saved agent's .zip file, and {agent!r} is none.{hint}")
    return RunFolder.at(Path(agent).parent) if agent else None


def _saved_settings(agent: str, algo: str) -> dict[str, Any]:
    """Read the settings that SB3 saved as JSON. Those that it pickled came from the run's entry."""
    if not agent:
        return {}
    with opened_archive(agent, "zip", "saved agent") as archive:
        data = read_json(archive, "data")
    names = algorithm_types(algo)
    return {
        name: value
        for name, value in data.items()
        if name in names and value is not None and not (isinstance(value, dict) and ":serialized:" in value)
    }
