import dataclasses
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from tests.helpers import VERSIONS, perturb, with_batch
from tests.tasks import AnySpaces, Echo


def evaluate(learner, batch, noise, **changes):
    settings = learner.settings._replace(world_model=dataclasses.replace(learner.settings.world_model, **changes))
    found = learner.objective.evaluate(batch, {"world_model": noise["world_model"]}, settings, learner.stopwatch)
    return found.total, found.results["world_model"].states, found.metrics


@torch.no_grad()
def set_output(layer, bias):
    layer.weight.zero_()
    layer.bias.copy_(torch.as_tensor(bias))


@pytest.mark.parametrize(("preset", "factor"), [("dreamer-v1", 0.5), ("dreamer-v2", 0.5), ("dreamer-v3", 1.0)])
def test_reconstruction_is_summed_over_pixels_and_entries(preset, factor):
    space = spaces.Dict(
        image=spaces.Box(0, 255, (3, 16, 16), np.uint8), vector=spaces.Box(-9, 9, (5,)), sign=spaces.Discrete(4)
    )
    learner, batch, noise = with_batch(preset, AnySpaces(space, spaces.Discrete(2)))
    with torch.no_grad():
        for parameter in learner.policy.world_model.decoder.parameters():
            parameter.zero_()  # predicts mid-grey, 0 and equal odds
    batch.observation["image0"].fill_(255)
    batch.observation["vector"].fill_(math.e**2 - 1)
    error = 2 if preset == "dreamer-v3" else math.e**2 - 1
    total, _, _ = evaluate(learner, batch, noise, reward_coef=0, continue_coef=0, kl_prior_coef=0, kl_posterior_coef=0)
    assert total.item() == pytest.approx(factor * (3 * 16 * 16 * 0.25 + 5 * error**2 + math.log(4)), rel=1e-5)


@pytest.mark.parametrize("per_step", [False, True])
def test_free_nats_floor_the_summed_kl_at_each_step_or_on_the_mean(per_step):
    learner, batch, noise = with_batch("dreamer-v3", replay_buffer_kwargs={"store_latents": False})
    model, rssm = learner.policy.world_model, learner.policy.world_model.rssm
    states, embedding = evaluate(learner, batch, noise)[1], model.encoder(model.preprocessor(batch.observation))
    q = rssm.latent.parameters(
        rssm.posterior_net(rssm.from_recurrent(states.recurrent) + rssm.from_embedding(embedding))
    )
    kl = (q * (q / rssm.prior(states.recurrent)).log()).sum((-2, -1)).detach().numpy()
    for floor in (kl.mean() - 0.01, kl.mean() + 0.01):
        metrics = evaluate(learner, batch, noise, free_nats=floor, free_nats_per_step=per_step)[2]
        expected = np.maximum(kl, floor).mean() if per_step else max(kl.mean(), floor)
        assert [metrics[f"kl_{side}_loss"].item() for side in ("prior", "posterior")] == pytest.approx([expected] * 2)
    assert np.maximum(kl, kl.mean()).mean() > kl.mean() + 0.02


def test_each_kl_weight_trains_its_own_side():
    learner, batch, noise = with_batch("dreamer-v2", free_nats=0, reconstruction_coef=0, reward_coef=0, continue_coef=0)
    rssm, first_row = learner.policy.world_model.rssm, slice(0, 1)
    # In later rows, the prior's loss reaches earlier posteriors through the recurrent state, as it should.
    batch = batch._replace(
        observation={"vector": batch.observation["vector"][first_row]},
        **{
            name: getattr(batch, name)[first_row] for name in ("action", "reward", "is_first", "is_last", "is_terminal")
        },
    )
    noise = {"world_model": noise["world_model"][first_row]}
    layers = [rssm.prior_net[-1].weight, rssm.posterior_net[-1].weight, rssm.cell.gates.weight]

    def moved(**weights):
        return [bool(g.any()) for g in torch.autograd.grad(evaluate(learner, batch, noise, **weights)[0], layers)]

    assert moved(kl_prior_coef=1, kl_posterior_coef=0) == [True, False, True]
    assert moved(kl_prior_coef=0, kl_posterior_coef=1) == [False, True, True]
    assert moved(free_nats=1e6) == [False, False, False]


