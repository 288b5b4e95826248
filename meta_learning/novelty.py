"""How unlike a task's demonstrations a sample is."""

from typing import Any

import tensorflow as tf

from tensor2robot.meta_learning.samples import choose
from tensor2robot.models import TaskState
from tensor2robot.models.adaptive_model import thinned

_EMBEDDINGS, _SCALE = "novelty/embeddings", "novelty/scale"
_SAMPLES_FOR_SCALE = 1000
_SAME_PLACE = 0.002  # Of the largest distance between two samples.
_NEAR_CENTRE = 0.06  # Of the largest distance from the centre.
_SAME_DIRECTION = 0.7  # A cosine: about 45 degrees.
_TYPICAL = 0.41  # A quantile, below the median since corrections only ever add long reaches.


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


def fit(embeddings: tf.Tensor, has_demonstrations: Any) -> TaskState:
    """Keeps every demonstrated sample's embedding, and the distance that is a novelty of 1."""
    # With one sample, or copies of one, anything but rounding is new.
    rounding = tf.sqrt(1e-5 * tf.reduce_max(tf.reduce_sum(embeddings * embeddings, -1)) + 1e-12)
    scale = tf.maximum(_measure_scale(thinned({"": embeddings}, _SAMPLES_FOR_SCALE)[""]), rounding)
    # With no demonstrations, the stand-in moves away, so that everything is new.
    known = choose(has_demonstrations, embeddings, embeddings + 1e6 * scale)
    return {_EMBEDDINGS: known, _SCALE: scale}


def _measure_scale(embeddings: tf.Tensor) -> tf.Tensor:
    """Up to one and a half times as far as the demonstrations reach from their centre.

    A new episode may start on a side where none of five did, so the scale is their whole reach and
    not the gaps between them. Reach is a largest distance, which order, repeats and rest do not
    change. A direction that reaches over twice as far as a typical one is left out: it is a distant
    correction, which must make only its own surroundings known.
    """

    def mask(condition: tf.Tensor) -> tf.Tensor:
        return tf.cast(condition, embeddings.dtype)

    # The centre is the sample nearest to all others, with repeats of a sample sharing one vote.
    distances = tf.sqrt(squared_distances(embeddings, embeddings))
    votes = 1 / tf.maximum(
        tf.reduce_sum(mask(distances <= _SAME_PLACE * tf.reduce_max(distances)), 1), 1
    )
    centre = tf.argmin(tf.reduce_sum(distances * votes, 1), 0, tf.int32)
    offsets = embeddings - tf.gather(embeddings, centre)
    radii = tf.sqrt(tf.reduce_sum(offsets * offsets, 1))
    furthest = tf.reduce_max(radii)

    # Near the centre, a direction is only noise.
    has_direction = mask(radii > _NEAR_CENTRE * furthest)
    directions = offsets * (has_direction / tf.maximum(radii, 1e-12))[:, None]
    is_aligned = mask(tf.matmul(directions, directions, transpose_b=True) > _SAME_DIRECTION)
    reaches = tf.reduce_max(is_aligned * radii, 1)

    # Each direction has one vote, however many samples lie along it.
    votes *= has_direction / tf.maximum(tf.reduce_sum(is_aligned * votes, 1), 1e-6)
    votes_up_to = tf.reduce_sum(mask(reaches[:, None] >= reaches) * votes, 1)
    is_enough = votes_up_to >= _TYPICAL * tf.reduce_sum(votes)
    typical = tf.reduce_min(tf.where(is_enough, reaches, furthest))
    radii *= mask(tf.maximum(reaches, radii) <= 2 * typical)
    reach = tf.reduce_max(radii)

    # Demonstrations that all keep to one line get a narrower margin, which still allows for drift.
    cosines = tf.reduce_sum(directions * tf.gather(directions, tf.argmax(radii, 0, tf.int32)), 1)
    width = tf.reduce_max(radii * has_direction * tf.sqrt(tf.nn.relu(1 - cosines * cosines)))
    return tf.maximum(tf.minimum(1.5 * reach, 0.5 * reach + 3 * width), 0.2 * furthest)


def is_fitted(state: TaskState) -> bool:
    return _SCALE in state


def score(state: TaskState, embeddings: tf.Tensor) -> tf.Tensor:
    """Each sample's distance to the nearest demonstrated one, over the scale that `fit` found."""
    known = state[_EMBEDDINGS]
    nearest = tf.gather(known, tf.argmin(squared_distances(embeddings, known), 1, tf.int32))
    # Measured again directly, which is exact near zero.
    return tf.sqrt(tf.reduce_sum(tf.square(embeddings - nearest), -1)) / state[_SCALE]
