"""The actor's and critic's losses, recomputed one rollout and one step at a time from their definitions."""

import numpy as np
import pytest
import torch
from torch.distributions import Normal
from torch.testing import assert_close

from sb3_dreamer.maths.gradient_gate import gated
from sb3_dreamer.maths.records import State
from tests.helpers import perturb, with_batch
from tests.tasks import Echo

H, N, LAMBDA = 4, 24, 0.95


class Imagined:
    """A rollout with made-up rewards and discounts, and the losses that the agent computes for it."""

    def __init__(self, preset, env=None, reward_size=30.0, **changes):
        learner, self.batch, self.noise = with_batch(preset, env, horizon=H, **changes)
        self.noise = self.noise["behavior"]
        self.agent, self.settings = learner.policy.actor_critic, learner.settings.behavior
        model = learner.policy.world_model.requires_grad_(False)
        perturb(self.agent)
        start = State(torch.randn(N, model.rssm.recurrent_size), torch.randn(N, model.rssm.latent.size))
        self.rollout = self.agent.imagine(model, start, self.noise, self.settings)
        self.r, self.d = reward_size * torch.randn(H + 1, N), torch.rand(H + 1, N)
        self.v, self.slow = (
            head.predict(self.rollout.features) for head in (self.agent.critic, self.agent.slow_critic)
        )
        self.score()

    def score(self):
        returns, losses, _ = self.agent.losses(self.rollout, self.r, self.d, torch.ones(N), self.settings)
        self.start_returns = returns.of_starts
        self.metrics = {f"{name}_loss": loss.weight * loss.values.mean() for name, loss in losses.items()}

    def check(self, actor_terms, critic_terms):
        assert_close(self.metrics["actor_loss"], -torch.stack(actor_terms).mean(), rtol=1e-4, atol=1e-5)
        assert_close(self.metrics["critic_loss"], torch.stack(critic_terms).mean(), rtol=1e-4, atol=1e-5)


def arrival_returns(r, d, v):
    returns = {H: v[H]}
    for i in reversed(range(H)):
        returns[i] = r[i] + d[i] * ((1 - LAMBDA) * v[i + 1] + LAMBDA * returns[i + 1])
    return returns


def future_returns(r, d, v, lambda_=LAMBDA):
    returns = [v[H]]
    for i in reversed(range(H)):
        returns.insert(0, r[i + 1] + d[i + 1] * ((1 - lambda_) * v[i + 1] + lambda_ * returns[0]))
    return torch.stack(returns[:H])


def test_v1_bootstraps_from_the_live_critic_and_leaves_out_the_start():
    x = Imagined("dreamer-v1")
    returns, weights = arrival_returns(x.r, x.d, x.v), {i: x.d[1:i].prod(0) for i in range(1, H)}
    x.check(
        [w * returns[i] for i, w in weights.items()], [w * (x.v[i] - returns[i]) ** 2 / 2 for i, w in weights.items()]
    )


@pytest.mark.parametrize("discrete", [False, True])
def test_v2_bootstraps_from_the_slow_critic_and_credits_the_next_return(discrete):
    x = Imagined("dreamer-v2", Echo(discrete=discrete), ent_coef=0.3)
    d = torch.cat([torch.full((1, N), 0.99), x.d[1:]])
    returns, output, draw = arrival_returns(x.r, d, x.slow), x.rollout.actor_output, x.rollout.draw
    actor_terms = []
    for i in range(H - 1):
        objective = returns[i + 1]
        if discrete:
            objective = (output[i].log_softmax(-1) * draw[i]).sum(-1) * (returns[i + 1] - x.slow[i])
        actor_terms.append(d[:i].prod(0) * (objective + 0.3 * x.agent.distribution.entropy(output[i], draw[i])))
    x.check(actor_terms, [d[:i].prod(0) * (x.v[i] - returns[i]) ** 2 / 2 for i in range(H)])


