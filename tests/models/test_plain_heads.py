"""The heads that cannot learn chance by heart, and how far they are believed."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from benchmarks.known_answers import TASKS
from sb3_dreamer import Dreamer
from sb3_dreamer.models.plain.heads import Blend, Opinions
from tests.helpers import tiny, with_batch
from tests.tasks import AnySpaces


def share_after(rows, truth, noise=0.0):
    """The main head says +1 or -1, the plain one 0, and the outcome is ``truth`` times the first, plus +- ``noise``."""
    main, luck = torch.tensor([[1.0, 1, -1, -1], [1, -1, 1, -1]]).repeat(1, rows // 4)[..., None]
    blend = Blend()
    blend.follow(Opinions(0 * main, main, truth * main + noise * luck), torch.ones(rows, 1), 1, lambda shares: shares)
    return blend.share.item()


@pytest.mark.parametrize(("truth", "share"), [(1, 1), (0.8, 1), (0.65, 0.7), (0.5, 0.4), (0, 0.2), (-1, 0.2)])
def test_the_share_follows_the_best_mix(truth, share):
    assert share_after(40_000, truth, noise=1) == pytest.approx(share, abs=0.01)


def test_the_main_head_is_believed_until_noisy_outcomes_are_enough_to_refute_it():
    assert Blend().share == 1
    assert share_after(40, 0, noise=6) == 1
    assert share_after(40, 0) == share_after(4000, 0, noise=6) == pytest.approx(0.2)


def test_an_outcome_that_is_not_finite_is_no_evidence():
    assert share_after(4, np.inf) == 1


def test_the_last_step_is_both_observations_their_change_and_the_action():
    space = spaces.Dict(numbers=spaces.Box(-9, 9, (2,)), sign=spaces.Discrete(3))
    learner, batch, noise = with_batch(env=AnySpaces(space, spaces.Box(-1, 1, (1,))))
    model = learner.policy.world_model
    model.rssm.change_size.fill_(0.5)
    seen, states, *_ = learner.evaluate(batch, noise).results["world_model"]
    numbers, signs = seen.observation["vector"], states.stochastic[..., -3:]
    parts = numbers[1:], signs[1:], 2 * numbers.diff(dim=0), numbers[:-1], signs[:-1], batch.action[1:]
    parts += (0 * numbers[1:],)  # the flags of jumps
    follows = ~batch.is_first[1:]
    assert_close(model.rssm.last_step(states.features[1:])[follows], torch.cat(parts, -1)[follows])


def test_their_loss_trains_nothing_else():
    learner, batch, noise = with_batch()
    learner.evaluate(batch, noise).losses["plain_heads"].values.sum().backward()
    reached = {name for name, weight in learner.policy.named_parameters() if weight.grad is not None}
    assert {tuple(name.split(".")[1:3]) for name in reached} == {("plain_heads", "reward"), ("plain_heads", "goes_on")}


def test_each_row_is_counted_about_once_and_more_rows_weaken_the_penalty():
    model = tiny(learning_starts=700, compile=False).learn(700)
    heads, rows = model.policy.world_model.plain_heads, model.policy.world_model.new_rows.rows
    model.train(200)
    assert 500 < rows < 800  # the queue's windows skip one row in 7, and others may show it first
    expected = 1.5 / (1.5**2 + rows / 24).sqrt()
    for network in (heads.reward, heads.goes_on):
        assert_close(network[0].shrinkage, expected.expand(network[0].in_features))


def test_other_rewards_void_the_evidence_on_rewards_but_not_on_endings():
    model = tiny().learn(30)
    heads = model.policy.world_model.plain_heads
    for blend in (heads.reward_blend, heads.continue_blend):
        blend.evidence[1] = 100
    model.relabel_rewards(lambda _, actions, __: np.ones(len(actions)))
    assert (heads.reward_blend.share, heads.continue_blend.share) == (1, pytest.approx(0.2))


@pytest.mark.slow
def test_a_bet_looks_bad_in_states_that_were_never_seen():
    env = TASKS["rare-penalty-with-idle-sensors"].make(0)
    # The actions stay random, so that the model alone is on trial.
    model = Dreamer("MlpPolicy", env, seed=0, actor_learning_rate=1e-12).learn(3000)
    starts = [env.reset(seed=seed)[0] for seed in range(100)]
    bets = np.array([model.imagine([start], None, np.full((3, 1), 0.7), seed=0).rewards[..., -1] for start in starts])
    assert np.mean(bets < 1) >= 0.95  # the sure choice pays 1, and the bet -5.5 on average
