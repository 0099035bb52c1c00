"""What a study of Dreamer searches: how the networks train, at a given size and ``train_ratio``."""

from collections.abc import Mapping
from typing import Any

import optuna
from optuna.distributions import FloatDistribution, IntDistribution

# The ranges hold the values of every preset, bar V1's ent_coef of 0. A name that begins so is searched as 1 - value.
_COMPLEMENT = "one_minus_"
_SPACE: dict[str, FloatDistribution | IntDistribution] = {
    "learning_rate": FloatDistribution(3e-5, 3e-3, log=True),
    "actor_learning_rate": FloatDistribution(3e-5, 3e-3, log=True),
    "critic_learning_rate": FloatDistribution(3e-5, 3e-3, log=True),
    "one_minus_gamma": FloatDistribution(0.002, 0.05, log=True),
    "one_minus_gae_lambda": FloatDistribution(0.01, 0.2, log=True),
    "horizon": IntDistribution(5, 20),
    "ent_coef": FloatDistribution(1e-5, 1e-2, log=True),
    "reward_coef": FloatDistribution(1, 1000, log=True),
    "kl_posterior_coef": FloatDistribution(0.03, 1, log=True),
}


def sample_dreamer_params(
    trial: optuna.Trial, n_actions: int = 0, n_envs: int = 1, additional_args: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Suggest keyword arguments for ``Dreamer``. The signature is that of RL Zoo's samplers.

    :param trial: The Optuna trial
    :param n_actions: Not used
    :param n_envs: Not used
    :param additional_args: Its ``"pinned"`` may list settings to leave out of the search
    :return: The settings
    """
    pinned = (additional_args or {}).get("pinned", ())
    params: dict[str, float] = {}
    for name, span in _SPACE.items():
        if name.removeprefix(_COMPLEMENT) in pinned:
            continue
        if isinstance(span, IntDistribution):
            params[name] = trial.suggest_int(name, span.low, span.high)
        else:
            params[name] = trial.suggest_float(name, span.low, span.high, log=span.log)
    return convert_dreamer_params(params)


def convert_dreamer_params(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """Turn a trial's parameters into keyword arguments."""
    return {name.removeprefix(_COMPLEMENT): _flipped(name, value) for name, value in sampled_params.items()}


def params_within_space(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turn settings into a trial's parameters, leaving out those that the search could not have chosen."""
    values = {name: settings.get(name.removeprefix(_COMPLEMENT)) for name in _SPACE}
    params = {name: _flipped(name, value) for name, value in values.items() if isinstance(value, int | float)}
    return {name: value for name, value in params.items() if _SPACE[name].low <= value <= _SPACE[name].high}


def _flipped(name: str, value: Any) -> Any:
    return round(1 - value, 12) if name.startswith(_COMPLEMENT) else value
