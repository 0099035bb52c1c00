import numpy as np
import pytest
import stable_baselines3
import torch
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_dreamer.zoo import DQN
from sb3_dreamer.zoo.baselines.dqn import Dueling, NoisyLinear
from tests.zoo.commands import dry_run, run


def test_a_dueling_head_adds_the_value_to_centred_advantages():
    head = Dueling(nn.Linear, 1, 3)
    head.value.bias.data, head.advantage.bias.data = torch.tensor([10.0]), torch.tensor([1.0, 2.0, 6.0])
    assert head(torch.zeros(1, 1)).tolist() == [[8, 9, 13]]


def test_a_noisy_layer_has_the_papers_variance():
    layer, inputs = NoisyLinear(4, 1), torch.ones(100_000, 4)
    spread = (2 / np.pi) ** 0.5  # the variance of sign(x) sqrt(|x|), for a standard normal x
    outputs = layer(inputs)
    assert outputs.var().item() == pytest.approx(0.25**2 * spread * (4 * spread + 1), rel=0.03)
    assert outputs.mean().item() == pytest.approx((layer.weight.sum() + layer.bias).item(), abs=0.01)


def test_the_noise_alone_explores_and_is_off_for_deterministic_actions():
    settings = dict(exploration_initial_eps=0, exploration_final_eps=0, learning_starts=0, learning_rate=3e-3, seed=0)
    model = DQN("MlpPolicy", "tests.zoo.tasks:Quitter-v0", policy_kwargs=dict(noisy=True, dueling=True), **settings)
    observations = np.zeros((200, 1), np.float32)
    assert [len(set(model.predict(observations, deterministic=mode)[0])) for mode in (False, True)] == [2, 1]
    model.target_update_interval = 20
    model.learn(600)
    assert model.q_net(torch.zeros(100, 1)).mean(0).tolist() == pytest.approx([-2, -1], abs=0.25)


def test_the_heads_and_an_extractors_import_path_come_from_the_command_line():
    extractor = "stable_baselines3.common.torch_layers.FlattenExtractor"
    flags = f"--algo dqn -params 'policy_kwargs:{{dueling: yes, noisy: yes, features_extractor_class: {extractor}}}'"
    assert dry_run(flags)["policy_kwargs"]["features_extractor_class"] == extractor
    run(f"train -n 8 {flags} learning_starts:4 train_freq:4 gradient_steps:1")
    head = stable_baselines3.DQN.load("logs/dqn/CartPole-v1_1/CartPole-v1.zip").q_net.q_net[-1]
    assert (type(head), type(head.value)) == (Dueling, NoisyLinear)
    assert type(DQN("MlpPolicy", "CartPole-v1", buffer_size=1).policy) is DQNPolicy
