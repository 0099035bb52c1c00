"""The actor's distribution for actions that have both discrete and continuous parts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sb3_dreamer.maths.action_distributions import ActionDistribution, Categorical


class Mixed(ActionDistribution):
    """Two independent distributions. Outputs, noise and draws hold the discrete one's numbers first.

    Only the continuous part of a draw has a gradient. The discrete one always learns by REINFORCE.
    """

    def __init__(self, discrete: Categorical, continuous: ActionDistribution) -> None:
        super().__init__(discrete.input_size + continuous.input_size, discrete.noise_size + continuous.noise_size)
        self.discrete, self.continuous = discrete, continuous

    def noise(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        return torch.cat([part.noise(shape, device, generator) for part in (self.discrete, self.continuous)], -1)

    def noise_from_normal(self, normal: Tensor) -> Tensor:
        discrete, continuous = self._split_noise(normal)
        return torch.cat([self.discrete.noise_from_normal(discrete), self.continuous.noise_from_normal(continuous)], -1)

    def random_action(self, uniform: Tensor) -> Tensor:
        discrete, continuous = self._split_noise(uniform)
        return torch.cat([self.discrete.random_action(discrete), self.continuous.random_action(continuous)], -1)

    def restricted(self, output: Tensor, legality: Tensor) -> Tensor:
        discrete, continuous = self._split(output)
        return torch.cat([self.discrete.restricted(discrete, legality), continuous], -1)

    def draw(self, output: Tensor, noise: Tensor | None) -> Tensor:
        (discrete, continuous), noises = (
            self._split(output),
            (None, None) if noise is None else self._split_noise(noise),
        )
        draws = self.discrete.draw(discrete.detach(), noises[0]), self.continuous.draw(continuous, noises[1])
        return torch.cat(draws, -1)

    def action(self, draw: Tensor) -> Tensor:
        discrete, continuous = self._split(draw)
        return torch.cat([discrete, self.continuous.action(continuous)], -1)

    def log_prob(self, output: Tensor, draw: Tensor) -> Tensor:
        return torch.add(*[part.log_prob(*pieces) for part, pieces in self._by_part(output, draw)])

    def discrete_log_prob(self, output: Tensor, draw: Tensor) -> Tensor:
        """Score the part of a draw that has no gradient, giving (...)."""
        return self.discrete.log_prob(self._split(output)[0], self._split(draw)[0])

    def entropy(self, output: Tensor, draw: Tensor) -> Tensor:
        return torch.add(*[part.entropy(*pieces) for part, pieces in self._by_part(output, draw)])

    def saturation(self, output: Tensor) -> Tensor:
        return torch.add(*[part.saturation(*pieces) for part, pieces in self._by_part(output)])

    def _split(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.tensor_split([self.discrete.input_size], -1)

    def _split_noise(self, noise: Tensor) -> tuple[Tensor, ...]:
        return noise.tensor_split([self.discrete.noise_size], -1)

    def _by_part(self, *values: Tensor) -> Iterator[tuple[ActionDistribution, list[Tensor]]]:
        pieces = [self._split(each) for each in values]
        for index, part in enumerate((self.discrete, self.continuous)):
            yield part, [each[index] for each in pieces]
