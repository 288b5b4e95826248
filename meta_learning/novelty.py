"""How unlike a task's demonstrations a sample is."""

from typing import Any

import tensorflow as tf

from tensor2robot.meta_learning.samples import choose
from tensor2robot.meta_learning.task_map import count_of
from tensor2robot.models import TaskState

MAX_SAMPLES = 2000

_EMBEDDINGS, _SCALE = "novelty/embeddings", "novelty/scale"
_NEIGHBOURHOOD = 10  # Samples within a tenth of the demonstrations of each other count as related.
_EXCEPTIONS = 50  # One demonstrated sample in this many is further from the rest than the scale.
_FAR = 1e30


def squared_distances(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Measures between every two rows.

    Args:
      first: An [n, size] tensor.
      second: An [m, size] tensor, with m at least 1.

    Returns:
      The [n, m] squared Euclidean distances.
    """
    # Far from the origin, the difference of large squares would be mostly rounding.
    centre = tf.stop_gradient(tf.reduce_mean(second, 0))
    first, second = first - centre, second - centre
    # |a|² + |b|² − 2 a·b as one product, which is far quicker than two sums that broadcast.
    own, other = (tf.reduce_sum(rows * rows, -1, keepdims=True) for rows in (first, second))
    left = tf.concat([first, own, tf.ones_like(own)], -1)
    right = tf.concat([-2 * second, tf.ones_like(other), other], -1)
    return tf.nn.relu(tf.matmul(left, right, transpose_b=True))


def fit(embeddings: tf.Tensor, is_shown: Any) -> TaskState:
    """Keeps the demonstrations' embeddings, and how far such a sample lies from unrelated ones.

    A step's neighbours in its own episode are always near it, and say nothing of how far a new
    episode will be. So each sample is measured to those that were recorded well apart from it.
    """
    count = count_of({"": embeddings})
    order = tf.range(count)
    is_apart = tf.abs(order[:, None] - order) > count // _NEIGHBOURHOOD
    nearest = tf.reduce_min(tf.where(is_apart, squared_distances(embeddings, embeddings), _FAR), 1)
    nearest = tf.where(nearest < _FAR, nearest, 0)
    usual = tf.reduce_min(tf.math.top_k(nearest, 1 + count // _EXCEPTIONS).values)
    # With one sample, or copies of one, anything but rounding is new.
    floor = 1e-5 * tf.reduce_max(tf.reduce_sum(embeddings * embeddings, -1)) + 1e-12
    scale = tf.sqrt(tf.maximum(usual, floor))
    # With no demonstrations, the stand-in moves away, so that everything is new.
    return {_EMBEDDINGS: choose(is_shown, embeddings, embeddings + 1e6 * scale), _SCALE: scale}


def is_fitted(state: TaskState) -> bool:
    return _SCALE in state


def score(state: TaskState, embeddings: tf.Tensor) -> tf.Tensor:
    """Each sample's distance to the nearest demonstrated one, over the scale that `fit` found."""
    known = state[_EMBEDDINGS]
    nearest = tf.gather(known, tf.argmin(squared_distances(embeddings, known), 1, tf.int32))
    # Measured again directly, which is exact near zero.
    return tf.sqrt(tf.reduce_sum(tf.square(embeddings - nearest), -1)) / state[_SCALE]
