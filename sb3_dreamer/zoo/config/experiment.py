"""What to train, and on which env."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sb3_dreamer.envs.make import make_env
from sb3_dreamer.zoo.config.entry import TASK_KEYS, checked, overlay
from sb3_dreamer.zoo.config.resolved import flattened, plain
from sb3_dreamer.zoo.config.values import parameter_defaults
from sb3_dreamer.zoo.config.yaml_text import Placed


@dataclass(frozen=True)
class Experiment:
    """All that it takes to build a run's envs and its agent. It holds no secret.

    :param entry: The zoo's ``hyperparams``: only what the user set
    :param packages: The modules that register the env
    :param eval_env_kwargs: Those that differ in evaluation
    :param places: Where the user set each key of the entry, and of the mappings in it
    """

    algo: str
    env_id: str
    entry: dict[str, Any]
    packages: list[str] = field(default_factory=list)
    eval_env_kwargs: dict[str, Any] = field(default_factory=dict)
    places: Mapping[str, str] = field(default_factory=dict)

    def but(self, changes: Mapping[str, Any]) -> "Experiment":
        """Derive an experiment with some settings replaced."""
        entry = Placed(self.entry, "the config")
        overlay(entry, Placed(changes, "the trial"))
        return replace(self, entry=checked(entry, self.algo, self.env_id))

    def with_env_kwargs(self, changes: Mapping[str, Any], place: str) -> "Experiment":
        """Derive an experiment with some arguments of the env replaced."""
        entry = {**self.entry, "env_kwargs": {**self.entry.get("env_kwargs", {}), **changes}}
        return replace(self, entry=entry, places={**self.places, **dict.fromkeys(changes, place)})

    def in_evaluation(self) -> "Experiment":
        """Derive the experiment whose env is this one's evaluation env."""
        return replace(self.with_env_kwargs(self.eval_env_kwargs, "--eval-env-kwargs"), eval_env_kwargs={})

    def task(self) -> dict[str, Any]:
        """Describe the env, so that two experiments on the same one give equal dicts."""
        own = flattened(plain({key: self.entry[key] for key in TASK_KEYS if key in self.entry}))
        defaults = flattened({"make_env": True, "env_kwargs": parameter_defaults(make_env)})
        return {"env": self.env_id, **{key: value for key, value in own.items() if value != defaults.get(key)}}
