"""One side of a task, condition or inference, without its padding."""

from typing import Any

import tensorflow as tf

from tensor2robot.meta_learning.task_map import Tensors, count_of


class Samples:
    """Removes masked samples before a base model sees them, so they affect nothing.

    If none is left, one sample of ones takes their place: losses and batch statistics stay finite,
    and the caller discards what was learned from it.

    Attributes:
      any: Whether there is a real sample: True if that is known while tracing, else a tensor.
    """

    def __init__(self, tensors: Tensors, mask: tf.Tensor | None) -> None:
        self._count = count_of(tensors)
        self._kept: tf.Tensor | None = None
        self.any: Any = True
        if mask is not None:
            mask = tf.cast(mask, tf.bool)
            self.any = tf.reduce_any(mask)
            self._kept = tf.cast(tf.where(tf.concat([mask, [~self.any]], 0)), tf.int32)
        elif not isinstance(self._count, int) or self._count == 0:
            self.any = tf.greater(self._count, 0)

    def take(self, tensors: Tensors) -> dict[str, tf.Tensor]:
        """Returns the real samples."""
        if self.any is True:
            return dict(tensors)
        if self._kept is None:
            extra = 1 - tf.minimum(self._count, 1)
            return {key: _append_ones(value, extra) for key, value in tensors.items()}
        return {k: tf.gather(_append_ones(v, 1), self._kept[:, 0]) for k, v in tensors.items()}

    def restore(self, outputs: Tensors) -> dict[str, tf.Tensor]:
        """Puts outputs for the real samples back in their places, with zeros for the padding."""
        if self.any is True:
            return dict(outputs)
        return {key: self._restore(value) for key, value in outputs.items()}

    def _restore(self, value: tf.Tensor) -> tf.Tensor:
        if self._kept is not None:
            shape = tf.concat([[self._count + 1], tf.shape(value)[1:]], 0)
            placed = tf.scatter_nd(self._kept, value, shape)
            value = tf.ensure_shape(placed, [None, *value.shape[1:]])
        return value[: self._count]


def choose(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`tf.where` over nests, or no op at all for a condition that is known to be True."""
    if condition is True:
        return chosen
    return tf.nest.map_structure(lambda a, b: tf.where(condition, a, b), chosen, otherwise)


def _append_ones(value: tf.Tensor, count: Any) -> tf.Tensor:
    sizes = [tf.shape(value)[i] if n is None else n for i, n in enumerate(value.shape)]
    one = "" if value.dtype == tf.string else tf.ones([], value.dtype)
    return tf.concat([value, tf.fill([count, *sizes[1:]], one)], 0)
