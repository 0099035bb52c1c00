"""DQN with noisy and dueling heads."""

import inspect
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import Tensor, nn


class DQN(stable_baselines3.DQN):
    """SB3's DQN, with two more ``policy_kwargs``: ``noisy`` and ``dueling``. Without them it is SB3's own."""

    def _setup_model(self) -> None:
        if {"noisy", "dueling"} & set(self.policy_kwargs) and not issubclass(self.policy_class, HeadsPolicy):
            extractor = inspect.signature(self.policy_class).parameters["features_extractor_class"].default
            self.policy_kwargs = {"features_extractor_class": extractor, **self.policy_kwargs}
            self.policy_class = HeadsPolicy
        super()._setup_model()


class HeadsPolicy(DQNPolicy):
    """A DQN policy whose last layer may be noisy, dueling or both. Saved agents name this class, so it cannot move."""

    def __init__(self, *arguments: Any, noisy: bool = False, dueling: bool = False, **options: Any) -> None:
        self.noisy, self.dueling = noisy, dueling
        super().__init__(*arguments, **options)

    def make_q_net(self) -> QNetwork:
        """Replace the last layer of SB3's network."""
        network, layer = super().make_q_net(), NoisyLinear if self.noisy else nn.Linear
        last: Any = network.q_net[-1]
        sizes = last.in_features, last.out_features
        network.q_net[-1] = Dueling(layer, *sizes) if self.dueling else layer(*sizes)
        return network.to(self.device)

    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> Tensor:
        layers = [layer for layer in self.q_net.modules() if isinstance(layer, NoisyLinear)]
        for layer in layers:
            layer.is_noisy = not deterministic
        try:
            return super()._predict(obs, deterministic)
        finally:
            for layer in layers:
                layer.is_noisy = True

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"noisy": self.noisy, "dueling": self.dueling}


class Dueling(nn.Module):
    """Q = V + A - mean(A) (Wang et al. 2016, https://arxiv.org/abs/1511.06581)."""

    def __init__(self, layer: type[nn.Linear], features: int, actions: int) -> None:
        super().__init__()
        self.value, self.advantage = layer(features, 1), layer(features, actions)

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, features) to (B, actions)."""
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(-1, keepdim=True)


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise of a learnt size (Fortunato et al. 2018, https://arxiv.org/abs/1706.10295).

    Each row of a batch draws its own, so that several envs explore apart.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.weight_std = nn.Parameter(torch.full_like(self.weight, 0.5 / in_features**0.5))
        self.bias_std = nn.Parameter(torch.full_like(self.bias, 0.5 / in_features**0.5))
        self.is_noisy = True

    def forward(self, input: Tensor) -> Tensor:
        """Map (B, in) to (B, out)."""
        mean = super().forward(input)
        if not self.is_noisy:
            return mean
        before, after = (noise.sign() * noise.abs().sqrt() for noise in map(torch.randn_like, (input, mean)))
        return mean + after * nn.functional.linear(input * before, self.weight_std, self.bias_std)
