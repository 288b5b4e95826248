"""Layers on [B, T, D] sequences: an embedding, and the blocks of SNAIL (Mishra et al., 2018)."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tensor2robot.errors import SpecError, check_choice
from tensor2robot.layers.configurable import configurable_layer
from tensor2robot.layers.vision import PoseHead

_MODES = ("temporal_conv", "temporal_conv_avg_after", "mean")


@configurable_layer
class TemporalEmbedding(keras.layers.Layer):
    """Reduces [B, T, D] to [B, output_size], by convolutions over time and then dense layers.

    Args:
      output_size: The embedding's length.
      conv1d_layers: The channels of each unpadded convolution, which ReLU and layer norm follow.
      kernel_size: Their width, in steps.
      fc_hidden_layers: The widths of the dense layers.
      combine_mode: "temporal_conv" flattens what the convolutions leave, "temporal_conv_avg_after"
        averages it over time, and "mean" averages the steps with no convolution.
    """

    def __init__(
        self,
        output_size: int,
        conv1d_layers: Sequence[int] = (64,),
        kernel_size: int = 10,
        fc_hidden_layers: Sequence[int] = (100,),
        combine_mode: str = "temporal_conv",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._mode = check_choice("TemporalEmbedding.combine_mode", combine_mode, _MODES)
        widths = () if combine_mode == "mean" else conv1d_layers
        self._shortest = len(widths) * (kernel_size - 1) + 1
        self.convs = [keras.layers.Conv1D(n, kernel_size, use_bias=False) for n in widths]
        self.norms = [keras.layers.LayerNormalization() for _ in widths]
        self.hidden = [PoseHead(None, n, 1, "channels", 0) for n in fc_hidden_layers]
        self.linear = keras.layers.Dense(output_size)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        if x.shape[1] is not None and x.shape[1] < self._shortest:
            raise SpecError(
                f"TemporalEmbedding: expected at least {self._shortest} steps, found {x.shape[1]}. "
                "Lower its kernel_size, or give it fewer conv1d_layers."
            )
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(tf.nn.relu(conv(x)))
        if self._mode == "temporal_conv":
            x = tf.reshape(x, [-1, math.prod(x.shape[1:])])
        else:
            x = tf.reduce_mean(x, 1)
        for layer in self.hidden:
            x = layer(x)
        return self.linear(x)


class CausalConv(keras.layers.Layer):
    """A linear convolution of `kernel_size` taps: step t sees t, t − dilation_rate, and so on."""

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
    """Appends tanh(a) · sigmoid(b), where a and b are `CausalConv`s of `filters` channels."""

    def __init__(self, dilation_rate: int, filters: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.conv = CausalConv(dilation_rate, 2 * filters)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        value, gate = tf.split(self.conv(x), 2, -1)
        return tf.concat([x, tf.tanh(value) * tf.sigmoid(gate)], -1)


class TCBlock(keras.layers.Layer):
    """`DenseBlock`s of dilation 1, 2, 4, …, until a step sees all the `sequence_length` to it."""

    def __init__(self, sequence_length: int, filters: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        depth = math.ceil(math.log2(sequence_length))
        self.blocks = [DenseBlock(2**level, filters) for level in range(depth)]

    def call(self, x: tf.Tensor) -> tf.Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def causal_softmax(logits: tf.Tensor) -> tf.Tensor:
    """Returns the softmax of each row t of [..., T, T] `logits` over columns 0 to t, then zeros."""
    steps = tf.range(tf.shape(logits)[-1])
    return tf.nn.softmax(tf.where(steps[:, None] >= steps, logits, logits.dtype.min))


class AttentionBlock(keras.layers.Layer):
    """Appends `value_size` channels, by one head of causal, scaled dot-product attention."""

    def __init__(self, key_size: int, value_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.query, self.key = keras.layers.Dense(key_size), keras.layers.Dense(key_size)
        self.value = keras.layers.Dense(value_size)

    def attention(self, x: tf.Tensor) -> tf.Tensor:
        """Returns how much each step of `x` reads each other: [B, T, T]."""
        logits = tf.matmul(self.query(x), self.key(x), transpose_b=True)
        return causal_softmax(logits / math.sqrt(self.key.units))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.concat([x, self.attention(x) @ self.value(x)], -1)
