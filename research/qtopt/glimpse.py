"""A Q-network for `GraspEnv` that looks at where each action would take the gripper."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot.layers import configurable_layer
from tensor2robot.research.qtopt.environment import STRIDE, TURN, half_view
from tensor2robot.research.regions.finding import unlikeness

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

    Args:
      hidden_sizes: The dense layers before the logit.
      **kwargs: As in `keras.layers.Layer`.
    """

    def __init__(self, hidden_sizes: Sequence[int] = (96, 48), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        hidden = [keras.layers.Dense(size, "relu") for size in hidden_sizes]
        self.head = keras.Sequential([*hidden, keras.layers.Dense(1)])

    def encode(self, images: tf.Tensor, training: Any = False) -> tf.Tensor:
        """Returns the [B, 2, H, W] occupancy of `images`, blurred twice, in `training` or not."""
        maps, pixels = occupancy(images), np.arange(images.shape[1], dtype=np.float32)
        blurs = [np.exp(-np.square((pixels[:, None] - pixels) / width) / 2) for width in (0.7, 2.5)]
        blurs = [tf.constant(blur / blur.sum(1, keepdims=True)) for blur in blurs]
        return tf.stack([tf.einsum("ah,bhw,cw->bac", blur, maps, blur) for blur in blurs], 1)

    def score(self, maps: tf.Tensor, vectors: tf.Tensor, training: Any = False) -> tf.Tensor:
        """Returns [B, A] logits for `maps` and `vectors`, in `training` or not.

        A vector is (height, time, close, turn, x, y, z).
        """
        height, moves = vectors[..., 0], vectors[..., 3:6] * [TURN, STRIDE, STRIDE]
        parts = zip(tf.unstack(maps, axis=1), (_FINE, _COARSE), strict=True)
        seen = [glimpses(part, STRIDE * height, moves, points) for part, points in parts]
        after = tf.nn.relu(height + vectors[..., 6])[..., None]
        x = tf.concat([2 * tf.concat(seen, -1) - 1, 2 * vectors, 2 * after], -1)
        return tf.reshape(self.head(tf.reshape(x, [-1, x.shape[-1]])), [-1, vectors.shape[1]])

    def call(self, images: tf.Tensor, vectors: tf.Tensor, training: Any = None) -> tf.Tensor:
        return self.score(self.encode(images), vectors)
