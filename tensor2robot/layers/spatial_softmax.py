"""Feature maps to points."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf


def pixel_positions(maps: tf.Tensor) -> tf.Tensor:
    """The (x, y) of each pixel of [B, H, W, C] maps, row by row, from −1 to 1: [H · W, 2]."""
    _, height, width, _ = maps.shape
    grid = np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height))
    return tf.constant(np.stack(grid, -1).reshape(-1, 2), maps.dtype)


def attention_rows(maps: tf.Tensor) -> tf.Tensor:
    """Each channel's softmax over its pixels: [B · C, H · W]."""
    _, height, width, _ = maps.shape
    return tf.nn.softmax(tf.reshape(tf.transpose(maps, [0, 3, 1, 2]), [-1, height * width]))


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
        return tf.reshape(attention_rows(maps) @ pixel_positions(maps), [-1, 2 * maps.shape[-1]])

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return input_shape[0], 2 * input_shape[-1]
