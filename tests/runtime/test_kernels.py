"""Each kernel against PyTorch, values and gradients, over odd shapes and layouts."""

import math
import random

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from sb3_dreamer.runtime.captured import NotRecordable
from sb3_dreamer.runtime.native import library
from sb3_dreamer.runtime.native.program import Program

SIZES = [1, 2, 3, 5, 7, 8, 13, 16, 17, 33, 65, 130]
EDGES = [0.0, 1e-30, 1e-9, 1e-3, 0.2, 0.26, 0.7, 1.0, 5.0, 19.0, 21.0, 80.0, 200.0, 1e30, math.inf, math.nan]


def awkward(rng, *shape):
    """Give random numbers whose axes are shuffled in memory, with gaps or without."""
    order, step = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 1, 2])
    padded = torch.randn([step * shape[axis] + rng.choice([0, 0, 3]) for axis in order])
    return padded[tuple(slice(0, step * shape[axis], step) for axis in order)].movedim(tuple(range(len(order))), order)


def with_gradients(function):
    def run(*inputs):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
            result = function(*leaves)
            if not result.requires_grad:
                return [result]
            wanted = [x for x in leaves if x.requires_grad]
            weights = torch.arange(result.numel()).view(result.shape) % 7 - 2.5
            return [result.detach(), *torch.autograd.grad((result * weights).sum(), wanted, materialize_grads=True)]

    return run


def check(function, *inputs, kernels=None, in_pytorch=0):
    """Record on some numbers, and compare on others."""
    function = with_gradients(function)
    program = Program(kernels or library.kernels(), function, inputs)
    for x in inputs:
        x.copy_(torch.randn(x.shape) if x.is_floating_point() else x.flip(-1))
    for found, expected in zip(program(), function(*inputs), strict=True):
        scale = max(expected.double().abs().max().item(), 1)
        assert_close(found, expected, rtol=1e-4, atol=2e-5 * scale)
    assert len(program.left_to_pytorch) == in_pytorch


