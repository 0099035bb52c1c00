import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from sb3_dreamer.config.resolve import resolve_architecture
from sb3_dreamer.models.blocks.pictures import Moments, PictureScaler
from tests.helpers import tiny
from tests.tasks import AnySpaces


def scaler(shape, **changes):
    return PictureScaler(resolve_architecture(changes), shape)


def test_each_square_becomes_its_mean_and_the_last_row_and_column_fill_theirs():
    pixels = torch.tensor([[0, 40, 200], [80, 120, 100], [10, 30, 255]], dtype=torch.uint8)[None, ..., None]
    shrinking = scaler((3, 3, 1), largest_image_side=2)
    assert_close(shrinking(pixels)[0, ..., 0], torch.tensor([[60, 150], [20, 255]]) / 255 - 0.5)
    restored = torch.tensor([[60.0, 60, 150], [60, 60, 150], [20, 20, 255]])
    assert_close(shrinking.inverse(shrinking(pixels))[0, ..., 0], restored)


@pytest.mark.parametrize("contrast", [20, 200])
def test_centring_leaves_only_what_changes_at_one_size(contrast):
    centring = scaler((8, 8, 3), center_images=True)
    pixels = torch.randint(50, (8, 8, 3), dtype=torch.uint8).repeat(1, 2, 1, 1, 1)
    pixels[0, 0, 2:6, 2:6] += contrast
    for _ in range(3):
        centring.follow(centring(pixels), lambda shares: shares)
    expected = torch.zeros(1, 2, 8, 8, 3)
    expected[0, :, 2:6, 2:6] = torch.tensor([1, -1]).view(2, 1, 1, 1) * (100 / 48) ** 0.5
    assert_close(centring(pixels), expected, atol=1e-3, rtol=1e-3)
    assert_close(centring.inverse(centring(pixels)), pixels.float(), atol=1e-3, rtol=0)


def test_the_moments_of_a_dot_give_its_place_in_its_own_channel():
    picture = torch.zeros(4, 16, 2)
    picture[3, 2, 1] = 8
    x, y = 2.5 / 8 - 1, 3.5 / 2 - 1
    assert_close(Moments(1, (4, 16, 2))(picture), torch.tensor([0, 1, 0, 3**0.5 * x, 0, 3**0.5 * y]))


def test_a_change_of_lighting_does_not_dwarf_the_move_of_a_dot():
    moments, pictures = Moments(1, (4, 4, 1)), torch.zeros(2, 1, 4, 4, 1)
    pictures[0, 0, 0, 0], pictures[1, 0, 0, 3] = 1, 1
    pictures[0] += 50
    pictures[1] -= 50
    moments.follow(pictures, lambda shares: shares)
    assert_close(moments(pictures)[:, 0], torch.tensor([[1.0, -1, -1], [-1, 1, -1]]), atol=0.01, rtol=0)


@pytest.mark.parametrize(("shape", "seen"), [((64, 64, 3), (32, 32, 3)), ((84, 84, 1), (28, 28, 1))])
def test_the_default_shrinks_pictures_itself_and_dreams_them_at_full_size(shape, seen):
    model = tiny(env=AnySpaces(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2))).learn(14)
    center = model.policy.world_model.preprocessor.pictures["image0"].center
    assert center.shape == seen
    assert center.any()
    assert (model.policy.world_model.encoder.moments["image0"].scale != 1).all()
    dream = model.imagine([np.zeros(shape, np.uint8)], None, [0, 1]).observations
    assert sorted(dream.shape[-3:]) == sorted(shape)
