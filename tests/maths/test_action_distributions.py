import math

import pytest
import torch
from scipy import stats
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

from sb3_dreamer.maths.action_distributions import (
    Categorical,
    ClippedGaussian,
    Gaussian,
    TanhGaussian,
    TruncatedGaussian,
)

CPU = torch.device("cpu")


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def test_the_gaussian_clips_its_action_but_scores_the_raw_draw():
    distribution, output = Gaussian(1), torch.tensor([0.5, 0.0])
    law = stats.norm(math.tanh(0.5), 0.9 * sigmoid(2) + 0.1)
    draw = distribution.draw(output, torch.tensor([2.0]))
    assert draw.item() == pytest.approx(law.mean() + 2 * law.std())
    assert distribution.action(draw).item() == 1
    assert distribution.log_prob(output, draw).item() == pytest.approx(law.logpdf(draw.item()))
    assert distribution.entropy(output, draw).item() == pytest.approx(law.entropy())


def test_the_tanh_gaussian_starts_wide_and_corrects_its_density():
    distribution, output = TanhGaussian(2), torch.tensor([1.0, -2.0, 0.0, 0.0])
    mean = 5 * (output[:2] / 5).tanh()
    draw = distribution.draw(output, torch.tensor([0.1, 0.2]))
    assert_close(draw, mean + 5.0001 * torch.tensor([0.1, 0.2]))
    law = TransformedDistribution(Normal(mean, 5.0001), TanhTransform())
    assert_close(distribution.log_prob(output, draw), law.log_prob(distribution.action(draw)).sum())
    assert_close(distribution.action(distribution.draw(output, None)), mean.tanh())


def test_the_tanh_gaussian_estimates_its_entropy_without_bias():
    distribution, output = TanhGaussian(1), torch.tensor([0.3, -5.0]).expand(50_000, 2)
    draw = distribution.draw(output, distribution.noise((50_000,), CPU, None))
    assert distribution.entropy(output, draw).mean().item() == pytest.approx(
        -distribution.log_prob(output, draw).mean().item(), abs=0.01
    )


@pytest.mark.parametrize(("mean", "raw_scale"), [(0.0, 0.0), (1.5, -3.0), (-0.4, 4.0)])
def test_the_truncated_gaussian_matches_scipy(mean, raw_scale):
    distribution, output = TruncatedGaussian(1), torch.tensor([mean, raw_scale])
    location, scale = math.tanh(mean), 2 * sigmoid(raw_scale / 2) + 0.1
    law = stats.truncnorm((-1 - location) / scale, (1 - location) / scale, location, scale)
    draw = distribution.draw(output, torch.tensor([0.3]))
    assert draw.item() == pytest.approx(law.ppf(0.3), abs=1e-5)
    assert distribution.log_prob(output, draw).item() == pytest.approx(law.logpdf(draw.item()), abs=1e-5)
    assert distribution.entropy(output, draw).item() == pytest.approx(law.entropy(), abs=1e-5)
    assert distribution.draw(output, None).item() == pytest.approx(location)


@pytest.mark.parametrize("distribution", [Gaussian(1), TanhGaussian(1), TruncatedGaussian(1)])
def test_continuous_actions_stay_in_bounds_and_pass_a_gradient(distribution):
    output = (3 * torch.randn(1000, 2)).requires_grad_()
    noise = distribution.noise((1000,), CPU, None)
    noise[:2, 0] = torch.tensor([0, 1 - 2**-24])
    action = distribution.action(distribution.draw(output, noise))
    assert action.abs().max() <= 1
    action.sum().backward()
    assert output.grad.isfinite().all()
    assert (output.grad[:, 0] >= 0).all()
    assert output.grad[:, 0].mean() > 0.01


def test_padded_classes_are_never_drawn_and_take_no_share_of_the_mixture():
    distribution, output = Categorical([[2, 4]], unimix=0.1), torch.zeros(8)
    output[0], output[7] = 50, 50  # class 0 of the first variable, class 3 of the second
    expected = torch.tensor([[0.95, 0.05, 0, 0], [0.025, 0.025, 0.025, 0.925]]).T
    assert_close(distribution.probs(output), [expected])
    draw = distribution.draw(output, torch.full((2,), 1 - 2**-24))
    assert draw.view(4, 2).argmax(0).tolist() == [1, 3]
    assert distribution.log_prob(output, draw).item() == pytest.approx(math.log(0.05 * 0.925))
    assert distribution.entropy(output, draw).item() == pytest.approx(stats.entropy(expected).sum())


@pytest.mark.parametrize(("distribution", "slopes"), [(Gaussian(3), [1, 1, 1]), (ClippedGaussian(3), [0, 1, 0])])
def test_only_the_published_gaussian_passes_a_gradient_through_its_clip(distribution, slopes):
    draw = torch.tensor([-1.5, 0.25, 3], requires_grad=True)
    action = distribution.action(draw)
    assert action.tolist() == [-1, 0.25, 1]
    assert torch.autograd.grad(action.sum(), draw)[0].tolist() == slopes
