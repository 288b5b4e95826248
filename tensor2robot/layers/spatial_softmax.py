"""Feature maps to points."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf


class SpatialSoftmax(keras.layers.Layer):
    """The expected image position of each channel: Σ softmax(map)ᵢⱼ · (xⱼ, yᵢ).

    [B, H, W, C] maps give [B, 2C] points, interleaved as x₁, y₁, x₂, …. Both coordinates run from
    −1 to 1, x along the width and y down the height.

    >>> maps = np.zeros((1, 3, 3, 1), np.float32)
    >>> maps[0, 0, 2] = 100
    >>> SpatialSoftmax()(maps).numpy()
    array([[ 1., -1.]], dtype=float32)
    """

    def call(self, maps: tf.Tensor) -> tf.Tensor:
        _, height, width, channels = maps.shape
        grid = np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height))
        positions = tf.constant(np.stack(grid, -1).reshape(-1, 2), maps.dtype)
        rows = tf.reshape(tf.transpose(maps, [0, 3, 1, 2]), [-1, height * width])
        return tf.reshape(tf.nn.softmax(rows) @ positions, [-1, 2 * channels])

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return input_shape[0], 2 * input_shape[-1]
