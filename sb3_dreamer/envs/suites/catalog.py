"""The table of suites: their ids, packages and protocols. A suite's package is imported when its first id is used."""

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym

from sb3_dreamer.envs.native_libraries import import_triton_before_mesa
from sb3_dreamer.envs.rendering import prepare_mujoco
from sb3_dreamer.errors import DreamerError, unknown_name


@dataclasses.dataclass(frozen=True)
class Suite:
    """A family of envs."""

    ids: str
    """A pattern that starts its ids, or their entry points."""
    package: str
    """What must be installed."""
    extra: str
    """The extra that installs it."""
    adapter: str = "registered"
    """Our module whose ``make(request, **kwargs)`` builds an env that steps one frame at a time."""
    protocol: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Defaults for the options of ``make_env``."""
    too_new: str | None = None
    """A distribution whose releases from 4.0 on break the suite."""
    draws_with_mujoco: bool = False
    """Whether the adapter takes care of ``fast_render``."""
    flickers: bool = False
    """Whether sprites are drawn only on every other frame."""

    def load(self, env_id: str) -> Any:
        """Import the suite, which registers its ids, and give its adapter."""
        install = f'pip install "sb3_dreamer[{self.extra}]"' if self.extra else f"pip install {self.package}"
        if self.too_new:
            install += f", best in an environment of its own, since it needs {self.too_new} below 4"
        if importlib.util.find_spec(self.package) is None:
            raise DreamerError(f"{env_id} needs the package {self.package}. Run {install}.")
        if self.too_new and int((version := importlib.metadata.version(self.too_new)).split(".")[0]) >= 4:
            raise DreamerError(f"{env_id} does not run with {self.too_new} {version}. Run {install}.")
        import_triton_before_mesa()  # which importing MuJoCo or pygame may load
        if self.package == "shimmy":
            prepare_mujoco()  # importing it fixes the back end
        with warnings.catch_warnings():  # dm_control turns on every library's deprecation warnings, for good
            importlib.import_module(self.package)
        return importlib.import_module(f"sb3_dreamer.envs.suites.{self.adapter}")


GYMNASIUM = Suite("", "gymnasium", "")
SUITES = (
    Suite("dm_control/", "shimmy", "", "dm_control", {"action_repeat": 2}, draws_with_mujoco=True),
    Suite("MJCF(-v|$)", "mujoco", "", "mjcf", draws_with_mujoco=True),
    Suite(
        r"ALE/|\w+NoFrameskip(-v|$)|ale_py\.",
        "ale_py",
        "atari",
        "atari",
        {"pixels": True, "action_repeat": 4, "noop_max": 30, "time_limit": 108_000},
        flickers=True,
    ),
    Suite("Crafter(No)?Reward", "crafter", "crafter", "crafter", {"pixels": True}),
    Suite(r"MiniGrid-|BabyAI-|minigrid\.", "minigrid", "minigrid", "minigrid"),
    Suite("MinAtar/", "minatar", "minatar", "minatar"),
    Suite("popgym-", "popgym", "popgym"),
    Suite("PointMaze_|AntMaze_|AdroitHand", "gymnasium_robotics", "robotics"),
    Suite(
        "Fetch(Reach|Push|Slide|Pick)|Hand(Reach|Manipulate)|FrankaKitchen",
        "gymnasium_robotics",
        "fetch",
        too_new="mujoco",
    ),
    Suite("brax/", "brax", "brax", "brax", too_new="mujoco", draws_with_mujoco=True),
    Suite("Unity(-v|$)", "mlagents_envs", "unity", "unity", too_new="protobuf"),
)


def suite_of(env_id: str) -> Suite:
    """Find the suite that claims an id."""
    names = [env_id, str(gym.registry[env_id].entry_point)] if env_id in gym.registry else [env_id]
    return next((suite for suite in SUITES if any(re.match(suite.ids, name) for name in names)), GYMNASIUM)


def register_env(env_id: str) -> str:
    """Import whatever registers ``env_id``, and give the id as Gymnasium's registry has it."""
    if not isinstance(env_id, str):
        raise DreamerError(f"An env id is a string, not a {type(env_id).__name__}.")
    module, _, name = env_id.rpartition(":")
    suite_of(name).load(name)
    if module:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise DreamerError(f"{env_id!r} needs the module {error.name!r}. Install it, or fix the id.") from error
    if not _versions(name):
        for suite in SUITES:  # one of them may have this id after all, or the nearest
            with suppress(DreamerError):
                suite.load(name)
    if not (versions := _versions(name)):
        in_a_suite = [spec.id for spec in gym.registry.values() if spec.namespace and spec.name == name]
        own = "" if module else f" For an env of your own, name the module that registers it: 'my_module:{name}'."
        raise DreamerError(unknown_name("env id", name, in_a_suite or gym.registry) + own)
    return max(versions, key=lambda spec: spec.version or 0).id


def _versions(name: str) -> list[gym.envs.registration.EnvSpec]:
    return [spec for spec in gym.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
