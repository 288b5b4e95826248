"""The dense layers between a tower and an action."""

from typing import Any

import keras
import tensorflow as tf

from tensor2robot.layers.configurable import configurable_layer
from tensor2robot.layers.normalizers import create_normalizer


@configurable_layer
class PoseHead(keras.layers.Layer):
    """Appends a learned vector to [..., D] inputs, and applies dense layers with norm and ReLU.

    Under MAML, that vector lets a gradient step set the first layer's bias independently of its
    kernel: the bias transformation of Finn et al. (2017).

    Args:
      num_outputs: Of a last, linear layer. None: there is none, as before an `ActionDecoder`.
      hidden_dim: The width of the other layers.
      num_layers: How many of those there are.
      normalizer: "channels" (layer norm over the last axis), "batch" or None.
      bias_transform_size: The length of the learned vector.
      **kwargs: For the Keras layer.
    """

    def __init__(
        self,
        num_outputs: int | None = None,
        hidden_dim: int = 100,
        num_layers: int = 2,
        normalizer: str | None = "channels",
        bias_transform_size: int = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._size = bias_transform_size
        self.hidden = [keras.layers.Dense(hidden_dim) for _ in range(num_layers)]
        self.norms = [create_normalizer(normalizer) for _ in range(num_layers)]
        self.linear = None if num_outputs is None else keras.layers.Dense(num_outputs)

    def build(self, input_shape: Any) -> None:
        if self._size:
            start = keras.initializers.Constant(0.01)
            self.bias_transform = self.add_weight(name="b", shape=(self._size,), initializer=start)

    def call(self, x: tf.Tensor, training: Any = None) -> tf.Tensor:
        """Returns the last layer's output for `x`. `training` is for batch norm."""
        if self._size:
            x = tf.concat([x, tf.ones_like(x[..., :1]) * self.bias_transform], -1)
        for dense, norm in zip(self.hidden, self.norms, strict=True):
            x = tf.nn.relu(norm(dense(x), training=training))
        return x if self.linear is None else self.linear(x)
