"""Which entries may be maps."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_dreamer.spaces.maps import find_map
from sb3_dreamer.spaces.observations import ObservationCodec


def layout_of(space):
    return find_map(ObservationCodec(space))


@pytest.mark.parametrize(
    ("space", "shape", "planes"),
    [
        (spaces.Box(0, 3, (5, 7), np.int64), (1, 1, 5, 7), 3),
        (spaces.Box(1, 4, (5, 7), np.int64), (1, 1, 5, 7), 4),
        (spaces.Box(-1, 1, (6, 7), np.int8), (1, 1, 6, 7), 2),
        (spaces.Box(0, 1000, (5, 5), np.int32), (1, 1, 5, 5), 8),
        (spaces.Box(0, 1, (5, 5)), (1, 1, 5, 5), 4),
        (spaces.Box(0, 1, (10, 10, 4), bool), (1, 4, 10, 10), 4),
        (spaces.Box(0, 1, (2, 6, 6)), (1, 2, 6, 6), 2),
        (spaces.Box(0, 1, (75,)), (2, 3, 5, 5), 3),
        (spaces.Box(0, 2, (16,), np.int8), (1, 1, 4, 4), 2),
        (spaces.Box(0, 255, (3, 8, 8), np.uint8), (1, 3, 8, 8), 10),
        (spaces.Box(0, 255, (20, 20), np.uint8), (1, 1, 20, 20), 4),
        (spaces.MultiBinary((2, 6, 6)), (1, 2, 6, 6), 2),
        (spaces.MultiDiscrete([4] * 49), (1, 1, 7, 7), 3),
    ],
)
def test_grids_of_few_codes_may_be_maps(space, shape, planes):
    layout = layout_of(space)
    assert (layout.places.shape, layout.planes) == (shape, planes)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.inf, np.inf, (5, 5)),
        spaces.Box(0, 1, (3, 3), np.int8),
        spaces.Box(0, 1, (16,)),
        spaces.Box(0, 1, (26,)),
        spaces.Box(0, 5, (75,)),
        spaces.Box(0, 3, (30, 30), np.int8),
        spaces.Box(0, 1, (2, 2, 5, 5)),
        spaces.Box(0, 0, (5, 5), np.int8),
        spaces.Box(0, 255, (64, 64, 3), np.uint8),
        spaces.Discrete(25),
        spaces.MultiDiscrete([2] * 25 + [9] * 11),
    ],
    ids=str,
)
def test_other_entries_are_not(space):
    assert layout_of(space) is None


def test_the_largest_layers_of_a_dict_are_stacked_in_their_own_layouts():
    entries = dict(a=(3,), b=(5, 6, 2), c=(4, 4), d=(5, 6))
    space = spaces.Dict({key: spaces.Box(0, 1, shape, np.int8) for key, shape in entries.items()}, seed=0)
    codec, seen = ObservationCodec(space), space.sample()
    read = codec.vector(seen)[find_map(codec).places[0]]
    np.testing.assert_array_equal(read, [seen["b"][..., 0], seen["b"][..., 1], seen["d"]])
