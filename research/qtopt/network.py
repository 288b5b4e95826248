"""The grasping Q-network of Kalashnikov et al. (2018)."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tensor2robot.errors import check_choice
from tensor2robot.layers import configurable_layer

Stack = Sequence[Sequence[Any]]

_IMAGE_LAYERS = (("same", 6, 2, 64), ("pool", 3, 3), *[("same", 5, 1, 64)] * 6, ("pool", 3, 3))
_JOINT_LAYERS = (*[("same", 3, 1, 64)] * 6, ("pool", 2, 2), *[("valid", 3, 1, 64)] * 3)


@configurable_layer
class GraspingNetwork(keras.layers.Layer):
    """Encodes an image once, adds each action's encoding at every pixel, and scores the sums.

    A layer is ("same" or "valid", size, stride, channels), a convolution with that padding, or
    ("pool", size, stride). The defaults are the paper's.

    Args:
      image_layers: Before the action joins.
      action_units: The width of the action's hidden layer.
      joint_layers: After it has joined.
      hidden_sizes: The dense layers before the logit.
      batch_norm_momentum: None: there is no batch norm.
      weight_decay: The L2 penalty on kernels.
      **kwargs: As in `keras.layers.Layer`.
    """

    def __init__(
        self,
        image_layers: Stack = _IMAGE_LAYERS,
        action_units: int = 256,
        joint_layers: Stack = _JOINT_LAYERS,
        hidden_sizes: Sequence[int] = (64, 64),
        batch_norm_momentum: float | None = 0.9997,
        weight_decay: float = 7e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        layers = keras.layers
        options = {
            "use_bias": batch_norm_momentum is None,
            "kernel_regularizer": keras.regularizers.L2(weight_decay) if weight_decay else None,
        }

        def activated(layer: Any) -> list[Any]:
            if batch_norm_momentum is None:
                return [layer, layers.ReLU()]
            return [layer, layers.BatchNormalization(momentum=batch_norm_momentum), layers.ReLU()]

        def spatial(kind: str, size: int, stride: int, channels: int = 0) -> list[Any]:
            if check_choice("GraspingNetwork's layer", kind, ("same", "valid", "pool")) == "pool":
                return [layers.MaxPooling2D(size, stride, "same")]
            return activated(layers.Conv2D(channels, size, stride, kind, **options))

        def dense(sizes: Sequence[int]) -> list[Any]:
            return [layer for size in sizes for layer in activated(layers.Dense(size, **options))]

        channels = [layer[3] for layer in image_layers if len(layer) > 3][-1]
        self.image = [layer for entry in image_layers for layer in spatial(*entry)]
        self.action = [*dense([action_units]), layers.Dense(channels)]
        self.joint = [layer for entry in joint_layers for layer in spatial(*entry)]
        self.head = [*dense(hidden_sizes), layers.Dense(1)]

    def encode(self, images: tf.Tensor, training: Any = False) -> tf.Tensor:
        """Returns the maps of [B, H, W, 3] `images` in [0, 1]. `training` is as in Keras."""
        return _through(self.image, 4 * images - 2, training)

    def score(self, maps: tf.Tensor, vectors: tf.Tensor, training: Any = False) -> tf.Tensor:
        """Scores actions.

        Args:
          maps: From `encode`.
          vectors: [B, A, size]: an action, and any state but the image.
          training: As in Keras.

        Returns:
          [B, A] logits.
        """
        count, size = vectors.shape[1:]
        added = _through(self.action, tf.reshape(vectors, [-1, size]), training)
        x = maps[:, None] + tf.reshape(added, [-1, count, 1, 1, maps.shape[-1]])
        x = _through(self.joint, tf.reshape(x, [-1, *maps.shape[1:]]), training)
        x = tf.reshape(x, [-1, math.prod(x.shape[1:])])
        return tf.reshape(_through(self.head, x, training), [-1, count])

    def call(self, images: tf.Tensor, vectors: tf.Tensor, training: Any = None) -> tf.Tensor:
        return self.score(self.encode(images, training), vectors, training)


def _through(layers: Sequence[Any], x: tf.Tensor, training: Any) -> tf.Tensor:
    for layer in layers:
        x = layer(x, training=training)
    return x