@pytest.mark.parametrize(("reward_size", "floored"), [(0.01, True), (300.0, False)])
def test_v3_scales_only_the_advantage_and_regularises_towards_the_slow_critic(reward_size, floored):
    x = Imagined("dreamer-v3", reward_size=reward_size, ent_coef=0.3)
    with torch.no_grad():  # the perturbed critics predict in the thousands
        for critic in (x.agent.critic, x.agent.slow_critic):
            critic.mlp[-1].weight.mul_(1e3)[:122].zero_()
            critic.mlp[-1].weight[133:].zero_()
            critic.mlp[-1].bias.zero_()
        x.agent.return_range.zero_()
    features = x.rollout.features
    v, slow = x.agent.critic.predict(features), x.agent.slow_critic.predict(features)
    assert not torch.allclose(v, slow)
    x.score()

    returns = future_returns(x.r, x.d, v)
    low, high = 0.01 * np.percentile(returns.detach(), [5, 95])
    assert (high - low < 1) == floored
    actor_terms, critic_terms = [], []
    for i in range(H):
        mean, raw = x.rollout.actor_output[i].unbind(-1)
        law, weight = Normal(mean.tanh(), 0.9 * (raw + 2).sigmoid() + 0.1), x.d[: i + 1].prod(0)
        advantage = (returns[i] - v[i]) / max(1, high - low)
        actor_terms.append(weight * (law.log_prob(x.rollout.draw[i, :, 0]) * advantage + 0.3 * law.entropy()))
        output = x.agent.critic(features[i])
        critic_terms.append(weight * (x.agent.critic.loss(output, returns[i]) + x.agent.critic.loss(output, slow[i])))
    assert x.rollout.draw.abs().max() > 1, "some draws must be clipped, to show that the raw ones are scored"
    x.check(actor_terms, critic_terms)


def test_reinforce_has_the_score_function_gradient_and_no_other():
    x = Imagined("dreamer-v3", ent_coef=0, scale_returns=False, gae_lambda=0, policy_kwargs={"critic_head": "gaussian"})
    output = x.rollout.actor_output
    mean, std = output[..., 0].tanh(), 0.9 * (output[..., 1] + 2).sigmoid() + 0.1
    advantage = x.r[1:] + x.d[1:] * x.v[1:] - x.v[:-1]
    score = (x.rollout.draw[..., 0] - mean) / std**2 * (1 - mean**2)
    gradient = torch.autograd.grad(x.metrics["actor_loss"], output)[0][..., 0]
    assert_close(gradient, -x.d[:-1].cumprod(0) * advantage * score / (H * N))
    assert not x.rollout.features.requires_grad


@pytest.mark.parametrize(("limit", "lambda_"), [(0.5, 0.5), (1.0, LAMBDA)])
def test_discrete_actions_are_scored_by_returns_of_a_limited_lambda_and_the_critic_is_not(limit, lambda_):
    plain = dict(ent_coef=0, scale_returns=False, slow_critic="none", policy_kwargs={"critic_head": "gaussian"})
    x = Imagined("dreamer-v3", Echo(discrete=True), advantage_lambda=limit, **plain)
    of_actor, of_critic = (future_returns(x.r, x.d, x.v, each) for each in (lambda_, LAMBDA))
    weights, log_prob = x.d[:H].cumprod(0), x.agent.distribution.log_prob(x.rollout.actor_output, x.rollout.draw)
    x.check([weights * log_prob * (of_actor - x.v[:H])], [weights * (x.v[:H] - of_critic) ** 2 / 2])


def gradient_and_slope(learner, batch, noise, step):
    """Differentiate the actor's loss by its first mean's bias, with autograd and by central differences."""
    bias = learner.policy.actor_critic.actor[-1].bias
    gradient = torch.autograd.grad(learner.evaluate(batch, noise).metrics["actor_loss"], bias)[0][0].item()
    losses = []
    for shift in (step, -2 * step):
        bias.data[0] += shift
        losses.append(learner.evaluate(batch, noise).metrics["actor_loss"].item())
    return gradient, (losses[0] - losses[1]) / (2 * step)


def test_the_dynamics_gradient_matches_finite_differences():
    learner, batch, noise = with_batch("dreamer-v1", horizon=1, value_convention="future")
    perturb(learner.policy.world_model, 0.3)
    perturb(learner.policy.actor_critic.critic, 0.5)
    noise["behavior"].action.mul_(0.1)  # the clip's straight-through gradient is not a derivative
    gradient, slope = gradient_and_slope(learner, batch, noise, 0.01)
    assert abs(gradient) > 0.01
    assert gradient == pytest.approx(slope, rel=0.02)


@pytest.mark.parametrize("closed", [False, True])
def test_only_the_closed_loop_gradient_is_the_derivative_of_a_longer_return(closed):
    plain = dict(gae_lambda=1, ent_coef=0, saturation_coef=0, scale_returns=False, novelty_coef=0)
    one_future = dict(latent_components=1)  # the draw of a component has a gradient that is not a derivative
    networks = one_future | dict(plain_heads=False)  # perturbed, they pay so much that rounding hides a small slope
    learner, batch, noise = with_batch(horizon=4, closed_loop_gradient=closed, policy_kwargs=networks, **plain)
    perturb(learner.policy, 0.3)
    learner.policy.world_model.rssm.linear_path.weight.data[:, -1] = 2  # the later actions have much to answer
    noise["behavior"].action.mul_(0.01)  # no draw may meet the clip
    gradient, slope = gradient_and_slope(learner, batch, noise, 0.002)
    assert abs(gradient) > 0.01
    assert (gradient == pytest.approx(slope, rel=0.02)) == closed


