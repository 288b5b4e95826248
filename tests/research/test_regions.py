import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.research.regions import RegionTower, find_regions, finding

pytestmark = pytest.mark.both_engines
RED, BLUE = (0.9, 0.1, 0.1), (0.1, 0.2, 0.9)
BAR, ELL = np.ones((4, 14), bool), np.indices((10, 10)).min(0) < 4


def picture(*patches):
    image = np.full((1, 41, 61, 3), 0.5, np.float32)
    for mask, color, row, column in patches:
        image[0, row : row + len(mask), column : column + mask.shape[1]][mask] = color
    return image


def test_touching_patches_of_two_colours_are_two_regions_and_a_speck_is_none():
    speck = np.ones((2, 2), bool)
    image = picture((BAR, RED, 3, 8), (ELL, BLUE, 7, 8), (speck, RED, 30, 50))
    first, second, spare = find_regions(image, 3)[0].numpy()
    np.testing.assert_allclose([first[finding.COLOR], second[finding.COLOR]], [BLUE, RED], 1e-5)
    np.testing.assert_allclose(second[finding.PLACE], [14.5 / 30 - 1, 4.5 / 20 - 1], 1e-5)
    assert not spare.any() and not np.any(find_regions(picture()))


def test_an_outline_is_the_same_turned_or_mirrored_and_differs_between_shapes():
    def outline(mask):
        return find_regions(picture((mask, RED, 9, 20)), 1).numpy()[0, 0, finding.OUTLINE]

    np.testing.assert_allclose(outline(np.rot90(ELL)), outline(ELL), atol=1e-4)
    np.testing.assert_allclose(outline(BAR.T), outline(BAR), atol=1e-4)
    assert np.linalg.norm(outline(BAR) - outline(ELL)) > 0.1


def test_the_pictures_of_a_batch_do_not_mix():
    images = np.concatenate([picture((BAR, RED, 37, 47)), picture((BAR, RED, 0, 0))])
    apart = np.concatenate([find_regions(image[None]) for image in images])
    np.testing.assert_allclose(find_regions(images), apart, atol=1e-6)


def test_a_towers_points_are_on_regions_and_its_moments_follow_what_moves():
    tower = RegionTower(num_channels=8, num_output_maps=2)
    alone = picture((BAR, RED, 3, 8))
    np.testing.assert_allclose(tower(alone), [[14.5 / 30 - 1, 4.5 / 20 - 1] * 2], 1e-5)

    def change(*still):
        images = [picture((BAR, RED, row, 8), *still) for row in (3, 23)]
        return np.diff(tower.moments(tf.concat(images, 0)), axis=0)[0]

    assert np.abs(change()[8:]).max() > 0.1
    np.testing.assert_allclose(change()[:8], 0, atol=1e-4)
    np.testing.assert_allclose(change((ELL, BLUE, 20, 40)), change(), atol=1e-4)
