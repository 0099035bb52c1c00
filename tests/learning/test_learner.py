import itertools
import math
import random

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.known_pile_ups import SetPoint
from sb3_dreamer import DreamerError
from sb3_dreamer.config.architecture import Architecture
from sb3_dreamer.config.settings import RunSettings, Settings
from sb3_dreamer.learning.learner import Learner
from sb3_dreamer.maths.records import State
from tests.helpers import VERSIONS, perturb, rows, same, tiny, weights, with_batch
from tests.tasks import AnySpaces, Echo

MIXED = spaces.Dict(
    image=spaces.Box(0, 255, (3, 8, 8), np.uint8), state=spaces.Box(-1, 1, (2,)), sign=spaces.Discrete(3)
)
NO_MAPS = dict(read_maps=False)  # this picture is noise, which would leave the networks for a map idle
REPRESENTATION = {"encoder", "cell", "posterior"}


def parts_reached(learner, loss):
    """Name the parts that get a gradient, and insist that a part gets it in every tensor or in none."""
    model, agent, rssm = learner.policy.world_model, learner.policy.actor_critic, learner.policy.world_model.rssm
    parts = {
        "encoder": [model.encoder],
        "cell": [rssm.cell],
        "posterior": [part for name, part in rssm.named_children() if name not in ("cell", "prior_net")],
        "prior": [rssm.prior_net],
        "decoder": [model.decoder],
        "reward": [model.reward_head],
        "continue": [model.continue_head],
        "actor": [agent.actor],
        "critic": [agent.critic],
        "slow critic": [agent.slow_critic],
    }
    model.zero_grad()
    agent.zero_grad()
    loss.backward(retain_graph=True)
    reached = set()
    for name, modules in parts.items():
        moved = {p.grad is not None and bool(p.grad.any()) for module in modules for p in module.parameters()}
        assert len(moved) == 1, name
        reached |= {name} if moved.pop() else set()
    return reached


@pytest.mark.parametrize("action_space", [spaces.Box(-1, 1, (2,)), spaces.Discrete(3)], ids=["box", "discrete"])
@pytest.mark.parametrize("preset", [*VERSIONS, "dmc"])
def test_each_loss_reaches_exactly_the_parameters_it_should(preset, action_space):
    learner, batch, noise = with_batch(
        preset, AnySpaces(MIXED, action_space), ent_coef=0, free_nats=0, policy_kwargs=NO_MAPS
    )
    perturb(learner.policy.world_model)
    perturb(learner.policy.actor_critic)
    metrics = learner.evaluate(batch, noise).metrics
    expected = {
        "reconstruction_loss": {*REPRESENTATION, "decoder"},
        "reward_loss": {*REPRESENTATION, "reward"},
        "continue_loss": {*REPRESENTATION, "continue"},
        "kl_prior_loss": {*REPRESENTATION, "prior"},
        "kl_posterior_loss": REPRESENTATION,
        "actor_loss": {"actor"},
        "critic_loss": {"critic"},
    }
    if preset == "dmc":  # z is decoded alone, and is read from the observation alone
        expected["reconstruction_loss"] = {"encoder", "posterior", "decoder"}
        expected["kl_posterior_loss"] = {"encoder", "posterior"}
    if preset == "dreamer-v3":
        expected["replay_critic_loss"] = {*REPRESENTATION, "critic"}
    assert {name: parts_reached(learner, metrics[name]) for name in expected} == expected