@pytest.mark.parametrize("inside", [True, False])
def test_a_perfect_continue_head_discounts_by_gamma_exactly_once(inside):
    learner, batch, noise = with_batch(env=Echo(lengths=[1000]), gamma=0.9, discount_in_continue=inside)
    layer = learner.policy.world_model.continue_head[-1]
    set_output(layer, math.log(0.9 / 0.1) if inside else 30.0)
    _, states, metrics = evaluate(learner, batch, noise)
    assert torch.autograd.grad(metrics["continue_loss"], layer.bias)[0].item() == pytest.approx(0, abs=1e-6)
    assert_close(
        learner.policy.world_model.outcomes(states.features, learner.settings.world_model)[1], torch.full((6, 4), 0.9)
    )


def test_only_terminations_enter_the_continue_target():
    learner, batch, noise = with_batch(env=Echo(lengths=[2]), gamma=0.9, discount_in_continue=True, fit_first_rows=True)
    set_output(learner.policy.world_model.continue_head[-1], 1.0)
    assert 0 < batch.is_terminal.sum() < batch.is_last.sum()
    target = 0.9 * (1 - batch.is_terminal.float().mean().item())
    assert evaluate(learner, batch, noise)[2]["continue_loss"].item() == pytest.approx(math.log(1 + math.e) - target)


@pytest.mark.parametrize("transform", ["none", "tanh"])
def test_the_reward_head_predicts_the_reward_of_its_own_row(transform):
    learner, batch, noise = with_batch("dreamer-v1", reward_transform=transform)
    _, states, metrics = evaluate(learner, batch, noise)
    target = batch.reward.tanh() if transform == "tanh" else batch.reward
    assert_close(
        metrics["reward_loss"],
        0.5 * (learner.policy.world_model.reward_head.predict(states.features) - target).square().mean(),
    )


@pytest.mark.parametrize("preset", [*VERSIONS, "MlpPolicy"])
def test_acting_step_by_step_gives_the_states_of_the_training_scan(preset):
    learner, batch, noise = with_batch(preset, Echo(lengths=[3]))
    model = learner.policy.world_model
    perturb(model)
    states = evaluate(learner, batch, noise)[1]
    state = model.rssm.initial(4, "cpu") if batch.context is None else model.rssm.unpack(batch.context)
    for t in range(6):
        observation = {"vector": batch.observation["vector"][t]}
        state = model.observe(state, batch.action[t], observation, batch.is_first[t], noise["world_model"][t])
        assert_close(state.features, states.features[t], atol=1e-4, rtol=1e-4)


def test_a_sequence_starts_from_its_stored_context_unless_an_episode_begins():
    learner, batch, noise = with_batch("dreamer-v3")
    batch.is_first[0] = torch.tensor([False, False, True, True])
    with_context = evaluate(learner, batch, noise)[1].recurrent[0]
    without = evaluate(learner, batch._replace(context=torch.ones_like(batch.context)), noise)[1].recurrent[0]
    assert (with_context != without).any(-1).tolist() == [True, True, False, False]


def test_the_reward_head_reads_the_sensors_that_the_action_was_chosen_on():
    learner, batch, noise = with_batch(env=AnySpaces(*[spaces.Box(-1, 1, (2,))] * 2))
    read = []
    learner.policy.world_model.reward_head.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    sensors = learner.evaluate(batch, noise).results["world_model"].batch.observation["vector"]
    follows = ~batch.is_first[1:]
    assert_close(read[0][1:, :, -2:][follows], sensors[:-1][follows])
