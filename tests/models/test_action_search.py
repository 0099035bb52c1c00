"""The search for better actions that lie far from a continuous actor's own."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch.testing import assert_close

from sb3_dreamer import Dreamer
from sb3_dreamer.maths.records import State
from sb3_dreamer.models import action_search
from tests.helpers import perturb, rows, tiny, with_batch
from tests.tasks import AnySpaces, Echo, Reach

SENSORS, TWO = Box(-1, 1, (3,)), Box(-1, 1, (2,))
MIXED = Dict(gear=Discrete(3), pedals=TWO)


@torch.no_grad()
def believe(search, gains):
    """Have the head predict ``gains`` (C, 11) in every state."""
    gains = torch.as_tensor(gains, dtype=torch.float32).flatten()
    search.mlp[-1].weight.zero_()
    search.mlp[-1].bias.copy_(gains.sign() * ((gains.abs() + 0.25).sqrt() - 0.5))


def with_a_far_prize(monkeypatch, updates):
    """Give a learner whose head expects 9 at the upper bound, and whose dream pays 10 times the action."""
    learner, batch, noise = with_batch(env=Reach())
    search, rssm = learner.policy.action_search, learner.policy.world_model.rssm
    believe(search, [0] * 8 + [9, 0, 0])
    search.updates.fill_(updates)
    last_action = rssm.for_outcomes.start + rssm.latent.size
    monkeypatch.setattr(action_search, "_worth", lambda _, __, features, *___: 10 * features[:, last_action])
    return learner, batch, noise


def search_of(actions):
    return tiny(env=AnySpaces(SENSORS, actions)).policy.action_search


def test_only_the_recipe_searches_and_only_continuous_actions():
    assert (search_of(TWO).size, search_of(MIXED).size, search_of(Discrete(3))) == (2, 2, None)
    assert tiny("dreamer-v3").policy.action_search is None
    large = [tiny(env=AnySpaces(Box(-1, 1, (30,)), Box(-1, 1, (size,)))).policy for size in (1, 2)]
    assert [policy.action_search is not None for policy in large] == [True, False]
    assert tiny(env=Echo(discrete=True), policy_kwargs=dict(actor_search=True)).policy.action_search is None


def test_a_try_varies_one_continuous_action_and_keeps_the_rest():
    mode = [0, 1, 0, 0.95, -0.2]
    tries = search_of(MIXED).tries(torch.tensor([mode]), torch.tensor([[1.0, 0]]))
    values = [0.95, -1, -0.75, -0.5, -0.25, 0, 0.25, 0.5, 0.75, 1, 0.85, 1]
    assert_close(tries[0], torch.tensor([[0, 1, 0, value, -0.2] for value in values]))


@pytest.mark.parametrize(
    ("gains", "nudges", "tried", "gain"),
    [
        (
            [0, 9, -3, -3, -1, 0, 2, 0, 0],
            [0, -1],
            5,
            2 - 0.2,
        ),  # the 9 is within a nudge, and the margin is 0.1 * 18 / 9
        ([0, 9, -3, -3, -1, 0, 2, 0, 0], [1, 0.4], 5, 2 - 0.2 - 1.2),  # 12 nudges up promise 0.1 each
        ([0, 9, -3, -3, -1, 0, 2, 0, 0], [0, 0], 0.5, 0.5),
        ([0, 9, -3, -3, -1, 0, 2, 0, 0], [0, 0], -1, 0),
        ([-0.3, -0.05, 0.2, 0.45, 0.7, 0.95, 1.2, 1.45, 1.7], [-0.4, 0.4], 5, 0),  # a plain slope
        ([-1, 0, -1, -1, -1, -1, 0.1, -10, -1], [0, 0], 5, 0),
    ],
)
def test_only_a_clear_gain_that_no_slope_leads_to_counts(gains, nudges, tried, gain):
    predicted, own = torch.tensor([gains + nudges], dtype=torch.float32), torch.tensor([-0.7])
    target, found = search_of(TWO).best_far(predicted, torch.full((1, 11), float(tried)), own)
    assert found.item() == pytest.approx(gain, abs=1e-5)
    assert not gain or target.item() == pytest.approx(math.atanh(0.98 * 0.5))


@pytest.mark.parametrize(("own", "gain"), [(-0.95, 0.9 - 0.01), (-0.8, 0.9 - 0.01), (-0.7, 0)])
def test_a_close_bound_counts_even_if_a_slope_leads_to_it(own, gain):
    predicted = torch.tensor([[0.9, *[0] * 8, 4, 0]])
    target, found = search_of(TWO).best_far(predicted, predicted, torch.tensor([own]))
    assert found.item() == pytest.approx(gain, abs=1e-5)
    assert not gain or target.item() == pytest.approx(math.atanh(-0.98))


@pytest.mark.parametrize("convention", ["future", "arrival"])
def test_the_head_is_scored_on_what_one_step_at_each_level_gains(convention):
    learner, batch, noise = with_batch(env=Reach(), value_convention=convention)
    policy, settings = learner.policy, learner.settings
    model, agent = policy.world_model, policy.actor_critic
    perturb(policy)
    believe(policy.action_search, predicted := torch.arange(11) / 100)
    evaluation = learner.evaluate(batch, noise)
    rollout = evaluation.results["behavior"].rollout

    def worth(start, action):
        state = State(*rollout.features[0, start, None].tensor_split([model.rssm.recurrent_size], -1))
        after = model.imagine_step(state, torch.tensor([[action]]), noise["search"].prior[start, None]).features
        (reward, discount), value = model.outcomes(after, settings.world_model), agent.value(after, settings.behavior)
        return (reward + discount * value if convention == "future" else value).item()

    for start, error in enumerate(evaluation.losses["search"].values):
        mode = rollout.actor_output[0, start, 0].tanh().item()
        gains = [worth(start, level / 4) - worth(start, mode) for level in range(-4, 5)]
        gains += [4 * (worth(start, min(max(mode + nudge, -1), 1)) - worth(start, mode)) for nudge in (-0.1, 0.1)]
        expected = (torch.tensor(gains) - predicted).square() / (1 + 4 * predicted)  # the square of the head's slope
        assert error.item() == pytest.approx(expected.mean().item(), rel=1e-3)


@pytest.mark.parametrize(("updates", "trust"), [(0, 0), (200, 0), (300, 0.5), (5000, 1)])
def test_a_saturated_actor_is_pulled_in_full_once_the_critic_is_grown(monkeypatch, updates, trust):
    learner, batch, noise = with_a_far_prize(monkeypatch, updates)
    agent = learner.policy.actor_critic
    agent.return_range[1] = 4
    agent.actor[-1].bias.data[0] = -20
    loss = learner.evaluate(batch, noise).losses["search_pull"]
    loss.values.mean().backward()
    assert_close(agent.actor[-1].bias.grad, torch.tensor([-trust * (9 - 0.1) / 4, 0]))
    trained = [name for name, weight in learner.policy.named_parameters() if weight.grad is not None]
    assert all(name.startswith("actor_critic.actor.") for name in trained)


def test_nothing_pulls_while_the_actor_seeks_novelty(monkeypatch):
    learner, batch, noise = with_a_far_prize(monkeypatch, 1000)
    assert learner.evaluate(batch, noise).losses["search_pull"].values.all()
    learner.policy.world_model.preprocessor.rewards.effort_verdict.fill_(1)
    assert not learner.evaluate(batch, noise).losses["search_pull"].values.any()


@pytest.mark.parametrize(("gain", "updates", "share"), [(5, 0, 0.1), (-2, 3000, 0.1), (-8, 0, 0.025), (0, 6000, 0.05)])
def test_probes_are_rarer_where_they_cost_much_and_as_training_goes_on(gain, updates, share):
    policy = tiny(env=AnySpaces(SENSORS, MIXED)).policy
    believe(policy.action_search, np.full((2, 11), gain))
    policy.action_search.updates.fill_(updates)
    state, action = policy.empty_memory(20_000)
    probed = policy.action_search.probed(state, action, np.random.default_rng(0))
    assert not action.any()
    assert not probed[:, :3].any()
    assert (probed != 0).sum(1).max() == 1
    assert (probed[:, 3:] != 0).float().mean(0).tolist() == pytest.approx([share / 2] * 2, rel=0.15)
    assert (probed.min(), probed.max()) == (-1, 1)


@pytest.mark.parametrize("searches", [False, True])
def test_collection_probes_and_predict_does_not(searches):
    model = tiny(env=Reach(), learning_starts=0, train_ratio=0, policy_kwargs=dict(actor_search=searches))
    model.policy.actor_critic.actor[-1].bias.data[:] = -20  # the lower bound, with the least noise
    stored = rows(model.learn(300))
    assert (stored["action"] > 0).any() == searches
    assert model.predict(np.ones((300, 1), np.float32))[0].max() < 0


def test_the_head_and_its_count_of_updates_are_saved(tmp_path):
    model = tiny().learn(30)
    model.save(tmp_path / "agent")
    loaded = Dreamer.load(tmp_path / "agent").policy.action_search
    assert loaded.updates == model.optimizers.updates > 0
    assert_close(loaded.state_dict(), model.policy.action_search.state_dict())
