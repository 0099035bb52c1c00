"""The part of the reward that is the rise of a potential."""

import pytest
import torch
from gymnasium.spaces import Box
from torch.nn.functional import huber_loss
from torch.testing import assert_close

from tests.helpers import perturb, tiny, with_batch
from tests.tasks import AnySpaces, Reach


def test_the_readings_are_those_of_this_row_and_the_one_before():
    learner, batch, noise = with_batch(env=Reach())
    rssm = learner.policy.world_model.rssm
    rssm.change_size.fill_(0.5)
    seen, states, *_ = learner.evaluate(batch, noise).results["world_model"]
    before, after = rssm.readings(states.features[1:])
    sensors = seen.observation["vector"]
    assert_close(after, sensors[1:])
    assert_close(before, after.where(batch.is_first[1:, :, None], sensors[:-1]))


def test_a_loop_earns_nothing_from_it_whatever_its_weights():
    model = tiny(env=Reach(), policy_kwargs=dict(plain_heads=False, terminal_rewards=False, head_output_scale=0))
    world = model.policy.world_model
    perturb(world.progress, 0.5)
    state, rewards = world.rssm.initial(1, "cpu"), []
    for place in (0.3, 0.9, -0.4, 0.1, 0.3):
        observation = {"vector": torch.tensor([[place]])}
        state = world.observe(state, torch.zeros(1, 1), observation, torch.tensor([False]), None)
        rewards.append(world.outcomes(state.features, model._trainer.settings.world_model)[0].item())
    assert min(map(abs, rewards[1:])) > 0.01
    assert sum(rewards) == pytest.approx(0, abs=1e-3)


def test_it_learns_from_the_steps_that_go_on_and_not_from_endings():
    learner, batch, noise = with_batch(env=AnySpaces(*[Box(-1, 1, (2,))] * 2))
    errors = learner.evaluate(batch, noise).losses["reward"].values
    weight, goes_on = learner.policy.world_model.progress.potential[-1].weight, ~batch.is_terminal
    assert batch.is_terminal.any()
    slopes = [torch.autograd.grad(errors[rows].sum(), weight, retain_graph=True)[0] for rows in (goes_on, ~goes_on)]
    assert [slope.any() for slope in slopes] == [True, False]


def test_training_scores_the_reward_that_dreams_are_paid():
    networks = dict(plain_heads=True, terminal_rewards=False, reward_head="gaussian")
    learner, batch, noise = with_batch(env=Reach(), policy_kwargs=networks)
    world = learner.policy.world_model
    perturb(world.progress, 0.3)
    evaluation = learner.evaluate(batch, noise)
    seen, states, (on_rewards, _), *_ = evaluation.results["world_model"]
    paid = world.outcomes(states.features, learner.settings.world_model)[0]
    assert_close(on_rewards.main, paid)
    expected = 0.5 * (paid - seen.reward).square() + huber_loss(paid, seen.reward, reduction="none", delta=0.25)
    assert_close(evaluation.losses["reward"].values, expected * ~batch.is_first)


@pytest.mark.parametrize("runs_away", [False, True])
def test_it_pays_nothing_once_costs_run_away(runs_away):
    model = tiny(env=Reach(), policy_kwargs=dict(plain_heads=False, head_output_scale=0))
    world = model.policy.world_model
    perturb(world.progress, 0.5)
    world.preprocessor.rewards.runs_away.fill_(runs_away)
    paid = world.outcomes(torch.randn(5, world.rssm.feature_size), model._trainer.settings.world_model)[0]
    assert paid.any() != runs_away
