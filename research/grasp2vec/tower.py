"""Towers that learn shapes in minutes on a CPU."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot.layers import configurable_layer
from tensor2robot.research.regions import RegionTower
from tensor2robot.research.regions.finding import IS_FOUND, PLACE


@configurable_layer
class PlainTower(keras.layers.Layer):
    """Convolutions of the given (filters, size, stride), each with batch norm and ReLU.

    It stands in for a `ResNet`, whose stem pools small objects' outlines away. Heat maps are
    sharpest when the receptive field is little wider than one object.

    Args:
      convolutions: Each one's (filters, size, stride).
      **kwargs: As in `keras.layers.Layer`.
    """

    def __init__(self, convolutions: Sequence[Sequence[int]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stack = keras.Sequential()
        for filters, size, stride in convolutions:
            self.stack.add(keras.layers.Conv2D(filters, size, stride, "same", use_bias=False))
            self.stack.add(keras.layers.BatchNormalization(momentum=0.95, epsilon=1e-5))
            self.stack.add(keras.layers.ReLU())

    def call(self, images: tf.Tensor, training: Any = None) -> dict[str, tf.Tensor]:
        return {"pre_final_pool": self.stack(4 * images - 2, training=training)}


@configurable_layer
class RegionMaps(keras.layers.Layer):
    """Embeds each region of a picture, and spreads that over the cells around it.

    The mean of the maps is the sum of the embeddings, as Grasp2Vec's arithmetic would have it.

    Args:
      size: Of an embedding.
      **kwargs: As in `keras.layers.Layer`.
    """

    def __init__(self, size: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tower, self.embedding = RegionTower(readout="regions"), keras.layers.Dense(size)

    def call(self, images: tf.Tensor, training: Any = None) -> dict[str, tf.Tensor]:
        regions, features = self.tower(images, training=training)
        embeddings = tf.nn.l2_normalize(self.embedding(features), -1)
        return {"pre_final_pool": spread(regions, embeddings, *images.shape[1:3])}


def spread(regions: tf.Tensor, values: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Maps with a cell for every fourth pixel, and [B, K, C] `values` at their regions' places."""
    x, y = tf.unstack(regions[:, None, :, PLACE], axis=-1)
    rows, columns = (
        tf.nn.softmax(-tf.square((np.linspace(-1, 1, n, dtype=np.float32)[:, None] - z) * n / 2), 1)
        * n
        for z, n in ((y, (height + 3) // 4), (x, (width + 3) // 4))
    )
    weights = rows[:, :, None] * columns[:, None] * regions[:, None, None, :, IS_FOUND]
    cells = tf.reshape(weights, [-1, rows.shape[1] * columns.shape[1], regions.shape[1]]) @ values
    return tf.reshape(cells, [-1, rows.shape[1], columns.shape[1], values.shape[-1]])
