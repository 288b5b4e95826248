"""Action heads: the contract, and the two that need no distribution."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.layers.configurable import configurable_layer


class ActionDecoder(keras.layers.Layer):
    """Calling it turns [..., D] features into parameters, which `action` and `loss` then take.

    >>> decoder = MSEDecoder(output_size=2)
    >>> params = decoder(tf.zeros([5, 8]))
    >>> decoder.action(params).shape.as_list(), float(decoder.loss(params, tf.ones([5, 2])))
    ([5, 2], 1.0)
    """

    def __init__(self, output_size: int, num_params: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_size = output_size
        self.linear = keras.layers.Dense(num_params)

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return self.linear(features)

    def action(self, params: tf.Tensor) -> tf.Tensor:
        """The action to take, [..., output_size]. It draws nothing at random."""
        raise NotImplementedError

    def loss(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The mean loss of [..., output_size] labels."""
        raise NotImplementedError


@configurable_layer
class MSEDecoder(ActionDecoder):
    """A linear action, fitted by squared error."""

    def __init__(self, output_size: int, **kwargs: Any) -> None:
        super().__init__(output_size, output_size, **kwargs)

    def action(self, params: tf.Tensor) -> tf.Tensor:
        return params

    def loss(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.square(params - labels))


@configurable_layer
class DiscreteDecoder(ActionDecoder):
    """Classifies each dimension into equal bins, and acts with the centre of the likeliest.

    The limits are numbers, or have one for each dimension. A label beyond them is in an end bin.
    """

    def __init__(
        self,
        output_size: int,
        num_bins: int = 32,
        output_min: float | Sequence[float] = -1.0,
        output_max: float | Sequence[float] = 1.0,
        **kwargs: Any,
    ) -> None:
        low, high = np.asarray(output_min, float), np.asarray(output_max, float)
        if num_bins < 2 or {low.shape, high.shape} - {(), (output_size,)} or np.any(low >= high):
            raise ConfigError(
                f"DiscreteDecoder: expected 2 or more bins, and 1 or {output_size} minimums below "
                f"their maximums; found {num_bins} bins from {output_min} to {output_max}"
            )
        super().__init__(output_size, output_size * num_bins, **kwargs)
        self._num_bins, self._low, self._width = num_bins, low, (high - low) / num_bins

    def _logits(self, params: tf.Tensor) -> tf.Tensor:
        return tf.stack(tf.split(params, self.output_size, -1), -2)

    def action(self, params: tf.Tensor) -> tf.Tensor:
        bins = tf.cast(tf.argmax(self._logits(params), -1), params.dtype)
        return (bins + 0.5) * self._width + self._low

    def loss(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        bins = tf.clip_by_value((labels - self._low) / self._width, 0, self._num_bins - 1)
        chosen = tf.one_hot(tf.cast(bins, tf.int32), self._num_bins, dtype=params.dtype)
        return -tf.reduce_mean(tf.reduce_sum(chosen * tf.nn.log_softmax(self._logits(params)), -1))
