import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.layers import ColorParts

Y, X = np.mgrid[-1:1:48j, -1:1:48j]
WEDGE = (abs(Y) < 0.3 * (0.5 - X)) & (X > -0.3)  # It points to the right.


def measure_red(masks, **settings):
    images = np.float32([np.where(mask[..., None], [0.9, 0.1, 0.1], 0.5) for mask in masks])
    encoder = ColorParts(2, 1, **settings)
    encoder.fit(images)
    parts = encoder(images).numpy().reshape(len(masks), 2, -1)
    return parts[:, parts[0, :, 2].argmin()]


def test_a_bar_that_leans_left_differs_from_one_that_leans_right():
    bar = (abs(X - Y) < 0.15) & (abs(X + Y) < 1)
    falling, rising = measure_red([bar, bar[::-1]])
    np.testing.assert_allclose(falling[:5], rising[:5], atol=1e-3)
    assert falling[5] == pytest.approx(-rising[5], abs=1e-3) and falling[5] > 0.15


def test_skew_tells_one_end_from_the_other_wherever_the_part_is():
    masks = [WEDGE, np.roll(WEDGE, (12, 8), (0, 1)), WEDGE[:, ::-1], WEDGE.T]
    right, moved, left, down = measure_red(masks, skew=True)[:, 6:]
    assert right[0] > 0.5
    np.testing.assert_allclose([moved, -left, down[::-1]], [right] * 3, atol=0.01)


def test_frozen_parts_are_measured_once_in_training_and_are_the_same_as_at_inference():
    specs = {"eye": {"shape": [8, 8, 3], "data_format": "png"}}, {"action": {"shape": [1]}}
    model = t2r.GeneralRegressionModel(*specs, [], image_encoder=ColorParts(4, 1, trainable=False))
    features = {"eye": np.float32(np.random.default_rng(0).random((3, 8, 8, 3)))}
    labels = {"action": np.asarray(model.predict_fn(features)["action"])}
    cache = model.network["towers"]["eye"]._cache
    before = cache.num_computed
    for _ in range(2):
        gradients = model.compute_gradients(features, labels).gradients
        assert max(np.abs(gradient).max() for gradient in gradients) < 1e-5
    assert cache.num_computed == before + 3
