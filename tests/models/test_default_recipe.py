"""The parts that set the default apart from the published presets."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch.testing import assert_close

from sb3_dreamer import Dreamer
from sb3_dreamer.config.resolve import resolve_architecture
from sb3_dreamer.maths.mixture import Mixture, MixtureLatent
from sb3_dreamer.maths.records import State
from sb3_dreamer.models.heads import SCALAR_HEADS
from tests.helpers import perturb, rows, tiny, with_batch
from tests.tasks import AnySpaces, Echo


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_the_critic_rests_at_the_mean_of_a_rare_penalty(scale):
    architecture = resolve_architecture({})
    head = SCALAR_HEADS[architecture.critic_head](architecture, 1, 0)
    outcomes, outputs = scale * torch.tensor([5.0] * 9 + [-100]), torch.linspace(-30, 1, 31_000)[:, None]
    outputs.requires_grad_()
    sum(head.loss(outputs, outcome.expand(len(outputs))).sum() for outcome in outcomes).backward()
    assert head.mean(outputs[outputs.grad.abs().argmin()]).item() == pytest.approx(-5.5 * scale, rel=0.02)


def reward_head(depth):
    architecture = resolve_architecture({}, "tiny")
    return SCALAR_HEADS[architecture.reward_head](architecture, 1, depth)


@pytest.mark.parametrize("scale", [0.01, 0.1, 1])
def test_the_reward_head_settles_on_the_mean_of_a_rare_penalty(scale):
    head, outcomes, features = reward_head(0), scale * torch.tensor([5.0] * 9 + [-100]), torch.zeros(10, 1)
    optimizer = torch.optim.SGD(head.parameters(), 0.3)
    for _ in range(400):
        optimizer.zero_grad()
        head.loss(head(features), outcomes).mean().backward()
        optimizer.step()
    assert head.predict(features[0]).item() == pytest.approx(-5.5 * scale, rel=0.02)


def test_an_outlier_pulls_no_harder_on_the_reward_heads_hidden_layers_than_any_other_reward():
    head, features = reward_head(2), torch.ones(1, 1, requires_grad=True)
    perturb(head)
    far, farther = (
        torch.autograd.grad(head.loss(head(features), torch.tensor([reward])), [features, head.correction.bias])
        for reward in (-10.0, -1000.0)
    )
    assert far[0] != 0
    assert_close(farther[0], far[0])
    assert farther[1] > 50 * far[1] > 0


def test_the_correction_is_held_back_less_as_rows_arrive():
    head = reward_head(0)
    torch.nn.init.constant_(head.correction.weight, 2)
    assert [head.ridge(torch.tensor(count)).item() for count in (0.0, 300.0, 3000.0)] == pytest.approx([2, 2, 0.2])


@pytest.mark.parametrize("discount_in_continue", [False, True])
def test_the_reward_for_an_ending_counts_as_much_as_the_ending_is_likely(discount_in_continue):
    networks = dict(head_output_scale=0, reward_head="gaussian", reward_progress=False)
    learner, batch, noise = with_batch(gamma=0.5, discount_in_continue=discount_in_continue, policy_kwargs=networks)
    model = learner.policy.world_model
    model.reward_head.mlp[-1].bias.data = torch.tensor([1.0, -100.0])
    model.continue_head[-1].weight.data.zero_()
    model.continue_head[-1].bias.data = torch.tensor([0.45 if discount_in_continue else 0.9]).logit()
    outcomes = model.outcomes(torch.randn(model.rssm.feature_size), learner.settings.world_model)
    assert [each.item() for each in outcomes] == pytest.approx([0.9 * 1 - 0.1 * 100, 0.45], rel=1e-4)

    batch.is_terminal[2] = True
    errors = learner.evaluate(batch._replace(reward=0 * batch.reward), noise).losses["reward"].values
    assert_close(errors, torch.where(batch.is_terminal, 5000, 0.5) * ~batch.is_first)


def test_only_the_reward_and_the_ending_read_the_last_change_and_action():
    policy = tiny().policy
    perturb(policy)
    model, agent = policy.world_model, policy.actor_critic
    features = torch.randn(model.rssm.feature_size, requires_grad=True)

    def unread(network):
        return (torch.autograd.grad(network(features).sum(), features)[0] == 0).nonzero().flatten().tolist()

    assert unread(agent.actor) == unread(agent.critic) == list(range(32, 32 + 4 + 1 + 4))
    assert unread(model._reward_output) == unread(model.continue_head) == []


def two_futures():
    means = torch.tensor([[-1.0], [1.0]])
    return Mixture(torch.tensor([0.7, 0.3]).log(), means, torch.zeros(1), torch.tensor([10.0]), torch.tensor([2.0]))


def test_a_mixture_draws_each_future_at_its_rate_and_never_their_average():
    latent, many = MixtureLatent(1, 2), Mixture(*(part.expand(4000, *part.shape) for part in two_futures()[:5]))
    drawn = latent.sample(many, latent.noise((4000,), "cpu", None)).code
    assert drawn.round(decimals=4).unique().tolist() == [8, 12]
    assert (drawn > 10).float().mean() == pytest.approx(0.3, abs=0.03)
    assert latent.sample(two_futures(), None).code.item() == pytest.approx(8)


def test_the_surprise_is_that_of_the_future_that_came():
    surprise = [MixtureLatent(1, 2).surprise(torch.tensor([z]), two_futures()).item() for z in (8, 12, 12.2)]
    assert surprise == pytest.approx([-math.log(0.7), -math.log(0.3), 0.5 - math.log(0.3)], abs=1e-4)


def test_the_error_of_the_mean_is_divided_by_the_spread_of_all_futures():
    # The mean change is -0.4 units, its variance 0.84 + 0.1², and the change to 12 is 1.
    error = MixtureLatent(1, 2).error_of_mean(torch.tensor([12.0]), two_futures())
    assert error.item() == pytest.approx(0.5 * 1.4**2 / (0.85**0.5 * 0.1), rel=1e-4)


def test_the_error_of_the_mean_leaves_a_true_mixture_as_it_is():
    parts = [part.requires_grad_() for part in two_futures()[:4]]
    errors = MixtureLatent(1, 2).error_of_mean(
        torch.tensor([[8.0]] * 7 + [[12.0]] * 3), Mixture(*parts, two_futures().unit)
    )
    assert_close(torch.autograd.grad(errors.mean(), parts[-1], retain_graph=True)[0], torch.zeros(1))
    *of_components, of_origin = torch.autograd.grad(errors[-1], parts, allow_unused=True)
    assert of_components == [None] * 3  # or its noise would keep them together
    assert of_origin.item() == pytest.approx(-1.4 / 2 / (0.85**0.5 * 0.1), rel=1e-4)


def test_fitting_the_mean_adds_its_error_to_both_pulls():
    def pulls(fits):
        learner, batch, noise = with_batch(policy_kwargs=dict(fit_prior_mean=fits))
        losses = learner.evaluate(batch, noise).losses
        return torch.stack([losses["kl_prior"].values, losses["kl_posterior"].values])[:, ~batch.is_first[1:]]

    added = pulls(True) - pulls(False)
    assert (added > 0).all()
    assert_close(added[0], added[1])


def test_the_linear_path_adds_a_linear_law_to_every_future():
    rssm = tiny().policy.world_model.rssm
    state = State(torch.randn(5, rssm.recurrent_size), torch.randn(5, rssm.latent.size))
    action, noise = torch.randn(5, 1), rssm.latent.noise((5,), "cpu", None)
    expected = rssm.imagine_step(state, action, noise).stochastic
    rssm.linear_path.weight.data[0, [1, -1]] = torch.tensor([2.0, -3.0])
    expected[:, 0] += 2 * state.stochastic[:, 1] - 3 * action[:, 0]
    assert_close(rssm.imagine_step(state, action, noise).stochastic, expected)


@pytest.mark.parametrize("has_code", [False, True])
@pytest.mark.parametrize("space", [Box(-1, 1, (3,)), Dict(place=Box(-1, 1, (3,)), kind=Discrete(3))])
def test_a_dreamt_state_is_the_one_that_seeing_the_dreamt_observation_would_give(space, has_code):
    policy = tiny(env=AnySpaces(space, Box(-1, 1, (1,))), policy_kwargs=dict(learned_code=has_code)).policy
    perturb(policy)
    model, rssm, action = policy.world_model, policy.world_model.rssm, torch.randn(5, 1)
    state = model.imagine_step(rssm.initial(5, "cpu"), action, None)
    dreamt = model.imagine_step(state, action, rssm.latent.noise((5,), "cpu", None))
    seen = rssm.observe_step(state, model.encoder(model.decoder(dreamt)), action, torch.zeros(5, dtype=bool), None)
    assert torch.allclose(dreamt.features, seen.features, atol=1e-5) != has_code


def test_the_state_holds_the_sensors_and_their_last_change_and_the_action_within_an_episode():
    learner, batch, noise = with_batch(policy_kwargs=dict(latent_velocity=True, learned_code=True))
    rssm = learner.policy.world_model.rssm
    rssm.change_size.fill_(0.5)
    replayed = learner.evaluate(batch, noise).results["world_model"]
    sensors, (recurrent, stochastic) = batch.observation["vector"], replayed.states
    assert_close(stochastic[..., :4], replayed.batch.observation["vector"])
    assert batch.is_first[1:].any()
    assert abs(sensors.diff(dim=0)).max() > 0.5
    step = torch.cat([stochastic.diff(dim=0) / 0.5, batch.action[1:], 0 * stochastic[1:]], -1)  # none of them jumps
    assert_close(recurrent[1:, :, 32:], step * ~batch.is_first[1:, :, None])

    state, embedding = rssm.unpack(batch.context), learner.policy.world_model.encoder(replayed.batch.observation)
    for step in range(len(recurrent)):
        state = rssm.observe_step(state, embedding[step], batch.action[step], batch.is_first[step], None)
    assert_close(state.recurrent, recurrent[-1])
    dreamt = rssm.imagine_step(state, batch.action[0], None)
    assert_close(dreamt.recurrent[:, 32:40], (dreamt.stochastic - state.stochastic) / 0.5)


def test_the_unit_of_a_change_is_its_root_mean_square():
    rssm = tiny(policy_kwargs=dict(learned_code=True)).policy.world_model.rssm
    steps = torch.tensor([0.0, 3, -1, 50]).view(4, 1, 1).expand(4, 1, 8)
    rssm.follow_changes(State(None, steps), torch.tensor([[True], [False], [False], [True]]), lambda shares: shares)
    assert rssm.change_size.tolist() == pytest.approx([(25 / 3) ** 0.5] * 4 + [1] * 4)


def test_some_rollouts_show_the_actor_what_a_predict_with_no_state_does_and_the_critic_skips_them():
    learner, batch, noise = with_batch(memoryless_fraction=0.25, imagination_fraction=0.5)
    policy = learner.policy
    perturb(policy)
    evaluation = learner.evaluate(batch, noise)
    imagined = evaluation.results["behavior"]
    observation = {"vector": batch.observation["vector"].flatten(0, 1)[imagined.starts]}
    fresh = policy.world_model.observe(*policy.empty_memory(12), observation, torch.ones(12, dtype=bool), None)
    is_alike = torch.isclose(policy.actor_critic.actor(fresh.features), imagined.rollout.actor_output[0], atol=1e-5)
    is_first = batch.is_first.flatten()[imagined.starts]
    assert not is_first[:3].all()
    assert is_alike.all(-1).tolist() == [True] * 3 + is_first[3:].tolist()
    goes_on = ~batch.is_terminal.flatten()[imagined.starts]
    assert goes_on[:3].any()
    assert evaluation.losses["critic"].values.any(0).tolist() == [False] * 3 + goes_on[3:].tolist()


def test_an_actor_that_gains_nothing_from_memory_comes_to_act_the_same_with_no_state():
    learner, batch, noise = with_batch(policy_kwargs=dict(actor_memory_shrinkage=0.5))
    policy = learner.policy
    states = learner.evaluate(batch, noise).results["world_model"].states
    forgotten = states._replace(recurrent=torch.zeros_like(states.recurrent))
    actor, memory = policy.actor_critic.actor, policy.world_model.rssm.cell_size
    before = actor[1].weight.detach().clone()
    assert not torch.equal(actor(states.features), actor(forgotten.features))
    learner.optimizers.set_learning_rates({"actor": 0.01})
    for step in range(40):
        learner.optimizers.minimize(0 * actor[1].weight.sum(), learner.settings.optimizer)
        if step == 0:
            assert_close(actor[1].weight[:, :memory], torch.nn.functional.softshrink(before[:, :memory], 0.005))
    assert torch.equal(actor[1].weight[:, memory:], before[:, memory:])
    assert torch.equal(actor(states.features), actor(forgotten.features))


@pytest.mark.parametrize("fit_first_rows", [False, True])
def test_a_first_row_follows_no_step_and_so_tells_nothing_of_rewards_or_endings(fit_first_rows):
    learner, batch, noise = with_batch(fit_first_rows=fit_first_rows)
    losses = learner.evaluate(batch, noise).losses
    assert batch.is_first.any()
    for name in ("reward", "continue"):
        assert torch.equal(losses[name].values > 0, ~batch.is_first | fit_first_rows)


def test_the_values_center_rises_to_the_true_value_and_does_not_pass_it():
    learner, batch, noise = with_batch(gamma=0.9, policy_kwargs=dict(head_output_scale=0))
    agent, settings, centers = learner.policy.actor_critic, learner.settings.behavior, []
    rollout = learner.evaluate(batch, noise).results["behavior"].rollout
    ones = torch.ones(rollout.features.shape[:2])
    for _ in range(250):
        centers.append(agent.losses(rollout, 3 * ones, 0.9 * ones, ones[0], settings)[0].center)
        agent.value_center.copy_(centers[-1])
    assert max(centers) < 30.001
    assert agent.value(rollout.features, settings).detach() == pytest.approx(30 * ones, abs=0.1)


def test_a_center_far_from_the_values_comes_back_although_the_critic_has_no_error():
    learner, batch, noise = with_batch(gamma=0.9, policy_kwargs=dict(head_output_scale=0))
    agent, settings = learner.policy.actor_critic, learner.settings.behavior
    rollout = learner.evaluate(batch, noise).results["behavior"].rollout
    ones = torch.ones(rollout.features.shape[:2])
    agent.slow_critic.mlp[-1].bias.data.fill_(5)  # 5 (1 + 5) = 30, which is the true value
    assert agent.losses(rollout, 3 * ones, 0.9 * ones, ones[0], settings)[0].center == pytest.approx(0.15, abs=1e-4)


def test_the_critic_weighs_errors_alike_over_the_range_of_its_returns():
    critic = tiny().policy.actor_critic.critic
    critic.follow_range(torch.tensor(100.0))
    output = torch.tensor([[0.0], [-3.0]])
    assert critic.mean(output).tolist() == [0, -3 * (15 + 3)]
    assert critic.loss(output, critic.mean(output) + 1).tolist() == pytest.approx([0.5 / 15**2, 0.5 / 21**2])
    critic.follow_range(torch.tensor(0.01))
    assert critic.mean(output).tolist() == [0, -3 * (1 + 3)]


@pytest.mark.parametrize(("runs_away", "slope"), [(0, 30), (1, 1)])
def test_both_critics_follow_the_range_unless_costs_run_away(runs_away, slope):
    learner, batch, noise = with_batch()
    agent = learner.policy.actor_critic
    agent.return_range.copy_(torch.tensor([-100.0, 300.0]))
    learner.policy.world_model.preprocessor.rewards.runs_away.fill_(runs_away)
    learner.update(batch, noise)
    assert agent.critic.slope == agent.slow_critic.slope == pytest.approx(slope, rel=0.01)


@pytest.mark.parametrize(
    ("space", "size"),
    [(Box(-1, 1, (3,)), 3), (Dict(a=Box(-1, 1, (3,)), b=Discrete(4)), 3 + 4), (Box(-1, 1, (9,)), 8)],
)
def test_a_code_is_learned_only_if_the_latent_cannot_hold_the_observation(space, size):
    model = tiny(env=AnySpaces(space, Box(-1, 1, (1,)))).policy.world_model
    assert model.rssm.latent.size == size
    assert bool(list(model.encoder.parameters())) == (size == 8)


@pytest.mark.parametrize(("objective", "slope"), [("first_return", 3 - 4), ("all_returns", (3 - 4 + 3 + 3) / 3)])
def test_the_actor_weighs_what_an_action_costs_as_much_as_what_it_gains(objective, slope):
    learner, batch, noise = with_batch(gamma=1, gae_lambda=1, actor_objective=objective)
    agent, rollout = learner.policy.actor_critic, learner.evaluate(batch, noise).results["behavior"].rollout
    rollout = rollout._make(part.detach() for part in rollout)
    amount, ones = torch.ones((), requires_grad=True), torch.ones(rollout.features.shape[:2])
    reward = amount * torch.tensor([[0.0], [-4], [0], [3]]) * ones  # it costs 4 at once, and pays 3 at the third step
    loss = agent.losses(rollout, reward, ones, ones[0], learner.settings.behavior)[1]["actor"].values.mean()
    assert -torch.autograd.grad(loss, amount)[0].item() == pytest.approx(slope)


def test_exploration_is_correlated_in_time_and_still_uniform():
    def actions(span):
        model = tiny(env=Echo(lengths=[5000]), learning_starts=5000, noise_span=span).learn(1500)
        return rows(model)["action"][1:, 0]

    pink, white = actions(8), actions(1)
    # The parts keep 0, 1/2, 3/4 and 7/8 of themselves at each step.
    assert np.corrcoef(pink[1:], pink[:-1])[0, 1] == pytest.approx(0.53, abs=0.1)
    assert abs(np.corrcoef(white[1:], white[:-1])[0, 1]) < 0.1
    assert pink.std() == pytest.approx(white.std(), rel=0.1)


@pytest.mark.parametrize(
    ("actions", "horizon"),
    [(Box(-1, 1), 5), (Discrete(2), 15), (Tuple([Discrete(2)] * 2), 15), (Tuple([Discrete(2), Box(-1, 1)]), 5)],
)
def test_rollouts_are_short_only_where_a_gradient_passes_through_a_large_model(actions, horizon):
    assert Dreamer("MlpPolicy", AnySpaces(Box(-1, 1, (17,)), actions), size="tiny").horizon == horizon
    assert Dreamer("MlpPolicy", AnySpaces(Box(-1, 1, (16,)), actions), size="tiny").horizon == 15


@pytest.mark.parametrize(
    ("sensors", "size", "distribution"), [(17, 1, "clipped_gaussian"), (16, 2, "clipped_gaussian"), (17, 2, "gaussian")]
)
def test_only_a_large_task_with_several_actions_keeps_the_gradient_beyond_the_bounds(sensors, size, distribution):
    env = AnySpaces(Box(-1, 1, (sensors,)), Box(-1, 1, (size,)))
    assert tiny(env=env).policy_kwargs["actor_distribution"] == distribution


@pytest.mark.parametrize(
    ("observations", "actions", "expected"),
    [
        (Box(-1, 1, (16,)), 1, (3e-3, 3e-4, True, False)),
        (Box(-1, 1, (17,)), 2, (3e-3, 3e-3, True, False)),
        (Box(-1, 1, (121,)), 2, (1e-3, 3e-3, False, True)),
        (Box(0, 255, (32, 32, 3), np.uint8), 2, (1e-3, 3e-3, False, True)),
    ],
)
def test_the_rate_the_entropy_and_the_models_parts_follow_the_spaces(observations, actions, expected):
    model = Dreamer("MlpPolicy", AnySpaces(observations, Box(-1, 1, (actions,))), buffer_size=1000)
    parts = model.policy_kwargs
    assert (model.learning_rate, model.ent_coef, parts["fit_prior_mean"], parts["learned_code"]) == expected


@pytest.mark.parametrize(
    ("sensors", "actions", "expected"),
    [
        (16, Box(-1, 1, (2,)), (128, 0)),
        (17, Box(-1, 1, (2,)), (256, 0.5)),
        (17, Discrete(3), (128, 0)),
        (121, Box(-1, 1, (2,)), (128, 0)),
    ],
)
def test_continuous_control_from_many_sensors_has_a_wider_model_and_prefers_high_rewards(sensors, actions, expected):
    model = Dreamer("MlpPolicy", AnySpaces(Box(-1, 1, (sensors,)), actions), buffer_size=1000)
    assert (model.policy_kwargs["rssm_width"], model.promising_fraction) == expected


@pytest.mark.parametrize(
    ("sensors", "actions", "expected"),
    [
        (16, Box(-1, 1, (1,)), (True, 0.3)),
        (16, Discrete(3), (True, 0)),
        (17, Box(-1, 1, (2,)), (True, 0)),
        (121, Box(-1, 1, (2,)), (False, 0)),
    ],
)
def test_direct_sensors_close_the_gradients_loop_and_a_few_drop_idle_memory(sensors, actions, expected):
    model = Dreamer("MlpPolicy", AnySpaces(Box(-1, 1, (sensors,)), actions), buffer_size=1000)
    assert (model.closed_loop_gradient, model.policy_kwargs["actor_memory_shrinkage"]) == expected


@pytest.mark.parametrize("output", [0.0, 3.0, -50.0])
def test_a_wrong_reward_pulls_as_hard_on_a_large_usual_value_as_on_a_small_one(output):
    outputs = torch.tensor([output, 0.0, 0.0], requires_grad=True)
    (gradient,) = torch.autograd.grad(reward_head(0).loss(outputs, torch.tensor(1e6)), outputs)
    assert gradient[0] == -0.25
