import itertools

import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_dreamer import DreamerError
from sb3_dreamer.zoo import REDQ
from tests.tasks import Reach


def redq(env=None, **changes):
    settings = dict(learning_starts=8, batch_size=4, policy_kwargs=dict(net_arch=[8]), seed=0, device="cpu")
    return REDQ("MlpPolicy", env or Reach(), **settings | changes)


def with_constant_critics(model):
    """Make critic i, and its target, say i everywhere."""
    for critics in (model.critic, model.critic_target):
        for index, network in enumerate(critics.q_networks):
            torch.nn.init.zeros_(network[-1].weight)
            torch.nn.init.constant_(network[-1].bias, index)
    return model, model.replay_buffer.sample(4)


def test_ten_critics_get_twenty_updates_for_each_step_and_the_actor_one():
    model = redq(make_vec_env(Reach, 2)).learn(12)
    steps = [next(iter(part.optimizer.state.values()))["step"] for part in (model.critic, model.actor)]
    assert (model.critic.n_critics, steps) == (10, [4 * 20, 4])


def test_the_target_is_the_minimum_of_two_critics_drawn_at_random():
    model, batch = with_constant_critics(redq(gamma=0.5).learn(8))
    batch = batch._replace(rewards=torch.ones(4, 1), dones=torch.tensor([[0.0], [0], [0], [1]]))
    targets = torch.cat([model._target(batch, torch.tensor(0.0)) for _ in range(1500)], 1)
    assert targets[3].unique().tolist() == [1]
    values = (targets[0] - 1) / 0.5
    assert values.unique().tolist() == list(range(9))
    pairs = [min(pair) for pair in itertools.combinations(range(10), 2)]
    assert values.mean().item() == pytest.approx(sum(pairs) / len(pairs), abs=0.25)  # four standard errors


def test_the_actor_maximises_the_mean_of_all_critics():
    model, batch = with_constant_critics(redq().learn(8))
    assert model._update_actor(batch, torch.tensor(0.0)).item() == pytest.approx(-4.5)


def test_it_learns_and_loads(tmp_path):
    changes = dict(policy_kwargs=dict(net_arch=[32, 32], n_critics=3), critic_updates=4, learning_rate=3e-3)
    redq(learning_starts=100, batch_size=64, ent_coef=0.02, gamma=0.8, tau=0.05, **changes).learn(300).save(
        tmp_path / "a"
    )
    model = REDQ.load(tmp_path / "a")
    assert (model.critic_updates, model.critic.n_critics) == (4, 3)
    assert evaluate_policy(model, Monitor(Reach()))[0] > 5  # of 6.5; standing still earns 0


def test_more_target_critics_than_critics_are_refused():
    with pytest.raises(DreamerError, match=r"n_target_critics .* at most 10"):
        redq(n_target_critics=11)
