"""A tower that learns shapes in minutes on a CPU."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tensor2robot.layers import configurable_layer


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
