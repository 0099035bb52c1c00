"""Every expected value here is worked by hand. Discounts differ between steps, so a shift in time shows."""

import numpy as np
import pytest
import torch

from sb3_dreamer.maths.returns import imagined_targets, lambda_returns, percentiles, replayed_returns

REWARD = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
DISCOUNT = torch.tensor([[0.9], [0.5], [0.8], [0.25]])
VALUE = torch.tensor([[10.0], [20.0], [30.0], [40.0]])


def targets(convention, alive=1.0):
    first, *tensors = imagined_targets(REWARD, DISCOUNT, VALUE, torch.tensor([alive]), 0.6, 0.5, convention)
    return first, *(pytest.approx(tensor.flatten().tolist()) for tensor in tensors)


def test_lambda_runs_from_one_step_to_monte_carlo():
    assert lambda_returns(REWARD, DISCOUNT, VALUE, 0.0).flatten().tolist() == [10, 12, 27, 14]
    assert lambda_returns(REWARD, DISCOUNT, VALUE, 1.0).flatten().tolist() == pytest.approx([9.19, 9.1, 14.2, 14])


def test_a_future_value_leaves_out_the_reward_on_arrival():
    # R2 = 4 + .25 * 40;  R1 = 3 + .8 * (15 + 7);  R0 = 2 + .5 * (10 + 10.3)
    returns, weights = [12.15, 20.6, 14], [0.9, 0.45, 0.36]
    assert targets("future") == (0, returns, weights, returns, weights)


def test_an_arrival_value_includes_it_and_credits_an_action_with_the_next_return():
    # R2 = 3 + .8 * 40;  R1 = 2 + .5 * (15 + 17.5);  R0 = 1 + .6 * (10 + 9.125), with gamma for the replayed start
    assert targets("arrival") == (0, [12.475, 18.25, 35], [1, 0.6, 0.3], [18.25, 35], [1, 0.6])


def test_the_start_can_be_left_out():
    assert targets("arrival_after_start") == (1, [18.25, 35], [1, 0.5], [18.25, 35], [1, 0.5])


def test_nothing_follows_a_terminal_start():
    assert targets("arrival", alive=0.0)[1:3] == ([1, 18.25, 35], [1, 0, 0])
    assert targets("arrival_after_start", alive=0.0)[4] == [0, 0]


@pytest.mark.parametrize("convention", ["future", "arrival", "arrival_after_start"])
def test_weights_carry_no_gradient(convention):
    result = imagined_targets(REWARD, DISCOUNT.clone().requires_grad_(), VALUE, torch.ones(1), 0.6, 0.5, convention)
    assert result.credit.requires_grad
    assert not result.actor_weight.requires_grad
    assert not result.critic_weight.requires_grad


@pytest.mark.parametrize(
    ("last", "terminal", "expected"),
    [(False, False, [11.125, 16.5, 24]), (True, False, [11.5, 18, 24]), (True, True, [7.75, 3, 24])],
    ids=["episode goes on", "time limit bootstraps", "termination does not"],
)
def test_replayed_returns_tell_time_limits_from_terminations(last, terminal, expected):
    def flag(value):
        return torch.tensor([[False], [False], [value], [False]])

    # G2 = 4 + .5 * 40;  G1 = 3 + .5 * (15 + 12), or 3 + .5 * 30, or 3;  G0 = 2 + .5 * (10 + G1 / 2)
    returns = replayed_returns(REWARD, flag(last), flag(terminal), VALUE, 0.5, 0.5)
    assert returns.flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("size", [1, 2, 37])
def test_percentiles_match_numpy(size):
    x = torch.randn(size, 3)
    assert percentiles(x, 0.05, 0.95).tolist() == pytest.approx(np.percentile(x.numpy(), [5, 95]), abs=1e-6)