@pytest.mark.parametrize("other", [dict(value_convention="arrival"), dict(actor_objective="all_returns")])
def test_returns_that_the_gate_would_misjudge_keep_the_open_loop_gradient(other):
    def gradient(closed):
        learner, batch, noise = with_batch(horizon=4, closed_loop_gradient=closed, **other)
        bias = learner.policy.actor_critic.actor[-1].bias
        return torch.autograd.grad(learner.evaluate(batch, noise).metrics["actor_loss"], bias)[0]

    assert gradient(True).any()
    assert torch.equal(gradient(True), gradient(False))


@pytest.mark.parametrize(
    ("of_critic", "of_dream", "expected"),
    [
        ([3, 4], [0, 10], [0.6, 8.8]),  # twice the critic's length, so 0.8 of it counts, as in any lambda-return
        ([3, 4], [0, 20], [2.4, 7.2]),  # twice that again, so a quarter of 0.8
        ([3, 4], [1e9, 0], [3, 4]),
        ([3, 4], [0, 0], [0.6, 0.8]),
        ([0, 0], [0, 0], [0, 0]),
    ],
)
def test_the_gradient_through_a_dream_gives_way_to_the_critics_as_it_grows(of_critic, of_dream, expected):
    features = torch.zeros(2, 2, requires_grad=True)
    to_value, to_go_on = gated(features, 0.8)
    slopes = torch.tensor([of_critic, [1.0, 0]]), torch.tensor([of_dream, [2.0, 0]])
    (0.2 * slopes[0] * to_value + 0.8 * slopes[1] * to_go_on).sum().backward()
    assert_close(features.grad, torch.tensor([expected, [1.8, 0]]))  # no rollout affects another


def test_the_replay_critic_bootstraps_from_imagined_returns_and_skips_last_rows():
    x = Imagined(
        "dreamer-v3", Echo(lengths=[3]), slow_critic="none", gamma=0.9, policy_kwargs={"critic_head": "gaussian"}
    )
    batch, features = x.batch, torch.randn(6, 4, 64)
    u = torch.empty(N).index_copy(0, x.noise.starts, x.start_returns).view(6, 4)
    target, total = u[5], 0
    for t in reversed(range(5)):
        mix = LAMBDA * (1 - batch.is_last[t + 1].float())
        target = batch.reward[t + 1] + 0.9 * (1 - batch.is_terminal[t + 1].float()) * (
            (1 - mix) * u[t + 1] + mix * target
        )
        total += ((1 - batch.is_last[t].float()) * (x.agent.critic.predict(features[t]) - target) ** 2 / 2).sum()
    assert batch.is_last[:-1].any()
    assert_close(x.agent.replay_errors(features, batch, x.noise.starts, x.start_returns, x.settings).mean(), total / 20)


@pytest.mark.parametrize(
    ("preset", "updates", "expected"),
    [("dreamer-v3", 2, 0.98 * 0.02 + 0.02 * 2), ("dreamer-v2", 100, 1), ("dreamer-v2", 101, 101)],
)
def test_the_slow_critic_follows_at_its_rate_and_interval(preset, updates, expected):
    learner, _, _ = with_batch(preset)
    agent = learner.policy.actor_critic
    for _ in range(updates):
        agent.critic.mlp[0].bias.data += 1
        agent.update_slow_critic(learner.settings.behavior)
    assert agent.slow_critic.mlp[0].bias[0].item() == pytest.approx(expected)


@pytest.mark.parametrize("discrete", [False, True])
def test_a_saturated_actor_is_pulled_back_by_the_penalty_alone(discrete):
    def gradient(saturation_coef):
        settings = dict(gamma=1, horizon=1, ent_coef=0, saturation_coef=saturation_coef)
        learner, batch, noise = with_batch(env=Echo(discrete=discrete), **settings)
        output = learner.policy.actor_critic.actor[-1]
        output.weight.data.zero_()
        output.bias.data[0] = 30
        learner.policy.world_model.continue_head[-1].bias.data.fill_(100)  # so that every start has a weight of 1
        loss = learner.evaluate(batch._replace(is_terminal=batch.is_terminal & False), noise).metrics["actor_loss"]
        return torch.autograd.grad(loss, output.bias)[0][0].item()

    assert gradient(0) == pytest.approx(0, abs=1e-8)
    assert gradient(0.1) == pytest.approx(0.1 * 2 * 30)
