"""Stateless draws without replacement, for many rows at once."""

import tensorflow as tf

from tensor2robot.randomness import next_seed

# Ranking costs a random number for each candidate. Past this many a pick, looping is cheaper.
_CANDIDATES_PER_PICK = 64


def draw_distinct(sizes: tf.Tensor, count: int, largest: int) -> tf.Tensor:
    """For each of int32 `sizes` [...], draws `count` different numbers below it: [..., count].

    Every ordered choice is equally likely. No size may be below `count` or above `largest`.
    """
    if largest <= _CANDIDATES_PER_PICK * count:
        return _ranked(sizes, count, largest)
    shape = tf.concat([tf.shape(sizes), [count]], 0)
    positions = tf.range(count)
    bits = tf.random.stateless_uniform(shape, next_seed(), 0, 2**62, tf.int64)
    # Pick j is first a rank among what earlier picks left. Undoing their removals, last first,
    # turns the ranks into numbers.
    ranks = tf.cast(bits % tf.cast(sizes[..., None] - positions, tf.int64), tf.int32)

    def undo(j: tf.Tensor, picks: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_shifted = (positions > j) & (picks >= tf.gather(picks, [j], axis=-1))
        return j - 1, tf.ensure_shape(picks + tf.cast(is_shifted, tf.int32), ranks.shape)

    picks = tf.while_loop(lambda j, _: j >= 0, undo, (tf.constant(count - 2), ranks))[1]
    return tf.ensure_shape(picks, [*sizes.shape, count])


def draw_steps(lengths: tf.Tensor, count: int | tf.Tensor, longest: int) -> tf.Tensor:
    """For each of `lengths` [...], draws up to `count` steps, in order, then -1s: [..., count]."""
    steps = tf.sort(_ranked(lengths, count, longest))
    return tf.where(steps < lengths[..., None], steps, -1)


def _ranked(sizes: tf.Tensor, count: int | tf.Tensor, largest: int) -> tf.Tensor:
    """The first `count` of a shuffle of range(size), followed by the numbers from size up."""
    shape = tf.concat([tf.shape(sizes), [largest]], 0)
    scores = tf.random.stateless_uniform(shape, next_seed())
    scores = tf.where(tf.range(largest) < sizes[..., None], scores, -1.0)
    scores = tf.ensure_shape(scores, [*sizes.shape, largest])
    return tf.math.top_k(scores, count).indices
