"""The parts of a pose: how each is predicted, composed with the present one, and scored."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

GRIPPER, QUATERNION = "target_close", "quaternion"


def _huber(error: tf.Tensor, delta: float) -> tf.Tensor:
    size = tf.abs(error)
    return tf.where(size <= delta, error**2 / 2, delta * (size - delta / 2))


LOSSES: dict[str, Callable[[tf.Tensor, float], tf.Tensor]] = {
    "huber": _huber,
    "mse": lambda error, _: error**2,
}


def quaternion_product(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The rotation `second` followed by `first`, for [..., 4] quaternions in x, y, z, w order."""
    first, second = first + 0 * second, second + 0 * first
    (u, s), (v, t) = (tf.split(q, [3, 1], -1) for q in (first, second))
    scalar = s * t - tf.reduce_sum(u * v, -1, keepdims=True)
    return tf.concat([s * v + t * u + tf.linalg.cross(u, v), scalar], -1)


class Component(NamedTuple):
    """A part of an action. "quaternion" and "target_close" are special names.

    Attributes:
      name: In the specs' keys.
      size: Its length.
      is_residual: Whether labels and predictions are relative to its present value.
      weight: In the loss.
      scale: Its usual magnitude. The network works in units of this.
    """

    name: str
    size: int
    is_residual: bool = False
    weight: float = 1.0
    scale: float = 1.0

    @property
    def key(self) -> str:
        """Of its label and its raw prediction."""
        return f"{self.name}_residual" if self.is_residual else self.name

    def absolute(self, raw: tf.Tensor, present: tf.Tensor | None) -> tf.Tensor:
        """A [B, W, size] prediction as a pose. `present` is [B, size] if it is a residual."""
        if self.name == GRIPPER:
            return tf.sigmoid(raw)
        if self.name == QUATERNION:
            unit = tf.nn.l2_normalize(raw, -1)
            return unit if present is None else quaternion_product(unit, present[:, None])
        return raw if present is None else raw + present[:, None]

    def losses(self, raw: tf.Tensor, labels: tf.Tensor, name: str, delta: float) -> tf.Tensor:
        """Each number's loss: by `LOSSES[name]`, or for the gripper's logit the log loss."""
        if self.name == GRIPPER:
            return tf.nn.sigmoid_cross_entropy_with_logits(labels, raw)
        if self.name == QUATERNION:  # q and −q are one rotation.
            raw = tf.nn.l2_normalize(raw, -1)
            labels = tf.where(tf.reduce_sum(raw * labels, -1, keepdims=True) < 0, -labels, labels)
        return LOSSES[name](raw - labels, delta)
