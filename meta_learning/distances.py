"""Distances between embeddings, and novelty: how unlike the demonstrations a sample is."""

from typing import Any

import tensorflow as tf

from tensor2robot.meta_learning.samples import choose
from tensor2robot.models import TaskState
from tensor2robot.specs.keys import KNOWN_POINTS, NOVELTY_UNIT


def has_gpu() -> bool:
    """Whether float32 products may be TF32, which keeps only 11 bits of each factor."""
    return bool(tf.config.get_visible_devices("GPU"))


def precise_matmul(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """`first @ second` in full precision on a GPU too, for sums whose large terms cancel.

    There it splits each factor into whole numbers, which TF32 holds exactly, and small remainders.
    Unlike float64, that still converts to LiteRT.
    """
    if not has_gpu() or first.dtype != tf.float32:
        return tf.matmul(first, second)
    row_units, column_units = (
        tf.stop_gradient(tf.reduce_max(tf.abs(x), axis, keepdims=True)) / 1024 + 1e-30
        for x, axis in ((first, 1), (second, 0))
    )
    first, second = first / row_units, second / column_units
    whole_first, whole_second = (tf.stop_gradient(tf.round(x)) for x in (first, second))
    rest = tf.matmul(first - whole_first, second) + tf.matmul(whole_first, second - whole_second)
    return (tf.matmul(whole_first, whole_second) + rest) * row_units * column_units


def squared_distances(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Returns the [n, m] squared Euclidean distances between [n, size] and [m, size] rows.

    >>> squared_distances(tf.constant([[0.0, 0.0]]), tf.constant([[3.0, 4.0]])).numpy()
    array([[25.]], dtype=float32)
    """
    # Far from the origin, the difference of large squares would be mostly rounding.
    centre = tf.stop_gradient(tf.reduce_mean(second, 0))
    first, second = first - centre, second - centre
    own, other = (tf.reduce_sum(rows * rows, -1, keepdims=True) for rows in (first, second))
    if has_gpu():
        products = precise_matmul(first, tf.transpose(second))
        return tf.nn.relu(own + tf.transpose(other) - 2 * products)
    # |a|² + |b|² − 2 a·b as one product, which on a CPU is far quicker than sums that broadcast.
    left = tf.concat([first, own, tf.ones_like(own)], -1)
    right = tf.concat([-2 * second, tf.ones_like(other), other], -1)
    return tf.nn.relu(tf.matmul(left, right, transpose_b=True))


def solve_positive_definite(matrix: tf.Tensor, rhs: tf.Tensor) -> tf.Tensor:
    """Solves by Cholesky. If rounding has made the matrix indefinite, a diagonal stands in."""
    dtype = rhs.dtype
    if has_gpu():
        matrix, rhs = tf.cast(matrix, tf.float64), tf.cast(rhs, tf.float64)
    fixed = tf.stop_gradient(matrix)
    factor = tf.linalg.cholesky(fixed)
    # No eigenvalue is further from zero than the largest sum of a row's magnitudes.
    bound = tf.sqrt(2 * tf.reduce_max(tf.reduce_sum(tf.abs(fixed), 1)))
    diagonal = tf.linalg.diag_part(factor)
    stand_in = tf.linalg.diag(tf.zeros_like(diagonal) + bound)
    factor = tf.where(tf.reduce_all(diagonal > 0), factor, stand_in)
    solution = tf.stop_gradient(tf.linalg.cholesky_solve(factor, rhs))
    # Zero, with the solution's gradient, and far quicker than differentiating the factorisation.
    residual = rhs - matrix @ solution
    change = tf.linalg.cholesky_solve(factor, residual - tf.stop_gradient(residual))
    return tf.cast(solution + change, dtype)


def fit_novelty(embeddings: tf.Tensor, has_demonstrations: Any) -> TaskState:
    """Keeps every demonstrated sample's embedding, and their reach from the mean as the unit.

    A predictor knows which demonstration each sample is from, and measures a better unit.
    """
    offsets = embeddings - tf.reduce_mean(embeddings, 0)
    # With one sample, or copies of one, anything but rounding is new.
    rounding = 1e-5 * tf.reduce_max(tf.reduce_sum(embeddings * embeddings, -1)) + 1e-12
    scale = tf.sqrt(tf.maximum(tf.reduce_max(tf.reduce_sum(offsets * offsets, -1)), rounding))
    # With no demonstrations, the stand-in moves away, so that everything is new.
    known = choose(has_demonstrations, embeddings, embeddings + 1e6 * scale)
    return {KNOWN_POINTS: known, NOVELTY_UNIT: scale}


def has_novelty(state: TaskState) -> bool:
    return NOVELTY_UNIT in state


def score_novelty(state: TaskState, embeddings: tf.Tensor) -> tf.Tensor:
    """Each sample's distance to the nearest demonstrated one, in units of the task's scale."""
    known = state[KNOWN_POINTS]
    nearest = tf.gather(known, tf.argmin(squared_distances(embeddings, known), 1, tf.int32))
    # Measured again directly, which is exact near zero.
    return tf.sqrt(tf.reduce_sum(tf.square(embeddings - nearest), -1)) / state[NOVELTY_UNIT]
