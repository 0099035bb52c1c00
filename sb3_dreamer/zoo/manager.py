"""RL Zoo's experiment manager, with Dreamer's YAML and envs from ``make_env``."""

import importlib
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import rl_zoo3.exp_manager
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from sb3_dreamer.envs.make import make_env
from sb3_dreamer.envs.wrappers import CopyFinalObservation
from sb3_dreamer.errors import DreamerError


def default_config() -> Path:
    """Find ``dreamer.yml``: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    installed = package / "hyperparams" / "dreamer.yml"
    return installed if installed.exists() else package.parent / "hyperparams" / "dreamer.yml"


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Swap a name in one of the zoo's modules for a while, where the zoo offers no hook."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


class DreamerManager(ExperimentManager):
    """Everything that is not overridden here is the zoo's own behaviour."""

    def __init__(self, *args: Any, config: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, config=config, **kwargs)  # type: ignore[misc]
        if self.algo == "dreamer":
            self.config = config or str(default_config())
            if self.optimize_hyperparameters:
                raise DreamerError("Dreamer has no search space for -optimize. Set values with -params instead.")

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        """Build envs as the zoo does, but with ``make_env`` at the bottom and the entry's ``env_kwargs`` for it."""
        # The zoo does not pass a YAML entry's env_kwargs on to evaluation.
        self.eval_env_kwargs = {**self.env_kwargs, **(self._eval_env_kwargs_args or {})}
        env_id, packages = self.env_name.gym_id, self.args.gym_packages

        def build(**env_kwargs: Any) -> gym.Env:
            for package in ["rl_zoo3.import_envs", *packages]:  # a worker process has yet to register their ids
                importlib.import_module(package)
            return CopyFinalObservation(make_env(env_id, **env_kwargs))

        with replaced(rl_zoo3.exp_manager, "make_vec_env", lambda _, **kwargs: make_vec_env(build, **kwargs)):
            return super().create_envs(n_envs, eval_env, no_log)

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        """Save, and say how to look at the result."""
        super().save_trained_model(model)
        if self.algo == "dreamer":
            print(f"To load the agent: Dreamer.load({f'{self.save_path}/{self.env_name}.zip'!r})")
        if self.tensorboard_log:
            program = (
                "tensorboard" if shutil.which("tensorboard") else str(Path(sys.executable).with_name("tensorboard"))
            )
            print(f"To see the curves: {shlex.join([program, '--logdir', self.tensorboard_log])}")
