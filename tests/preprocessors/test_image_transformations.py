import numpy as np
import pytest
import tensorflow as tf

from tensor2robot import preprocessors as pp
from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.randomness import seed_scope

ALL_COLOURS = {f"random_{name}": True for name in ("brightness", "saturation", "hue", "contrast")}


@pytest.fixture(autouse=True)
def seeded():
    with seed_scope(0):
        yield


def coordinates(batch=64, frames=2, height=6, width=7):
    """Episodes whose pixels hold their own (row, column)."""
    grid = np.stack(np.mgrid[:height, :width], -1).astype(np.float32)
    return tf.constant(np.broadcast_to(grid, (batch, frames, height, width, 2)))


def still_episodes(batch=8, channels=3):
    frame = np.random.default_rng(0).uniform(0.3, 0.6, (5, 5, channels)).astype(np.float32)
    return tf.constant(np.broadcast_to(frame, (batch, 2, 5, 5, channels)))


@pytest.mark.both_engines
def test_random_crops_reach_every_place_and_are_shared_by_frames_and_cameras():
    images = coordinates(batch=200)
    first, second = pp.RandomCropImages([images, images + 1], (6, 7, 2), (4, 4))
    corners = first.numpy()[:, 0, 0, 0]
    assert set(map(tuple, corners)) == {(row, col) for row in range(3) for col in range(4)}
    np.testing.assert_array_equal(first, images[:, :, :4, :4] + corners[:, None, None, None])
    np.testing.assert_array_equal(second, first + 1)


def test_centre_and_custom_crops_are_where_they_were_asked_for():
    images = coordinates(batch=3)
    [centre] = pp.CenterCropImages([images], (6, 7, 2), (2, 3))
    np.testing.assert_array_equal(centre, images[:, :, 2:4, 2:5])
    [custom] = pp.CustomCropImages([images], (6, 7, 2), (3, 3), [[[2, 3], [0, 0], [9, 9]]])
    np.testing.assert_array_equal(custom[:, 0, 0, 0], [[1, 2], [0, 0], [3, 4]])


def test_a_crop_that_does_not_fit_is_refused():
    with pytest.raises(ConfigError, match=r"fits in \(6, 7\), found \(8, 2\)"):
        pp.RandomCropImages([coordinates()], (6, 7, 2), (8, 2))
    with pytest.raises(SpecError, match=r"batch of \(9, 9\) images"):
        pp.CenterCropImages([coordinates()], (9, 9, 2), (2, 2))


def test_flips_are_drawn_for_each_example_and_shared_by_its_frames():
    flipped = pp.ApplyRandomFlips(coordinates()).numpy()
    assert set(map(tuple, flipped[:, 0, 0, 0])) == {(0, 0), (0, 6), (5, 0), (5, 6)}
    np.testing.assert_array_equal(flipped[:, 0], flipped[:, 1])
    [mirrored] = pp.ApplyRandomFlips([coordinates()], up_down=False)
    assert set(map(tuple, mirrored.numpy()[:, 0, 0, 0])) == {(0, 0), (0, 6)}


@pytest.mark.parametrize("change", ALL_COLOURS)
def test_each_colour_change_differs_between_examples_but_not_between_frames(change):
    [images] = pp.ApplyPhotometricImageDistortions([still_episodes()], **{change: True})
    np.testing.assert_allclose(images[:, 0], images[:, 1], atol=1e-6)
    assert len(np.unique(images.numpy()[:, 0], axis=0)) == 8


def test_saturation_and_contrast_match_tf_image():
    images = still_episodes()
    [found] = pp.ApplyPhotometricImageDistortions(
        [images],
        random_saturation=True,
        lower_saturation=1.3,
        upper_saturation=1.3,
        random_contrast=True,
        lower_contrast=0.7,
        upper_contrast=0.7,
    )
    expected = tf.image.adjust_contrast(tf.image.adjust_saturation(images, 1.3), 0.7)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("channels", [1, 3])
def test_distorted_images_stay_in_range_and_repeat_with_the_seed(channels):
    def distort(seed):
        with seed_scope(seed):
            images = [still_episodes(channels=channels)]
            return pp.ApplyPhotometricImageDistortions(images, random_noise_level=1, **ALL_COLOURS)

    assert (np.min(distort(1)), np.max(distort(1))) == (0, 1)
    np.testing.assert_array_equal(distort(1), distort(1))
    assert not np.array_equal(distort(1), distort(2))


def test_integer_images_are_not_distorted_as_if_they_were_scaled():
    with pytest.raises(SpecError, match="expected batches of float images, found uint8"):
        pp.ApplyPhotometricImageDistortions([tf.zeros([1, 2, 2, 3], tf.uint8)])


def test_depth_is_scaled_for_about_half_of_the_examples_and_clipped_for_all():
    depth = tf.ones([400, 2, 1, 2, 1]) * [[1.0], [9.0]]
    [found] = pp.ApplyDepthImageDistortions([depth], random_noise_level=0)
    near = found.numpy()[:, :, 0, 0, 0]
    np.testing.assert_array_equal(near[:, 0], near[:, 1])
    np.testing.assert_array_equal(found[..., 1, 0], 2.5)
    assert np.mean(near == 1) == pytest.approx(0.5, abs=0.1)
    assert np.std(near[near != 1]) == pytest.approx(1000**-0.5, rel=0.2)


@pytest.mark.parametrize("alpha", [1e-4, 1.0])
def test_mixup_blends_features_and_labels_by_one_weight(alpha):
    classes = tf.range(6)
    batch = {"x": tf.cast(classes, tf.float32)}, {"y": tf.one_hot(classes, 6), "id": classes}
    features, labels = pp.mixup(batch, alpha)
    weights = np.diag(labels["y"])
    assert (weights >= 0.5).all()
    assert len(set(weights)) == (6 if alpha == 1 else 1)
    np.testing.assert_allclose(features["x"], labels["y"].numpy() @ np.arange(6), rtol=1e-5)
    np.testing.assert_array_equal(labels["id"], classes)