@pytest.mark.parametrize("preset", VERSIONS)
def test_imagination_starts_from_the_replayed_states_under_the_models_own_reward_and_discount(preset):
    learner, batch, noise = with_batch(preset, Echo(lengths=[2]))
    model, agent, settings = learner.policy.world_model, learner.policy.actor_critic, learner.settings.behavior
    perturb(model)
    assert 0 < batch.is_terminal.sum() < batch.is_last.sum()
    total, _, metrics, results = learner.evaluate(batch, noise)
    states, noise = results["world_model"].states, noise["behavior"]
    rollout = agent.imagine(model, State(*(part.flatten(0, 1)[noise.starts] for part in states)), noise, settings)
    reward, discount = model.reward_head.predict(rollout.features), model.continue_head(rollout.features).sigmoid()
    alive = 1 - batch.is_terminal.flatten()[noise.starts].float()
    behavior_loss = sum(
        loss.values.mean() for loss in agent.losses(rollout, reward, discount[..., 0], alive, settings)[1].values()
    )
    assert_close(metrics["actor_loss"] + metrics["critic_loss"], behavior_loss)
    assert_close(total, metrics["world_model_loss"] + behavior_loss + 0.3 * metrics.get("replay_critic_loss", 0))


def test_the_actors_input_is_constant_at_every_imagined_step():
    learner, batch, noise = with_batch("dreamer-v1")
    attached = {"actor": [], "cell": []}
    for name, module in [("actor", learner.policy.actor_critic.actor), ("cell", learner.policy.world_model.rssm.cell)]:
        module.register_forward_pre_hook(lambda _, inputs, name=name: attached[name].append(inputs[0].requires_grad))
    learner.evaluate(batch, noise)
    assert attached["actor"] == [False] * 3
    assert attached["cell"][-3:] == [False, True, True]


def test_a_real_update_gets_queued_normalised_rows_and_writes_its_latents_back(monkeypatch):
    env = VecNormalize(DummyVecEnv([lambda: Echo(lengths=[1000])]))
    model = tiny("dreamer-v3", env, learning_starts=40).learn(40)
    calls, update = [], model._trainer.learner.update
    monkeypatch.setattr(
        model._trainer.learner, "update", lambda *args: calls.append((args[0], update(*args))) or calls[0][1]
    )
    before = rows(model)
    model.train(1)
    ((batch, (latents, _)),) = calls
    queued = np.arange(28).reshape(4, 7).T[1:]
    np.testing.assert_allclose(batch.observation["vector"], env.normalize_obs(before["observation0"][queued]))
    assert not np.array_equal(before["latent"][queued], latents)
    before["latent"][queued] = latents
    np.testing.assert_equal(rows(model), before)


def test_every_update_of_a_call_moves_the_slow_critic_and_refreshes_its_own_rows():
    model = tiny(learning_starts=40, batch_size=1).learn(40)
    agent, before = model.policy.actor_critic, rows(model)["latent"]
    perturb(model.policy)
    slow = agent.slow_critic.mlp[-1].weight.clone()
    model.train(3)
    assert agent.critic_updates == 3
    assert not torch.equal(agent.slow_critic.mlp[-1].weight, slow)
    assert (rows(model)["latent"] != before).any(-1).sum() == 3 * model.batch_length


def test_a_run_of_skipped_updates_is_an_error():
    model = tiny().learn(10)
    model.policy.world_model.reward_head.mlp[-1].bias.data.fill_(float("inf"))
    model.train(49)
    with pytest.raises(DreamerError, match="diverged"):
        model.train(1)


