"""Entering this package's algorithms in RL Zoo's tables."""

from pathlib import Path
from typing import Any

from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from sb3_dreamer.dreamer import Dreamer
from sb3_dreamer.zoo.baselines.dqn import DQN
from sb3_dreamer.zoo.baselines.redq import REDQ
from sb3_dreamer.zoo.config.files import SHIPPED, ZOOS
from sb3_dreamer.zoo.tuning.search_space import convert_dreamer_params, sample_dreamer_params

_read_hyperparameters = ExperimentManager.read_hyperparameters


def register() -> None:
    """Give RL Zoo ``--algo dreamer`` and ``--algo redq``, with their YAML and search spaces, and DQN's heads.

    Call this before the zoo parses its arguments.
    """
    ALGOS.update(dreamer=Dreamer, dqn=DQN, redq=REDQ)
    HYPERPARAMS_SAMPLER.update(dreamer=sample_dreamer_params, redq=HYPERPARAMS_SAMPLER["sac"])
    HYPERPARAMS_CONVERTER.update(dreamer=convert_dreamer_params, redq=HYPERPARAMS_CONVERTER["sac"])
    ExperimentManager.read_hyperparameters = _read_shipped_hyperparameters  # type: ignore[method-assign]


def _read_shipped_hyperparameters(self: ExperimentManager) -> tuple[dict[str, Any], dict[str, Any]]:
    """The zoo looks for a default config only inside its own package."""
    config = Path(self.config)
    if config.parent == ZOOS and (SHIPPED / config.name).exists():
        self.config = str(SHIPPED / config.name)
    return _read_hyperparameters(self)
