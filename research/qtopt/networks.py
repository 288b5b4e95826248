"""Q-networks for grasping: the paper's, and one that looks at where each action leads."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot.errors import check_choice
from tensor2robot.layers import configurable_layer
from tensor2robot.research.qtopt.environment import STRIDE, TURN, half_view
from tensor2robot.research.regions.finding import unlikeness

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
        """The maps of [B, H, W, 3] `images` in [0, 1]."""
        return _apply_layers(self.image, 4 * images - 2, training)

    def score(self, maps: tf.Tensor, vectors: tf.Tensor, training: Any = False) -> tf.Tensor:
        """[B, A] logits, for `encode`'s maps and [B, A, size] vectors of state and action."""
        count, size = vectors.shape[1:]
        added = _apply_layers(self.action, tf.reshape(vectors, [-1, size]), training)
        x = maps[:, None] + tf.reshape(added, [-1, count, 1, 1, maps.shape[-1]])
        x = _apply_layers(self.joint, tf.reshape(x, [-1, *maps.shape[1:]]), training)
        x = tf.reshape(x, [-1, math.prod(x.shape[1:])])
        return tf.reshape(_apply_layers(self.head, x, training), [-1, count])

    def call(self, images: tf.Tensor, vectors: tf.Tensor, training: Any = None) -> tf.Tensor:
        return self.score(self.encode(images, training), vectors, training)


def _apply_layers(layers: Sequence[Any], x: tf.Tensor, training: Any) -> tf.Tensor:
    for layer in layers:
        x = layer(x, training=training)
    return x


_UNSEEN = 0.4  # What lies outside the picture or behind a finger reads as neither table nor object.


def _grid(across: float, along: float, columns: int, rows: int) -> np.ndarray:
    axes = np.linspace(-across, across, columns), np.linspace(-along, along, rows)
    return np.stack(np.meshgrid(*axes), -1).reshape(-1, 2).astype(np.float32)


# In metres from the gripper: finely between and under the fingers, and coarsely around them.
_FINE, _COARSE = _grid(0.03, 0.06, 7, 15), _grid(0.1, 0.1, 7, 7)


def occupancy(images: tf.Tensor) -> tf.Tensor:
    """[B, H, W], from 0 where [B, H, W, 3] `images` show their background, to 1 elsewhere."""
    distance, brightness = unlikeness(images)
    found = tf.clip_by_value(distance / (0.15 * brightness + 1e-6) - 0.7, 0, 1)
    is_finger = tf.tensordot(images, tf.ones(3), 1) < 0.5 * brightness
    return tf.where(is_finger, _UNSEEN, found)


def glimpses(maps: tf.Tensor, height: Any, moves: tf.Tensor, points: np.ndarray) -> tf.Tensor:
    """Reads wrist pictures at points that are fixed to the gripper, as it would be after moves.

    Args:
      maps: [B, H, H].
      height: Of the fingertips in metres, [B, A or 1].
      moves: [B, A, 3]: radians of turn, and metres to the right and ahead.
      points: [P, 2], to the right and ahead.

    Returns:
      [B, A, P].
    """
    size = maps.shape[1]
    turn, right, ahead = tf.unstack(moves[..., None], axis=2)
    cos, sin, (x, y) = tf.cos(turn), tf.sin(turn), points.T
    scale = size / 2 / half_view(height)[..., None]
    column, row = (
        tf.cast(tf.clip_by_value(size / 2 + 1 + scale * offset, 0, size + 1), tf.int32)
        for offset in (right + cos * x - sin * y, -(ahead + sin * x + cos * y))
    )
    framed = tf.pad(maps, [[0, 0], [1, 1], [1, 1]], constant_values=_UNSEEN)
    flat = tf.reshape(framed, [-1, (size + 2) ** 2])
    return tf.gather(flat, row * (size + 2) + column, batch_dims=1)


@configurable_layer
class GlimpseNetwork(keras.layers.Layer):
    """Scores an action by dense layers on what would be around the gripper after it.

    A grasp then looks the same wherever it is and however it is turned, so far fewer episodes teach
    it. It stands in for a `GraspingNetwork`, and has its methods.
    """

    def __init__(self, hidden_sizes: Sequence[int] = (96, 48), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        hidden = [keras.layers.Dense(size, "relu") for size in hidden_sizes]
        self.head = keras.Sequential([*hidden, keras.layers.Dense(1)])

    def encode(self, images: tf.Tensor, training: Any = False) -> tf.Tensor:
        """The [B, 2, H, W] occupancy of `images`, under two blurs."""
        maps, pixels = occupancy(images), np.arange(images.shape[1], dtype=np.float32)
        blurs = [np.exp(-np.square((pixels[:, None] - pixels) / width) / 2) for width in (0.7, 2.5)]
        blurs = [tf.constant(blur / blur.sum(1, keepdims=True)) for blur in blurs]
        return tf.stack([tf.einsum("ah,bhw,cw->bac", blur, maps, blur) for blur in blurs], 1)

    def score(self, maps: tf.Tensor, vectors: tf.Tensor, training: Any = False) -> tf.Tensor:
        """[B, A] logits, for vectors of (height, time, close, turn, x, y, z)."""
        height, moves = vectors[..., 0], vectors[..., 3:6] * [TURN, STRIDE, STRIDE]
        parts = zip(tf.unstack(maps, axis=1), (_FINE, _COARSE), strict=True)
        seen = [glimpses(part, STRIDE * height, moves, points) for part, points in parts]
        after = tf.nn.relu(height + vectors[..., 6])[..., None]
        x = tf.concat([2 * tf.concat(seen, -1) - 1, 2 * vectors, 2 * after], -1)
        return tf.reshape(self.head(tf.reshape(x, [-1, x.shape[-1]])), [-1, vectors.shape[1]])

    def call(self, images: tf.Tensor, vectors: tf.Tensor, training: Any = None) -> tf.Tensor:
        return self.score(self.encode(images), vectors)