CHOICES = {
    "latent": ["gaussian", "categorical", "mixture"],
    "latent_std": ["softplus", "sigmoid"],
    "cell": ["gru", "normalized_gru", "block_gru"],
    "norm": ["none", "layer", "rms"],
    "weight_init": ["glorot", "fan_in"],
    "conv": ["unpadded", "strided", "pooled", "patches"],
    "latent_velocity": [False, True],
    "linear_dynamics": [False, True],
    "fit_prior_mean": [False, True],
    "resting_sensors": [False, True],
    "learned_code": [False, True],
    "discrete_sensors": [False, True],
    "step_features": [False, True],
    "terminal_rewards": [False, True],
    "reward_distances": [False, True],
    "actor_memory_shrinkage": [0.0, 0.3],
    "actor_search": [False, True],
    "plain_heads": [False, True],
    "plain_prior": [False, True],
    "reward_progress": [False, True],
    "reward_context": [False, True],
    "reward_formula": [False, True],
    "averaged_updates": [1, 100],
    "paired_critic_coef": [0.0, 3.0],
    "image_moments": [0, 1],
    "center_images": [False, True],
    "largest_image_side": [4, 4096],
    "symlog_observations": [False, True],
    "reward_head": ["gaussian", "symlog", "square", "robust", "twohot"],
    "critic_head": ["gaussian", "symlog", "square", "ranged", "twohot"],
    "actor_distribution": ["tanh_gaussian", "truncated_gaussian", "gaussian", "clipped_gaussian", "discrete"],
    "actor_gradient": ["dynamics", "reinforce"],
    "value_convention": ["future", "arrival", "arrival_after_start"],
    "slow_critic": ["none", "bootstrap", "regularizer"],
    "replay_critic_coef": [0.0, 0.3],
    "normalize_observations": [False, True],
    "warp_sensors": [False, True],
    "normalize_rewards": [False, True],
    "memoryless_fraction": [0.0, 0.25],
    "center_values": [False, True],
    "actor_objective": ["all_returns", "first_return"],
    "closed_loop_gradient": [False, True],
    "scale_returns": [False, True],
    "imagination_fraction": [0.5, 1.0],
    "kl_posterior_coef": [0.1, 0.5],
    "free_nats_per_step": [False, True],
    "discount_in_continue": [False, True],
    "optimizer": ["adam", "laprop"],
    "adaptive_clip": [0.0, 0.3],
    "store_latents": [False, True],
    "precision": ["float32", "bfloat16"],
}


def pairwise_mixes():
    """Greedily cover every pair of choices that may go together."""

    def pairs(mix):
        return set(itertools.combinations(mix.items(), 2))

    def allowed(mix):
        return not mix.get("replay_critic_coef") or mix.get("value_convention", "future") == "future"

    options = [(name, value) for name, values in CHOICES.items() for value in values]
    missing = {(a, b) for a, b in itertools.combinations(options, 2) if a[0] != b[0] and allowed(dict([a, b]))}
    rng = random.Random(0)
    while missing:
        candidates = ({name: rng.choice(values) for name, values in CHOICES.items()} for _ in range(60))
        mix = max(filter(allowed, candidates), key=lambda mix: len(pairs(mix) & missing))
        if pairs(mix) & missing:
            missing -= pairs(mix)
            yield mix


def agent_with(mix):
    settings = dict(mix)
    architecture = NO_MAPS | {name: settings.pop(name) for name in Architecture.names() if name in settings}
    actions = spaces.Box(-1, 1, (2,))
    if architecture["actor_distribution"] == "discrete":
        actions, architecture["actor_distribution"] = spaces.MultiDiscrete([2, 3]), "gaussian"
    replay = {"store_latents": settings.pop("store_latents")}
    env = AnySpaces(MIXED, actions)
    return tiny(
        "dmc", env, policy_kwargs=architecture, replay_buffer_kwargs=replay, free_nats=0, ent_coef=0, **settings
    )


MIXES = list(pairwise_mixes())


@pytest.mark.parametrize("mix", MIXES)
def test_mechanisms_mix_and_train_every_parameter(mix):
    model = agent_with(mix)
    if (jumps := getattr(model.policy.world_model.rssm, "jumps", None)) is not None:
        jumps.verdict[0] = 1  # events are learned only where a sensor jumps
    before = weights(model)
    model.learn(26)
    logged = model.logger.name_to_value
    assert all(math.isfinite(value) for value in logged.values())
    assert (logged["train/n_updates"], logged["train/skipped_updates"]) == (4, 0)
    assert [
        name for name, p in model.policy.named_parameters() if p.requires_grad and torch.equal(p, before[name])
    ] == []


class DeviceWatch(TorchDispatchMode):
    """Records the operations that touch another device. The meta device alone would let 0-d CPU tensors pass."""

    def __init__(self):
        super().__init__()
        self.strays, self.count = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.count += 1
        if any(isinstance(leaf, torch.Tensor) and not leaf.is_meta for leaf in tree_leaves((args, kwargs, result))):
            self.strays.append(operation)
        return result


