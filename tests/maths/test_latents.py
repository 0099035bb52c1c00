import math

import pytest
import torch
from torch.distributions import Categorical, Normal, kl_divergence
from torch.testing import assert_close

from sb3_dreamer.maths.latents import CategoricalLatent, GaussianLatent

CPU = torch.device("cpu")


@pytest.mark.parametrize(("kind", "std"), [("softplus", math.log(1 + math.e) + 0.1), ("sigmoid", 1.3449187)])
def test_a_gaussian_sample_is_reparameterised(kind, std):
    latent, output = GaussianLatent(1, kind), torch.tensor([3.0, 1.0], requires_grad=True)
    sample = latent.sample(latent.parameters(output), torch.tensor([2.0]))
    assert sample.item() == pytest.approx(3 + 2 * std)
    sample.backward()
    assert output.grad[0] == 1
    assert output.grad[1] > 0
    assert latent.sample(latent.parameters(output), None).item() == 3


def test_gaussian_kl_and_entropy_are_summed_over_variables():
    latent, outputs = GaussianLatent(5, "softplus"), torch.randn(2, 7, 10)
    q, p = (Normal(output[:, :5], torch.log1p(output[:, 5:].exp()) + 0.1) for output in outputs)
    assert_close(latent.kl(*latent.parameters(outputs)), kl_divergence(q, p).sum(-1))
    assert_close(latent.entropy(latent.parameters(outputs[0])), q.entropy().sum(-1))


def test_categorical_kl_and_entropy_use_the_uniform_mixture():
    latent, outputs = CategoricalLatent(5, 3, 0.01), 8 * torch.randn(2, 7, 15)
    q, p = (Categorical(0.99 * output.view(7, 3, 5).mT.softmax(-1) + 0.01 / 3) for output in outputs)
    assert_close(latent.kl(*latent.parameters(outputs)), kl_divergence(q, p).sum(-1))
    assert_close(latent.entropy(latent.parameters(outputs[0])), q.entropy().sum(-1))


def test_categorical_samples_follow_the_mixture():
    latent = CategoricalLatent(1, 3, 0.3)
    parameters = latent.parameters(torch.tensor([0.75, 0.25, 0.0]).log().expand(40_000, 3))
    samples = latent.sample(parameters, latent.noise((40_000,), CPU, None))
    assert set(samples.unique().tolist()) == {0, 1}
    assert (samples.sum(-1) == 1).all()
    assert samples.mean(0).tolist() == pytest.approx([0.625, 0.275, 0.1], abs=0.01)


def test_a_categorical_sample_passes_the_gradient_of_its_probabilities():
    latent, output = CategoricalLatent(1, 2, 0.01), torch.zeros(2, requires_grad=True)
    sample = latent.sample(latent.parameters(output), torch.tensor([0.9]))
    assert sample.tolist() == [0, 1]
    sample[1].backward()
    assert output.grad.tolist() == pytest.approx([-0.99 / 4, 0.99 / 4])


def test_kl_stays_finite_when_a_class_has_no_probability():
    latent, output = CategoricalLatent(1, 2, 0.0), torch.tensor([[500.0, 0], [0, 500.0]], requires_grad=True)
    kl = latent.kl(*latent.parameters(output))
    kl.backward()
    assert kl.isfinite()
    assert output.grad.isfinite().all()


@pytest.mark.parametrize("latent", [GaussianLatent(4, "sigmoid"), CategoricalLatent(4, 3, 0.01)])
def test_half_precision_outputs_become_float32_and_samples_survive_storage(latent):
    parameters = latent.parameters(torch.randn(6, latent.input_size).bfloat16())
    assert parameters.dtype == torch.float32
    sample = latent.sample(parameters, latent.noise((6,), CPU, None))
    assert latent.compress(sample).shape == (6, 4)
    assert torch.equal(latent.expand(latent.compress(sample)), sample)
