"""The CPU's fast path against the plain modules, for whole agents."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sb3_dreamer import Dreamer
from sb3_dreamer.runtime import fast_path
from sb3_dreamer.runtime.native import library
from tests.helpers import VERSIONS, perturb, same, settle_twohots, tiny, weights, with_batch
from tests.tasks import PixelCorridor, Reach

pytestmark = pytest.mark.filterwarnings("error:Dreamer")
ODD = dict(width=21, rssm_width=19, recurrent_size=24, latent_size=5)


def recordings(model, name="update"):
    return getattr(model._trainer.learner.fast_path.captured.get(name), "recordings", {})


@pytest.mark.parametrize(
    ("preset", "task", "changes"),
    [(preset, task, {}) for preset in ["MlpPolicy", *VERSIONS] for task in (Reach, PixelCorridor)]
    + [
        ("MlpPolicy", Reach, dict(exploration="plan2explore")),
        ("dreamer-v3", Reach, dict(representation="decoder_free")),
    ],
)
def test_an_update_gives_the_losses_gradients_and_weights_of_the_plain_modules(preset, task, changes):
    settings = dict(batch_size=3, batch_length=5, warmup_updates=0, policy_kwargs=ODD, **changes)
    (fast, batch, _), (plain, _, _) = (with_batch(preset, task(), compile=c, **settings) for c in (True, False))
    perturb(fast.policy)
    settle_twohots(fast.policy)
    for step in range(1, 4):
        for name in ("policy", "optimizers"):  # so that rounding cannot build up
            getattr(plain, name).load_state_dict(getattr(fast, name).state_dict())
        for learner in (fast, plain):
            learner.optimizers.set_learning_rates(dict.fromkeys(learner.optimizers.groups, step * 1e-3))
        batch = batch._replace(reward=torch.randn_like(batch.reward))
        noise, before = plain.draw_noise(batch, None, plain.policy.explorer is not None), weights(plain)
        assert_close(
            fast.fast_path.update(fast.update, step, batch, noise), plain.update(batch, noise), rtol=2e-4, atol=2e-5
        )
        for name, group in plain.optimizers.groups.items():
            assert (fast.optimizers.groups[name].momentum - group.momentum).norm() <= 2e-3 * group.momentum.norm(), name
        moved, expected = (
            torch.cat([(value - before[name]).flatten() for name, value in weights(each).items()])
            for each in (fast, plain)
        )
        assert (moved - expected).norm() < 0.02 * expected.norm()
    assert len(fast.fast_path.captured["update"].recordings) == 1


@pytest.mark.parametrize("preset", ["MlpPolicy", *VERSIONS])
def test_acting_is_that_of_the_plain_modules_for_any_number_of_envs(preset):
    model, rng = tiny(preset, compile=True), np.random.default_rng(0)
    perturb(model.policy)
    for count in (1, 3, 9):
        state = None
        for observation in rng.normal(size=(4, count, 4)):
            starts = rng.random(count) < 0.3
            expected = model.policy.predict(observation, state, starts, deterministic=True)
            action, state = model.predict(observation, state, starts, deterministic=True)
            assert_close((action, state), expected, rtol=1e-4, atol=1e-5)
    assert len(recordings(model, "act")) == 3


def test_a_run_that_is_resumed_on_either_side_of_the_switch_is_exact(monkeypatch, tmp_path):
    monkeypatch.setattr(fast_path, "UPDATES_BEFORE_COMPILING", 6)
    whole, parts = tiny(env=Reach()), tiny(env=Reach())
    for steps in (20, 30, 20):
        whole.learn(steps, reset_num_timesteps=False)
        parts.learn(steps, reset_num_timesteps=False)
        parts.save(tmp_path / "agent")
        parts.save_replay_buffer(tmp_path / "replay")
        parts = Dreamer.load(tmp_path / "agent", parts.env, force_reset=False)
        parts.load_replay_buffer(tmp_path / "replay", truncate_last_traj=False)
    assert recordings(whole)
    assert same(weights(whole), weights(parts))


def test_weights_that_are_moved_frozen_or_swapped_are_followed():
    model, observation = tiny(compile=True).learn(20), np.ones(4)
    actor = model.policy.actor_critic.actor
    model.policy.load_from_vector(0.5 * model.policy.parameters_to_vector())
    actor[1].requires_grad_(False)
    before = copy.deepcopy(actor)
    model.learn(20, reset_num_timesteps=False)
    assert torch.equal(actor[1].weight, before[1].weight)
    assert not torch.equal(actor[-1].weight, before[-1].weight)
    model.predict(observation, deterministic=True)
    actor[3] = nn.Tanh()
    assert_close(
        *(each.predict(observation, deterministic=True) for each in (model, model.policy)), rtol=1e-4, atol=1e-5
    )


class Counting(nn.SiLU):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@pytest.mark.parametrize("by_hook", [False, True])
def test_a_users_own_layer_or_hook_runs_at_every_call(by_hook, monkeypatch):
    monkeypatch.setattr(fast_path, "UPDATES_BEFORE_COMPILING", 0)
    model, layer = tiny().learn(20), Counting()
    critic = model.policy.actor_critic.critic.mlp
    assert recordings(model)
    if by_hook:
        critic.register_forward_hook(lambda _, __, output: output + 0 * layer(output))
    else:
        critic[3] = layer
    model.train(1)
    first = layer.calls
    model.train(3)
    assert layer.calls == 4 * first > 0


def test_a_layer_that_cannot_be_recorded_warns_once_and_loses_no_update():
    def run(compile):
        model = tiny(compile=compile)
        model._trainer.learner.fast_path.captured["act"] = model.policy.act
        model.policy.world_model.continue_head.register_forward_hook(lambda _, __, x: x + 0 * x.sum().item())
        return weights(model.learn(30))

    with pytest.warns(UserWarning, match="without its fast path") as caught:
        after_failure = run(True)
    assert len(caught) == 1
    assert same(after_failure, run(False))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_one_line_says_so_and_training_is_plain(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(fast_path, "kernels", library.functools.cache(library.kernels.__wrapped__))
    with pytest.warns(UserWarning, match="C\\+\\+ compiler") as caught:
        model = tiny(compile=True).learn(30)
    assert [str(warning.message).count("\n") for warning in caught] == [0]
    assert same(weights(model), weights(tiny(compile=False).learn(30)))