ELEMENTWISE = {
    "arithmetic": lambda a, b: (torch.add(a, b, alpha=0.5) - 2 * a * b) / (2 - (-b.abs())) + (1 - a).square(),
    "powers": lambda a, b: (a.abs() + 1).sqrt() + (b.square() + 1).rsqrt() + (a.abs() + 1) ** 1.5 + 1 / (b.abs() + 1),
    "mixing": lambda a, b: torch.lerp(a, b, b.sigmoid()) + torch.addcmul(a, a, b, value=3),
    "choosing": lambda a, b: torch.where((a > b) & ~(a <= -1) | (b == 0), a, b).masked_fill(a < -2, 7.0),
    "limits": lambda a, b: a.clamp(-0.5, 0.3) + b.clamp(min=0.1) + a.maximum(b) - a.minimum(b) * b.sign(),
    "logarithms": lambda a, b: a.abs().log1p() * (b.square() + 0.1).log() + a.expm1() + b.exp(),
    "activations": lambda a, b: F.silu(a) + F.elu(b) + F.elu(a + b, inplace=True) + b.relu() * a.tanh() + F.softplus(a),
    "types": lambda a, b: ((a.double() + 1e9) - 1e9).float() * (b * 3).long() + ((a > 0).long() + 5) % 3,
    "squared error": lambda a, b: F.mse_loss(a, b.detach().expand_as(a), reduction="none"),
    "cross-entropy": lambda a, b: F.binary_cross_entropy_with_logits(a, (a < b).float(), reduction="none"),
    "joining": lambda a, b: torch.cat([a[..., ::2], b.expand_as(a), a], -1) * torch.stack([a, a], 1)[:, 1, :, :1],
    "padding": lambda a, b: F.pad((a + b).detach(), (2, 0)) + F.pad(a.detach(), (1, 1), value=3),
    "in place": lambda a, b: (a + 0).mul_(b.detach()).add_(1).div_(3),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_operations_broadcast_over_any_layout(name):
    rng = random.Random(name)
    for _ in range(6):
        shape = [rng.choice(SIZES[:5]), *rng.choices(SIZES, k=2)]
        check(ELEMENTWISE[name], awkward(rng, *shape), awkward(rng, *(rng.choice([1, size, size]) for size in shape)))
    check(ELEMENTWISE[name], torch.randn(1, 3, 1500), torch.randn(()))


@pytest.mark.parametrize(
    "function",
    [
        torch.exp,
        torch.expm1,
        torch.log,
        torch.log1p,
        torch.tanh,
        torch.sigmoid,
        torch.sqrt,
        F.softplus,
        F.elu,
        F.relu,
        lambda x: x.clamp(-1, 1),
        lambda x: x.nan_to_num(1, 2, 3),
        torch.isfinite,
        lambda x: x[:, None].softmax(-1),
    ],
)
def test_functions_are_accurate_at_the_edges_and_pass_nan_on(function):
    x = torch.cat([torch.tensor(EDGES), -torch.tensor(EDGES), torch.linspace(-30, 30, 2001)])
    assert_close(Program(library.kernels(), function, [x])(), function(x), rtol=1e-6, atol=1e-37, equal_nan=True)


REDUCTIONS = {
    "sum": lambda x, axis: x.sum(axis) + x.sum() + x.sum((0, 2), keepdim=True).mean(),
    "count": lambda x, axis: (x > 0).sum(axis),
    "mean": lambda x, axis: x.mean(axis, keepdim=True),
    "largest": lambda x, axis: x.amax(axis) + x.amax(axis, keepdim=True).sum(),
    "softmax": lambda x, axis: (30 * x).softmax(axis),
    "log_softmax": lambda x, axis: x.log_softmax(axis),
    "logsumexp": lambda x, axis: x.logsumexp(axis),
    "running": lambda x, axis: x.detach().cumsum(axis) + x.detach().sigmoid().cumprod(axis),
    "argmax with ties": lambda x, axis: x.round().argmax(axis),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_along_any_axis(name):
    rng = random.Random(name)
    for axis in [0, 1, 2, -1, -2] * 2:
        check(
            lambda x, axis=axis: REDUCTIONS[name](x, axis),
            awkward(rng, rng.choice(SIZES[:6]), *rng.choices(SIZES, k=2)),
        )


def test_a_long_sum_loses_no_precision():
    assert Program(library.kernels(), torch.sum, [torch.full((3_000_000,), 0.1)])() == pytest.approx(3e5, rel=1e-5)


AFTER_NORM = {
    "nothing": lambda y: y,
    "silu": F.silu,
    "silu and another use": lambda y: F.silu(y) + y,
    "silu of a part": lambda y: F.silu(y[:1]),
    "silu, summed": lambda y: F.silu(y).sum(-1),
    "silu, with no gradient": lambda y: F.silu(y).detach(),
}


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("after", AFTER_NORM)
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_norms(kind, after, trains):
    def norm(x, weight, bias):
        weight, bias = (weight, bias) if trains else (weight.detach(), bias.detach())
        return AFTER_NORM[after](
            F.layer_norm(x, x.shape[-1:], weight, bias)
            if kind == "layer"
            else F.rms_norm(x, x.shape[-1:], weight, 1e-4)
        )

    rng = random.Random(kind)
    for width in SIZES[2:]:
        check(norm, awkward(rng, 2, rng.choice(SIZES), width), torch.randn(width), torch.randn(width))


def check_products(kernels):
    def scan(x, weight):  # a weight that is used at each step has its gradient summed inside the products
        for _ in range(3):
            x = (x @ weight / len(weight) ** 0.5).tanh() + x
        return x

    rng = random.Random(0)
    for _ in range(25):
        rows, depth, columns = rng.choices([*SIZES, 300], k=3)
        inputs = awkward(rng, rows, depth), awkward(rng, columns, depth), awkward(rng, columns)
        check(F.linear, *inputs, kernels=kernels)
        check(
            torch.baddbmm,
            awkward(rng, 3, 1, columns),
            awkward(rng, 3, rows, 7),
            awkward(rng, 3, 7, columns),
            kernels=kernels,
        )
        check(scan, awkward(rng, rows, depth), awkward(rng, depth, depth), kernels=kernels)


def test_products():
    check_products(library.kernels())


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [4, 16])
def test_products_with_the_vectors_of_other_processors(lanes):
    check_products(library.build(["c++", "-std=c++17", "-O0", "-fPIC", "-w", f"-DLANES={lanes}"]))


def test_a_weight_that_changes_midway_is_packed_again():
    def twice(x, weight):
        weight = weight.detach().clone()
        first = x.detach() @ weight
        return first + x.detach() @ weight.mul_(2)

    check(twice, torch.randn(9, 5), torch.randn(5, 7))


def test_other_operations_run_in_pytorch_between_the_kernels():
    check(lambda x: (2 * x).sin().exp(), torch.randn(5, 3), in_pytorch=2)


def test_threads_change_no_bit():
    def layers(x, weight):
        for _ in range(12):
            x = F.silu(F.layer_norm(x @ weight, (200,), weight[0], weight[1])) + x[:16].matmul(weight).softmax(0).sum(0)
        return x

    program, results = (
        Program(library.kernels(), with_gradients(layers), [torch.randn(301, 200), torch.randn(200, 200)]),
        [],
    )
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append([x.clone() for x in program()])
    finally:
        torch.set_num_threads(1)
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_recording_changes_nothing_and_each_run_changes_it_once():
    layer, x, total = torch.nn.BatchNorm1d(3), torch.ones(4, 3), torch.zeros(3)
    with torch.no_grad():
        program = Program(library.kernels(), lambda x: total.add_(layer(x).sum(0) + 1), [x])
    assert total.tolist() == layer.running_mean.tolist() == [0, 0, 0]
    program(), program()
    assert_close((total, layer.running_mean), (torch.full((3,), 2.0), torch.full((3,), 0.19)), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0],
        lambda x: torch.from_numpy(x.numpy() + 1),
        torch.rand_like,
        lambda x: x * x.tolist()[0],
        lambda x: x + 1 if x.sum() > 0 else x,
    ],
)
def test_what_depends_on_values_or_chance_is_refused(function):
    with pytest.raises(NotRecordable):
        Program(library.kernels(), function, [torch.randn(3)])
