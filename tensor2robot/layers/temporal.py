"""An episode's steps to one vector."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tensor2robot.errors import SpecError, check_choice
from tensor2robot.layers.configurable import configurable_layer
from tensor2robot.layers.pose_head import PoseHead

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
      **kwargs: For the Keras layer.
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
