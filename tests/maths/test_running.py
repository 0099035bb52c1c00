import math

import pytest
import torch

from sb3_dreamer.maths.running import follow_root_mean_square


def test_a_root_mean_square_averages_its_first_batches_then_forgets_and_ignores_what_is_not_finite():
    size, seen = torch.ones(3), torch.zeros(())
    for squares in ([4, 0, 9], [28, 0, math.inf], [56, 0, math.nan]):
        follow_root_mean_square(size, seen, torch.tensor(squares).float(), rate=0.5, smallest=0.1)
    assert size.tolist() == pytest.approx([6, 0.1, 3])
