import numpy as np

from tensor2robot.layers import SpatialSoftmax


def test_points_are_each_channels_expected_position_interleaved():
    maps = np.random.default_rng(0).normal(size=(2, 3, 5, 4)).astype(np.float32)
    weights = np.exp(maps) / np.exp(maps).sum((1, 2), keepdims=True)
    x = np.einsum("bhwc,w->bc", weights, np.linspace(-1, 1, 5))
    y = np.einsum("bhwc,h->bc", weights, np.linspace(-1, 1, 3))
    np.testing.assert_allclose(
        SpatialSoftmax()(maps), np.stack([x, y], -1).reshape(2, 8), atol=1e-6
    )
