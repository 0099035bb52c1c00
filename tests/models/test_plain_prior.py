"""The second opinion on the next state."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from sb3_dreamer import Dreamer
from sb3_dreamer.maths.mixture import Mixture
from sb3_dreamer.maths.records import Asked
from tests.helpers import perturb, tiny, with_batch
from tests.tasks import AnySpaces

BOX = spaces.Box(-1, 1, (2,))
MIXED = spaces.Dict(numbers=BOX, sign=spaces.Discrete(3))


class Echoing(gym.Env):
    """Shows a new random number, and the one from three steps before."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.numbers = [0.0] * 3
        return self.step(0)[0], {}

    def step(self, action):
        self.numbers.append(self.np_random.normal())
        return np.float32([self.numbers[-1], self.numbers[-4]]), 0.0, False, len(self.numbers) == 54, {}


def test_its_loss_trains_nothing_else():
    learner, batch, noise = with_batch()
    learner.evaluate(batch, noise).losses["plain_prior"].values.sum().backward()
    reached = {name.split(".")[1] for name, weight in learner.policy.named_parameters() if weight.grad is not None}
    assert reached == {"plain_prior"}


def test_only_the_variables_in_which_it_leads_are_dreamt_without_memory():
    model = tiny(env=AnySpaces(BOX, BOX)).policy.world_model
    perturb(model)
    state, action = model.rssm.initial(1, "cpu"), torch.zeros(1, 2)
    model.plain_prior.lead[:2] = torch.tensor([-1.0, 1.0])
    one, other = (
        model.imagine_step(state._replace(recurrent=state.recurrent + shift), action, None).stochastic[0, :2]
        for shift in (0, 1)
    )
    assert (one == other).tolist() == [False, True]


@pytest.mark.parametrize("lead", [-1.0, 1.0])
def test_training_leaves_it_out_only_where_that_changes_no_dream(lead):
    learner, batch, _ = with_batch()
    learner.policy.world_model.plain_prior.lead[0] = lead
    noise = learner.draw_noise(batch, None)
    without, asked = (
        learner.evaluate(batch, noise | {"behavior": noise["behavior"]._replace(asked=Asked(plain_prior=asks))}).total
        for asks in (False, True)
    )
    assert noise["behavior"].asked.plain_prior == (without != asked) == (lead > 0)


def test_a_lead_is_the_saving_in_squared_error_and_a_variables_classes_share_theirs():
    world = tiny(env=AnySpaces(MIXED, BOX)).policy.world_model
    numbers = world.rssm.latent.numbers

    def predicting(means, chances):
        """Two components, 1 to 3, with a mean of ``means`` units of 0.5."""
        offsets = torch.tensor([[3.0], [-1.0]]) + torch.tensor([*means, *[0.0] * (numbers - 2)])
        logits = torch.tensor(chances).log()[None, :, None].expand(2, 3, 1)
        ones = torch.ones(numbers)
        return Mixture(torch.tensor([0.25, 0.75]).log(), offsets, ones, 0 * ones, ones / 2, (logits,))

    outcome = torch.tensor([0.5, 0.0, *[0.0] * (numbers - 2), 1.0, 0.0, 0.0])
    leads = world.plain_prior.leads(predicting([1, 9], [0.5, 0.25, 0.25]), predicting([0, 0], [0.2, 0.8, 0]), outcome)
    assert_close(leads, torch.tensor([1, -4, *[0] * (numbers - 2), *[1.28 - 0.375] * 3]))


def test_only_new_rows_that_follow_a_step_are_evidence_and_a_tie_goes_to_the_main_prior():
    learner, batch, _ = with_batch()
    prior, nowhere = learner.policy.world_model.plain_prior, torch.zeros_like(batch.is_first)
    is_new, is_first, leads = nowhere.clone(), nowhere.clone(), torch.full((5, 4, len(prior.lead)), -3.0)
    is_new[2, :2], is_first[2, 1], leads[1, 0, :2] = True, True, torch.tensor([0.1, 0.0])
    new_rows = learner.policy.world_model.new_rows
    for update in range(1, 52):
        prior.follow(leads, new_rows.count(batch._replace(is_new=is_new, is_first=is_first), lambda x: x), lambda x: x)
        assert prior.lead.any() == (update > 50)
    assert prior.lead[:3].tolist() == pytest.approx([0.098, -0.002, -3.002])


@pytest.mark.slow
def test_noise_is_dreamt_as_noise_and_what_memory_explains_is_still_foreseen():
    env = Echoing()
    model = Dreamer("MlpPolicy", env, seed=0).learn(3000)
    seen = np.array([[env.reset(seed=seed)[0], *(env.step(0)[0] for _ in range(10))] for seed in range(300)])
    actions = np.zeros((300, 10), int)
    first, second = (
        model.imagine(seen[:, :-1], actions[:, 1:], actions[:, :1], deterministic=False, seed=seed).observations[:, 0]
        for seed in (0, 1)
    )
    # Two dreams from one context differ as two real draws would, and agree on the echo.
    assert (first - second)[:, 0].std() == pytest.approx(2**0.5, rel=0.12)
    assert (first - seen[:, -1])[:, 1].std() < 0.3
