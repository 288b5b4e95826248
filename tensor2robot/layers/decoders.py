"""Action heads: the contract, and the two that need no distribution."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.layers.configurable import check_sizes, configurable_layer


class ActionDecoder(keras.layers.Layer):
    """Calling it turns [..., D] features into parameters, which its other methods then take.

    A decoder writes `action` and one of `entry_losses` and `loss`. If it samples, it also writes
    `sample` and sets `noise_size`. None of them draws at random or remembers a call.
    `testing.check_decoder` checks all this.

    >>> decoder = MSEDecoder(output_size=2)
    >>> params = decoder(tf.zeros([5, 8]))
    >>> decoder.action(params).shape.as_list(), float(decoder.loss(params, tf.ones([5, 2])))
    ([5, 2], 1.0)

    Args:
      output_size: The action's length. That of a chunk is its steps times their length.
      num_params: The width of `linear`, the Dense layer that gives the parameters.
      **kwargs: For the Keras layer.

    Attributes:
      noise_size: How many standard normals `sample` takes for one action. 0: it does not sample.
    """

    noise_size = 0

    def __init__(self, output_size: int, num_params: int, **kwargs: Any) -> None:
        check_sizes(type(self).__name__, output_size=output_size, num_params=num_params)
        super().__init__(**kwargs)
        self.output_size = output_size
        self.linear = keras.layers.Dense(num_params)

    def call(self, features: tf.Tensor) -> tf.Tensor:
        """Returns the parameters, [..., P], for [..., D] `features`."""
        return self.linear(features)

    def action(self, params: tf.Tensor) -> tf.Tensor:
        """Returns the action, [..., output_size], which is always the same for given `params`."""
        raise NotImplementedError

    def sample(self, params: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        """Draws an action. The noise is an argument because LiteRT has no random ops.

        Args:
          params: What a call returned.
          noise: Standard normals, [..., noise_size].

        Returns:
          The action, [..., output_size].
        """
        return self.action(params)

    def entry_losses(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Scores each entry of an action, so that a model can mask or weight them.

        Args:
          params: What a call returned.
          labels: The demonstrated actions, [..., output_size].

        Returns:
          Losses of the labels' shape.
        """
        raise NotImplementedError

    @property
    def has_entry_losses(self) -> bool:
        """Whether it writes `entry_losses`. A joint density has only a `loss`."""
        kinds = type(self).__mro__
        writer = next(kind for kind in kinds if {"loss", "entry_losses"} & vars(kind).keys())
        return writer is not ActionDecoder and "entry_losses" in vars(writer)

    def loss(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Scores a batch.

        Args:
          params: What a call returned.
          labels: The demonstrated actions, [..., output_size].

        Returns:
          The mean loss, a scalar: by default, that of `entry_losses`.
        """
        return tf.reduce_mean(self.entry_losses(params, labels))


@configurable_layer
class MSEDecoder(ActionDecoder):
    """A linear action, fitted by squared error.

    Args:
      output_size: The action's length.
      **kwargs: For the Keras layer.
    """

    def __init__(self, output_size: int, **kwargs: Any) -> None:
        super().__init__(output_size, output_size, **kwargs)

    def action(self, params: tf.Tensor) -> tf.Tensor:
        return params

    def entry_losses(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.square(params - labels)


@configurable_layer
class DiscreteDecoder(ActionDecoder):
    """Classifies each dimension into equal bins, and acts with the centre of the likeliest.

    Args:
      output_size: The action's length.
      num_bins: For each dimension.
      output_min: Where the first bin starts: a number, or one for each dimension. A label beyond
        the limits is in an end bin.
      output_max: Where the last bin ends, likewise.
      **kwargs: For the Keras layer.

    Raises:
      ConfigError: If there are fewer than two bins, or the limits enclose nothing.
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

    def entry_losses(self, params: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        bins = tf.clip_by_value((labels - self._low) / self._width, 0, self._num_bins - 1)
        chosen = tf.one_hot(tf.cast(bins, tf.int32), self._num_bins, dtype=params.dtype)
        return -tf.reduce_sum(chosen * tf.nn.log_softmax(self._logits(params)), -1)
