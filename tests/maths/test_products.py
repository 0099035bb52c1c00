import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from sb3_dreamer.maths import products
from tests.helpers import VERSIONS, tiny

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


@pytest.fixture(autouse=True, params=[False, True], ids=["MKL", "oneDNN"])
def onednn(request, monkeypatch):
    monkeypatch.setattr(products, "PREFER_ONEDNN", request.param)
    monkeypatch.setattr(products, "_SMALLEST_PRODUCT", 0)
    return request.param


def with_gradients(function, *inputs):
    y = function(*inputs)
    return y, *torch.autograd.grad(y.sin().sum(), [x for x in inputs if x is not None and x.requires_grad])


@pytest.mark.parametrize(("inputs", "outputs"), [(7, 3), (3, 7), (5, 1)])
@pytest.mark.parametrize("trained", [(1, 1, 1), (1, 0, 0), (0, 1, 1), (1, 1, None)])
def test_linear_equals_pytorchs(inputs, outputs, trained, onednn):
    tensors = [torch.randn(4, 6, 2 * inputs)[..., ::2], torch.randn(outputs, inputs), torch.randn(outputs)]
    tensors = [None if flag is None else x.requires_grad_(bool(flag)) for x, flag in zip(tensors, trained, strict=True)]
    result = with_gradients(products.linear, *tensors)
    assert ("OneDNN" in result[0].grad_fn.name()) == onednn
    assert_close(result, with_gradients(F.linear, *tensors))


@pytest.mark.parametrize("rows", [32, 5])
def test_block_linear_equals_a_block_diagonal_matrix(rows):
    def dense(x, weight, bias):
        return F.linear(x, torch.block_diag(*weight), bias.flatten()).view(rows, 8, 3)

    x = torch.randn(rows, 50)[:, :40]  # as the recurrent share of a feature vector is
    tensors = [tensor.requires_grad_() for tensor in (x, torch.randn(8, 3, 5), torch.randn(8, 3))]
    assert_close(with_gradients(products.block_linear, *tensors), with_gradients(dense, *tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("leading", [(6,), (2, 3), (4, 2, 3)])
def test_an_activation_may_overwrite_the_result(leading):
    x, weight = torch.randn(*leading, 5, requires_grad=True), torch.randn(7, 5, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(F.elu(linear(x, weight, None), inplace=True).sum(), [x, weight])
        for linear in (products.linear, F.linear)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("preset", ["MlpPolicy", "dmc", *VERSIONS])
def test_every_kind_of_agent_trains_through_either_library(preset):
    model = tiny(preset, "Pendulum-v1", gradient_steps=1).learn(13)
    assert model._n_updates >= 3
    assert model.logger.name_to_value["train/skipped_updates"] == 0
