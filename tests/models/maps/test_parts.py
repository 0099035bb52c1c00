"""The view and the rules, against values worked out cell by cell."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from sb3_dreamer.config.resolve import resolve_architecture
from sb3_dreamer.models.blocks.layers import LayerFactory
from sb3_dreamer.models.maps.rules import Rules
from sb3_dreamer.models.maps.view import View
from sb3_dreamer.spaces.maps import MapLayout

HEIGHT, WIDTH = 5, 8
LAYOUT = MapLayout("vector", np.arange(HEIGHT * WIDTH).reshape(1, 1, HEIGHT, WIDTH), 2, False)


def new_rules(is_single=(0, 0)):
    torch.manual_seed(0)
    rules = Rules(LayerFactory(resolve_architecture({})), LAYOUT, 3)
    rules.is_single.copy_(torch.tensor(is_single))
    return rules


def drawn(rules, logits, count=20_000):
    uniform = torch.rand(count, 2, generator=torch.Generator().manual_seed(0))
    return rules.sample(logits.expand(count, -1, -1), uniform).view(count, 2, -1)


@pytest.mark.parametrize("place", [(0, 0), (2, 3), (4, 6), None])
def test_the_view_holds_what_lies_around_the_agent_or_else_the_middle(place):
    things, planes = [(0, 1), (1, 4), (3, 3), (4, 7), (4, 0)], torch.zeros(2, HEIGHT, WIDTH)
    view, (row, column) = View(LAYOUT), place or (2, 4)
    view.agent[0] = 1
    planes[0, row, column] = place is not None
    expected = torch.zeros(5, 2, 5)  # rows, planes, columns
    expected[2, 0, 2] = place is not None
    for y, x in things:
        planes[1, y, x] = expected[2 + np.clip(y - row, -2, 2), 1, 2 + np.clip(x - column, -2, 2)] = 1
    around, centers, counts, edges = view(planes.flatten()).split([50, 4, 2, 4])
    assert_close(around, expected.flatten())
    assert_close(centers[2:], torch.tensor([2.4 / 4 * 3 - 1.5, 3 / 7 * 3 - 1.5]))
    assert_close(counts.expm1(), torch.tensor([float(place is not None), 5]))
    assert edges.tolist() == [row == 0, row == 4, column == 0, column == 7]


def test_the_rules_begin_with_a_padded_convolution():
    rules, seen = new_rules(), []
    planes = (torch.rand(3, 2, HEIGHT, WIDTH) < 0.3).float()
    rules.nearby.register_forward_hook(lambda *arguments: seen.append(arguments[-1]))
    logits = rules(planes.flatten(1), torch.zeros(3, 3), torch.ones(()))
    kernel = rules.nearby.weight.view(-1, 5, 5, 2).movedim(-1, 1)
    assert_close(seen[0], F.conv2d(planes, kernel, padding=2).flatten(2).mT)
    assert torch.equal(rules.sample(logits, None), planes.flatten(1)), "at first it expects no change"


def test_each_flag_is_drawn_with_its_chance_and_a_thing_that_may_go_either_way_stays_one_thing():
    chances = torch.zeros(2, HEIGHT * WIDTH)
    chances[0, [3, 4, 11, 30]] = torch.tensor([0.7, 0.2, 0.1, 1])
    chances[1] = torch.linspace(0, 1, HEIGHT * WIDTH)
    flags = drawn(new_rules(), chances.logit(1e-9).clamp(max=30))
    assert_close(flags.mean(0), chances, atol=0.015, rtol=0)
    assert (flags[:, 0].sum(-1) == 2).all()


def test_a_single_plane_has_at_most_one_flag_and_its_surprise_is_that_of_the_draws():
    rules, logits = new_rules((1, 0)), torch.full((1, 2, HEIGHT * WIDTH), -30.0)
    logits[0, 0, :2], logits[0, 1, 5] = torch.tensor([6.0, 3.0]).log(), 0  # the odds against no flag
    flags = drawn(rules, logits)
    assert flags[:, 0].sum(-1).max() == 1
    assert_close(flags[:, 0, :2].mean(0), torch.tensor([0.6, 0.3]), atol=0.015, rtol=0)
    assert rules.sample(logits, None).nonzero().tolist() == [[0, 0]]
    # The last has two flags, which the survey has yet to see.
    for (cells, chance), other in itertools.product([([0], 0.6), ([1], 0.3), ([], 0.1), ([0, 1], 18 / 28)], (0, 1)):
        planes = torch.zeros_like(logits)
        planes[0, 0, cells], planes[0, 1, 5] = 1, other
        assert float(rules.surprise(logits, planes.flatten(1))) == pytest.approx(-np.log(chance / 2), abs=1e-5)
