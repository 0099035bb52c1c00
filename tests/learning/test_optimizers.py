import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sb3_dreamer.config.settings import OptimizerSettings
from sb3_dreamer.learning.optimizers import Optimizers

ADAM = OptimizerSettings("adam", 1e-5, max_grad_norm=0.5, adaptive_clip=0, weight_decay=0, warmup_updates=0)
LAPROP = OptimizerSettings("laprop", 1e-8, max_grad_norm=0, adaptive_clip=0.3, weight_decay=0, warmup_updates=3)


def optimize(rate=0.1, **modules):
    optimizers = Optimizers(modules)
    optimizers.set_learning_rates(dict.fromkeys(modules, rate))
    return optimizers


@pytest.mark.parametrize("scale_loss", [False, True])
def test_adam_matches_pytorch_with_each_part_clipped_on_its_own_unscaled_norm(scale_loss):
    ours = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)])
    theirs = copy.deepcopy(ours)
    optimizers, reference = optimize(large=ours[0], small=ours[1]), torch.optim.Adam(theirs.parameters(), 0.1, eps=1e-5)
    for x in torch.randn(6, 3):
        metrics = optimizers.minimize(
            30 * ours[0](x).square().sum() + 0.01 * ours[1](x).square().sum(), ADAM, scale_loss
        )
        reference.zero_grad()
        (30 * theirs[0](x).square().sum() + 0.01 * theirs[1](x).square().sum()).backward()
        norms = [nn.utils.clip_grad_norm_(layer.parameters(), 0.5) for layer in theirs]
        reference.step()
        assert_close([metrics["large_grad_norm"], metrics["small_grad_norm"]], norms, rtol=1e-3, atol=1e-5)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def test_laprop_with_adaptive_clipping_and_warm_up_follows_its_definition():
    layer = nn.Linear(3, 2)
    nn.init.zeros_(layer.bias)
    optimizers = optimize(part=layer)
    state = [[weight.detach().double().numpy().copy(), 0, 0] for weight in layer.parameters()]
    for n, size in enumerate([5.0, 0.01, 2.0, 1e-4, 0.3, 9.0], 1):
        gradients = [size * torch.randn_like(weight) for weight in layer.parameters()]
        optimizers.minimize(sum((w * g).sum() for w, g in zip(layer.parameters(), gradients, strict=True)), LAPROP)
        for entry, gradient in zip(state, gradients, strict=True):
            theta, m, nu = entry
            g = gradient.double().numpy()
            g = g / max(1, np.linalg.norm(g) / (0.3 * max(1e-3, np.linalg.norm(theta))))
            nu = 0.999 * nu + 0.001 * g**2
            m = 0.9 * m + 0.1 * g / (np.sqrt(nu / (1 - 0.999**n)) + 1e-20)
            entry[:] = theta - 0.1 * min(1, (n - 1) / 3) * m / (1 - 0.9**n), m, nu
        for weight, (theta, _, _) in zip(layer.parameters(), state, strict=True):
            np.testing.assert_allclose(weight.detach(), theta, atol=2e-5)


def test_weight_decay_does_not_depend_on_the_learning_rate():
    layer = nn.Linear(3, 2)
    expected = 0.75 * layer.weight.detach()
    optimize(rate=0, part=layer).minimize(layer.weight.sum(), dataclasses.replace(ADAM, weight_decay=0.25))
    assert_close(layer.weight, expected)


@pytest.mark.parametrize("settings", [dataclasses.replace(ADAM, weight_decay=0.1), LAPROP])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_non_finite_gradient_skips_the_update_and_halves_the_loss_scale(settings, bad):
    first, second = nn.Linear(3, 2), nn.Linear(3, 2)
    optimizers = optimize(first=first, second=second)
    optimizers.minimize(first.weight.sum() + second.weight.sum(), settings, True)
    everything = nn.ModuleList([first, second, optimizers])
    expected = copy.deepcopy(everything.state_dict())
    expected["2.skipped"] += 1
    expected["2.skipped_in_a_row"] += 1
    expected["2.loss_scale"] /= 2
    assert optimizers.minimize(bad * first.weight.sum() + second.weight.sum(), settings, True)["skipped_updates"] == 1
    assert_close(everything.state_dict(), expected, rtol=0, atol=0)