@pytest.mark.parametrize("mix", [*VERSIONS, "dmc", *MIXES[:6]])
def test_a_whole_update_runs_on_the_meta_device(mix):
    """The meta device holds no values, so any host sync or branch on data raises."""
    env = AnySpaces(MIXED, spaces.Box(-1, 1, (2,)))
    model = (tiny(mix, env) if isinstance(mix, str) else agent_with({**mix, "precision": "float32"})).learn(10)
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), model.replay_buffer.sample(4))
    policy = model.policy.to("meta")
    learner = Learner(policy, model._trainer.learner.settings, model._trainer.stopwatch, model._ranks)
    with DeviceWatch() as watch:
        latents, metrics = learner.update(batch, learner.draw_noise(batch, None))
        learner.optimizers.minimize(
            policy.actor_critic.actor[-1].bias.sum(), learner.settings.optimizer, scale_loss=True
        )
    assert watch.count > 500
    assert watch.strays == []
    assert all(tensor.is_meta for tensor in (latents, *metrics.values()))


def test_an_update_draws_no_noise_of_its_own():
    results = []
    for seed in (1, 2):
        learner, batch, noise = with_batch("dreamer-v3")
        torch.manual_seed(seed)
        results.append(learner.update(batch, noise)[1])
    assert same(*results)


CHANGED = dict(
    gamma=0.5,
    discount_in_continue=True,
    reconstruction_coef=0.1,
    redundancy_coef=0.001,
    disagreement_coef=0.1,
    task_reward_coef=1.0,
    reward_coef=0.1,
    continue_coef=0.1,
    kl_prior_coef=0.1,
    kl_posterior_coef=1.0,
    free_nats=50,
    free_nats_per_step=False,
    reward_transform="tanh",
    gae_lambda=0.1,
    horizon=4,
    formula_horizon=5,
    imagination_fraction=0.75,
    value_convention="arrival",
    actor_gradient="reinforce",
    advantage_lambda=0.1,
    ent_coef=1.0,
    saturation_coef=1.0,
    memoryless_fraction=0.5,
    center_values=False,
    paired_critic_coef=1.0,
    novelty_coef=0.0,
    actor_objective="all_returns",
    closed_loop_gradient=False,
    scale_returns=False,
    slow_critic="regularizer",
    tau=0.5,
    averaged_updates=1,
    target_update_interval=2,
    replay_critic_coef=0.3,
    optimizer="laprop",
    adam_eps=0.1,
    max_grad_norm=0.01,
    adaptive_clip=0.01,
    weight_decay=0.01,
    warmup_updates=10,
    fit_first_rows=True,
)


NEEDED_PARTS = dict(
    kl_posterior_coef=dict(policy_kwargs=dict(learned_code=True)),
    averaged_updates=dict(train_ratio=48),  # the mean spans one update until there are nine
    reconstruction_coef=dict(policy_kwargs=dict(latent="gaussian")),
    free_nats_per_step=dict(free_nats=8, policy_kwargs=dict(latent="gaussian")),  # amid the steps' KLs
    advantage_lambda=dict(wrapper=lambda _: Echo(discrete=True)),
    novelty_coef=dict(wrapper=lambda env: TransformReward(env, lambda _: 0.0)),
    formula_horizon=dict(wrapper=lambda _: SetPoint(), learning_starts=400),
    redundancy_coef=dict(representation="decoder_free"),
    disagreement_coef=dict(exploration="plan2explore"),
    task_reward_coef=dict(exploration="plan2explore"),
)


@pytest.mark.parametrize("name", sorted({*Settings.names()} - {*RunSettings.names()}))
def test_every_setting_changes_the_training(name):
    def trained(**change):
        parts = dict(NEEDED_PARTS.get(name, {}))
        model = tiny("dmc", parts.pop("wrapper", lambda env: env)(Echo()), **parts, **change)
        model.policy.actor_critic.return_range[1] = 5
        return dict(model.learn(model.learning_starts + 12).policy.named_parameters())

    baseline = trained()
    assert same(baseline, trained())
    assert not same(baseline, trained(**{name: CHANGED[name]}))
