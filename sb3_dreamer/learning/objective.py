"""The one place where losses are weighted and summed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sb3_dreamer.config.settings import Settings
from sb3_dreamer.learning.components import Component, Forward, Trained
from sb3_dreamer.maths.records import Batch, Losses, Metrics
from sb3_dreamer.runtime.stopwatch import Stopwatch

Noise = dict[str, Any]
"""All the randomness of one update, by component. Its keys are the components that take part."""


class Evaluation(NamedTuple):
    """The objective on one batch."""

    total: Tensor
    losses: Losses
    metrics: Metrics  # single numbers, with each loss's mean as ``<name>_loss``
    results: dict[str, Any]  # by component


class Objective:
    """The sum of its components' losses.

    :param pool: Joins all ranks' shares of a tensor
    """

    def __init__(self, components: dict[str, Component], pool: Callable[[Tensor], Tensor]) -> None:
        self.components, self._pool = components, pool

    @property
    def trains(self) -> dict[str, Trained]:
        """All parameters that learn, by the name of their optimiser."""
        return {name: each for component in self.components.values() for name, each in component.trains.items()}

    def noise(self, batch: Batch, settings: Settings, generator: torch.Generator | None, explores: bool) -> Noise:
        """Choose the components of the next update, and draw their noise."""
        active = {name: each for name, each in self.components.items() if each.is_active(settings, explores)}
        return {name: component.noise(batch, settings, generator) for name, component in active.items()}

    def evaluate(self, batch: Batch, noise: Noise, settings: Settings, stopwatch: Stopwatch) -> Evaluation:
        """Compute every loss. This changes nothing."""
        forward, subtotals = Forward(batch, settings, self._pool), {}
        losses: Losses = {}
        metrics: Metrics = {}
        for name, its_noise in noise.items():
            with stopwatch.phase(name):
                terms = self.components[name].terms(forward, its_noise)
            means = {f"{key}_loss": loss.values.mean() for key, loss in terms.losses.items()}
            weighted = [loss.weight * mean for loss, mean in zip(terms.losses.values(), means.values(), strict=True)]
            forward.results[name] = terms.result
            if weighted:
                subtotals[name] = torch.stack(weighted).sum()
            losses |= terms.losses
            metrics |= means | {key: values.mean() for key, values in terms.metrics.items()}
        metrics["world_model_loss"] = subtotals["world_model"]
        return Evaluation(torch.stack(list(subtotals.values())).sum(), losses, metrics, forward.results)

    @torch.no_grad()
    def after_step(self, evaluation: Evaluation, settings: Settings) -> None:
        """Let the components that took part move their running statistics and slow copies."""
        for name, result in evaluation.results.items():
            self.components[name].after_step(result, settings)
