import math

import pytest
import torch
from torch.testing import assert_close

from sb3_dreamer.maths.transforms import symexp, symlog, twohot_bins, twohot_loss, twohot_mean

BINS = twohot_bins()


def twohot_weights(target):
    """With uniform logits, the loss's gradient is 1/255 minus the target's weights."""
    logits = torch.zeros(255, dtype=torch.float64, requires_grad=True)
    twohot_loss(logits, torch.tensor([target], dtype=torch.float64), BINS.double()).backward()
    return 1 / 255 - logits.grad


def test_symlog_and_symexp_have_known_values():
    raw, squashed = torch.tensor([1 - math.e**2, 0, math.e - 1]), torch.tensor([-2.0, 0, 1])
    assert_close(symlog(raw), squashed)
    assert_close(symexp(squashed), raw)


def test_symexp_has_the_right_slope_at_zero_too():
    x = torch.tensor([-1.0, 0.0, 2.0], requires_grad=True)
    symexp(x).sum().backward()
    assert_close(x.grad, torch.tensor([math.e, 1, math.e**2]))


def test_bins_are_exponentially_spaced_and_mirrored_exactly():
    assert torch.equal(BINS, -BINS.flip(0))
    assert BINS[127] == 0
    assert BINS[[128, 254]].tolist() == pytest.approx([math.expm1(40 / 254), math.expm1(20)])


def test_a_target_is_shared_between_its_neighbours_in_raw_space():
    below, above = math.expm1(15 * 40 / 254), math.expm1(16 * 40 / 254)  # 9.6 and 11.4
    expected = torch.zeros(255, dtype=torch.float64)
    expected[142], expected[143] = (above - 10) / (above - below), (10 - below) / (above - below)
    assert_close(twohot_weights(10.0), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("target", "bin_index"), [(0.0, 127), (1e12, 254), (-1e12, 0)])
def test_a_target_on_a_bin_or_past_the_end_is_one_hot(target, bin_index):
    assert twohot_weights(target)[bin_index] == pytest.approx(1)


@pytest.mark.parametrize("target", [-1234.5, -0.01, 0.3, 7.0, 1e6])
def test_encoding_a_value_and_reading_it_back_returns_it(target):
    logits = twohot_weights(target).round(decimals=12).abs().log().float()
    assert twohot_mean(logits, BINS).item() == pytest.approx(target, rel=1e-4)


def test_uniform_logits_predict_exactly_zero():
    assert torch.equal(twohot_mean(torch.full((3, 255), 0.7), BINS), torch.zeros(3))
