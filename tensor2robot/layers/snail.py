"""The causal blocks of SNAIL (Mishra et al., 2018), on [B, T, D] sequences."""

import math
from typing import Any

import keras
import tensorflow as tf


class CausalConv(keras.layers.Layer):
    """A linear convolution in which step t sees t, t − dilation_rate, and so on.

    Args:
      dilation_rate: The steps between two taps.
      filters: The channels of the result.
      kernel_size: The number of taps.
      **kwargs: For the Keras layer.
    """

    def __init__(
        self, dilation_rate: int, filters: int, kernel_size: int = 2, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._rate, self._size = dilation_rate, kernel_size
        self.dense = keras.layers.Dense(filters)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        # One matmul over shifted copies vectorises over tasks, which a convolution does not.
        delays = [tap * self._rate for tap in range(self._size - 1, 0, -1)]
        earlier = [tf.pad(x, [[0, 0], [delay, 0], [0, 0]])[:, :-delay] for delay in delays]
        return self.dense(tf.concat([*earlier, x], -1))


class DenseBlock(keras.layers.Layer):
    """Appends tanh(a) · sigmoid(b), where a and b are `CausalConv`s of `filters` channels.

    Args:
      dilation_rate: Of both convolutions.
      filters: How many channels it appends.
      **kwargs: For the Keras layer.
    """

    def __init__(self, dilation_rate: int, filters: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.conv = CausalConv(dilation_rate, 2 * filters)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        value, gate = tf.split(self.conv(x), 2, -1)
        return tf.concat([x, tf.tanh(value) * tf.sigmoid(gate)], -1)


class TCBlock(keras.layers.Layer):
    """`DenseBlock`s of dilation 1, 2, 4, …, until a step sees all the `sequence_length` to it.

    Args:
      sequence_length: The most steps that an input has.
      filters: How many channels each block appends.
      **kwargs: For the Keras layer.
    """

    def __init__(self, sequence_length: int, filters: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        depth = math.ceil(math.log2(sequence_length))
        self.blocks = [DenseBlock(2**level, filters) for level in range(depth)]

    def call(self, x: tf.Tensor) -> tf.Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def CausallyMaskedSoftmax(logits: tf.Tensor) -> tf.Tensor:
    """Returns the softmax of each row t of [..., T, T] `logits` over columns 0 to t, then zeros."""
    steps = tf.range(tf.shape(logits)[-1])
    return tf.nn.softmax(tf.where(steps[:, None] >= steps, logits, logits.dtype.min))


class AttentionBlock(keras.layers.Layer):
    """Appends one head of causal, scaled dot-product attention.

    Args:
      key_size: The length of queries and keys.
      value_size: How many channels it appends.
      **kwargs: For the Keras layer.
    """

    def __init__(self, key_size: int, value_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.query, self.key = keras.layers.Dense(key_size), keras.layers.Dense(key_size)
        self.value = keras.layers.Dense(value_size)

    def attention(self, x: tf.Tensor) -> tf.Tensor:
        """Returns how much each step of `x` reads each other: [B, T, T]."""
        logits = tf.matmul(self.query(x), self.key(x), transpose_b=True)
        return CausallyMaskedSoftmax(logits / math.sqrt(self.key.units))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.concat([x, self.attention(x) @ self.value(x)], -1)
