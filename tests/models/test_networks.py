"""The layers against direct transcriptions of their definitions."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.testing import assert_close

from sb3_dreamer import DreamerPolicy
from sb3_dreamer.config.resolve import resolve
from sb3_dreamer.maths.records import State
from sb3_dreamer.models.blocks.layers import TransposedConv, UpsampledConv
from tests.helpers import VERSIONS, perturb

IMAGE = spaces.Box(0, 255, (3, 64, 64), np.uint8)
VECTOR = spaces.Box(-1, 1, (5,))


def policy_of(preset, space=VECTOR, size="tiny", **changes):
    architecture = resolve(preset, {"size": size, "policy_kwargs": changes})["policy_kwargs"]
    return DreamerPolicy(space, spaces.Box(-1, 1, (2,)), **architecture)


def rms_silu(y, gain):
    y = gain * y / (y.square().mean() + 1e-4).sqrt()
    return y * y.sigmoid()


def gate(h, reset, candidate, update):
    keep = (update - 1).sigmoid()
    return keep * (reset.sigmoid() * candidate).tanh() + (1 - keep) * h


def test_the_block_gru_follows_its_definition():
    cell = policy_of("dreamer-v3").world_model.rssm.cell
    perturb(cell)
    h, z, a = torch.randn(32), torch.randn(32), torch.randn(2)
    inputs = [(cell.recurrent_input, h), (cell.stochastic_input, z), (cell.action_input, a)]
    shared = torch.cat([rms_silu(layer[0].weight @ x + layer[0].bias, layer[1].weight) for layer, x in inputs])
    eighths = [slice(4 * j, 4 * j + 4) for j in range(8)]
    y = [
        torch.cat([cell.own.weight[j], cell.shared.weight[part]], 1) @ torch.cat([h[part], shared])
        for j, part in enumerate(eighths)
    ]
    y = rms_silu(torch.cat(y) + cell.shared.bias, cell.activation[0].weight)
    expected = [
        gate(h[part], *(cell.gates.weight[j] @ y[part] + cell.gates.bias[j]).chunk(3)) for j, part in enumerate(eighths)
    ]
    assert_close(cell(h[None], z[None], cell.embed_action(a[None]))[0], torch.cat(expected))


def test_the_plain_gru_is_pytorchs():
    cell = policy_of("dreamer-v1").world_model.rssm.cell
    perturb(cell)
    reference = nn.GRUCell(32, 32)
    reference.weight_ih, reference.bias_ih = cell.from_input.parameters()
    reference.weight_hh, reference.bias_hh = cell.from_state.parameters()
    h, z, a = torch.randn(3, 32), torch.randn(3, 8), torch.randn(3, 2)
    assert_close(cell(h, z, a), reference(cell.input(torch.cat([z, a], -1)), h))


def assert_same_function(ours, reference, layer, x):
    results = []
    for function in (ours, reference):
        y = function(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])])
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_folded_convolution_equals_upsampling_and_then_convolving():
    layer, x = UpsampledConv(4, 3, 5, 1, 2), torch.randn(2, 4, 3, 6, requires_grad=True)
    assert_same_function(layer, lambda x: nn.Conv2d.forward(layer, nn.Upsample(scale_factor=2)(x)), layer, x)


def test_the_shortcut_for_one_pixel_equals_the_transposed_convolution():
    layer, x = TransposedConv(4, 3, 5, 2), torch.randn(2, 4, 1, 1, requires_grad=True)
    assert_same_function(layer, lambda x: nn.ConvTranspose2d.forward(layer, x), layer, x)


def test_the_normalized_gru_has_one_norm_across_its_gates():
    cell = policy_of("dreamer-v2").world_model.rssm.cell
    perturb(cell)
    h, z, a = torch.randn(32), torch.randn(32), torch.randn(2)
    y = cell.gates(torch.cat([nn.functional.elu(cell.input[0](torch.cat([z, a]))), h]))
    y = cell.norm.weight * (y - y.mean()) / (y.var(correction=0) + 1e-3).sqrt() + cell.norm.bias
    assert_close(cell(h[None], z[None], a[None])[0], gate(h, *y.chunk(3)))


@pytest.mark.parametrize("preset", VERSIONS)
def test_a_first_row_forgets_the_state_and_the_action(preset):
    rssm = policy_of(preset).world_model.rssm
    perturb(rssm)
    embedding, noise = torch.randn(1, 32).expand(2, 32), torch.rand(1, 8).expand(2, 8)
    state, action = State(torch.randn(2, 32), torch.randn(2, rssm.latent.size)), torch.randn(2, 2)
    after = rssm.observe_step(state, embedding, action, torch.tensor([True, False]), noise)
    from_zeros = rssm.imagine_step(rssm.initial(1, "cpu"), torch.zeros(1, 2), None)
    assert_close(after.recurrent[0], from_zeros.recurrent[0])
    assert after.recurrent[0].any()
    assert_close(after.recurrent[1], rssm.imagine_step(state, action, None).recurrent[1])


def test_v3_first_predicts_exactly_zero_reward_and_value():
    policy, features = policy_of("dreamer-v3"), torch.randn(9, 64)
    for head in (policy.world_model.reward_head, policy.actor_critic.critic, policy.actor_critic.slow_critic):
        assert torch.equal(head.predict(features), torch.zeros(9))


def test_a_twohot_head_starts_at_zero_under_any_preset():
    head = policy_of("dreamer-v1", critic_head="twohot").actor_critic.critic
    assert not head.predict(torch.randn(9, 40)).any()


def test_v3_weights_are_truncated_normals_scaled_by_the_whole_fan_in():
    policy = policy_of("dreamer-v3", IMAGE, "1m")
    rssm = policy.world_model.rssm
    for weight, std in [
        (rssm.prior_net[0].weight, 512**-0.5),
        (rssm.cell.own.weight, (512 + 24 * 64) ** -0.5),
        (rssm.cell.shared.weight, (512 + 24 * 64) ** -0.5),
        (rssm.cell.gates.weight, 512**-0.5),
        (rssm.from_embedding.weight, (512 + 256) ** -0.5),
        (policy.world_model.encoder.convs["image0"][4].weight, (25 * 8) ** -0.5),
        (policy.actor_critic.actor[-1].weight, 0.01 * 64**-0.5),
    ]:
        assert weight.std().item() == pytest.approx(std, rel=0.08)
        assert weight.abs().max() <= 2 * 1.1369 * std
    assert not any(value.any() for name, value in policy.named_parameters() if name.endswith("bias"))


def test_v1_weights_are_glorot_with_an_orthogonal_recurrence():
    rssm = policy_of("dreamer-v1", size=None).world_model.rssm
    assert rssm.prior_net[0].weight.abs().max().item() == pytest.approx(math.sqrt(6 / 400), rel=0.01)
    assert_close(rssm.cell.from_state.weight.T @ rssm.cell.from_state.weight, torch.eye(200))


def test_v1_convolutions_have_the_published_shapes():
    model = policy_of("dreamer-v1", IMAGE, None).world_model
    shapes = []
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.register_forward_hook(lambda _, __, output: shapes.append(tuple(output.shape[1:3])))
    assert model.encoder({"image0": torch.zeros(1, 64, 64, 3)}).shape == (1, 1024)
    model.decoder(model.rssm.initial(1, "cpu"))
    assert shapes == [(32, 31), (64, 14), (128, 6), (256, 2), (128, 5), (64, 13), (32, 30), (3, 64)]


@pytest.mark.parametrize("conv", ["unpadded", "strided", "pooled"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 7, 12), (84, 84, 4), (50, 101, 3)])
def test_every_conv_family_takes_images_of_any_size(conv, shape):
    model = policy_of("MlpPolicy", spaces.Box(0, 255, shape, np.uint8), conv=conv).world_model
    assert model.encoder({"image0": torch.zeros(2, 3, *shape)}).shape == (2, 3, model.encoder.size)
    state = State(torch.zeros(2, 3, model.rssm.recurrent_size), torch.zeros(2, 3, 8))
    assert model.decoder(state)["image0"].shape == (2, 3, *shape)


@pytest.mark.parametrize("kind", ["gaussian", "symlog", "twohot"])
def test_a_head_fitted_to_a_raw_value_predicts_that_value(kind):
    head = policy_of("MlpPolicy", reward_head=kind).world_model.reward_head
    output, target = torch.zeros(1, head.outputs, requires_grad=True), torch.tensor([-37.5])
    optimizer = torch.optim.Rprop([output], lr=0.1, step_sizes=(1e-7, 1))
    for _ in range(150):
        optimizer.zero_grad()
        head.loss(output, target).backward()
        optimizer.step()
    assert head.mean(output).item() == pytest.approx(-37.5, rel=1e-3)


@pytest.mark.parametrize(("norm", "spread"), [("layer", 0.25), ("rms", 0.25), ("none", 1.0)])
def test_hidden_weights_start_small_only_where_a_norm_undoes_that(norm, spread):
    torch.manual_seed(0)
    actor = policy_of("MlpPolicy", size="small", norm=norm).actor_critic.actor
    *hidden, _ = (layer for layer in actor if isinstance(layer, nn.Linear))
    assert [layer.weight.std().item() * layer.in_features**0.5 for layer in hidden] == pytest.approx([spread] * 2, 0.03)
    gains = [layer.weight.unique().item() for layer in actor if isinstance(layer, nn.LayerNorm | nn.RMSNorm)]
    assert gains == ([] if norm == "none" else [2, 2])


def test_the_gain_of_norms_leaves_the_recurrent_cell_alone():
    cell = policy_of("MlpPolicy", norm_gain=3).world_model.rssm.cell
    assert [layer.weight.unique().item() for layer in cell.modules() if isinstance(layer, nn.LayerNorm)] == [1, 1]
