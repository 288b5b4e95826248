"""Rotations, as quaternions (x, y, z, w) and in a form that a network can regress."""

import tensorflow as tf


def unit(vectors: tf.Tensor) -> tf.Tensor:
    """Scales to length 1. Zeros, as in padding, stay zeros."""
    return vectors * tf.math.rsqrt(tf.maximum(_dot(vectors, vectors), 1e-20))


def multiply(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The Hamilton product."""
    (a, b, c, d), (x, y, z, w) = tf.split(first, 4, -1), tf.split(second, 4, -1)
    vector = [d * x + a * w + b * z - c * y, d * y + b * w + c * x - a * z]
    return tf.concat([*vector, d * z + c * w + a * y - b * x, d * w - a * x - b * y - c * z], -1)


def inverse(quaternion: tf.Tensor) -> tf.Tensor:
    """Of a unit quaternion."""
    return quaternion * [-1.0, -1.0, -1.0, 1.0]


def nearest_sign(quaternion: tf.Tensor, reference: tf.Tensor) -> tf.Tensor:
    """Whichever of q and −q is nearer to `reference`."""
    return quaternion * (1 - 2 * tf.cast(_dot(quaternion, reference) < 0, quaternion.dtype))


def to_axes(quaternion: tf.Tensor) -> tf.Tensor:
    """The rotated x and y axes: six numbers, continuous, alike for q and −q (Zhou et al., 2019)."""
    x, y, z, w = tf.split(quaternion, 4, -1)
    first = [1 - 2 * (y * y + z * z), 2 * (x * y + z * w), 2 * (x * z - y * w)]
    second = [2 * (x * y - z * w), 1 - 2 * (x * x + z * z), 2 * (y * z + x * w)]
    return tf.concat([*first, *second], -1)


def from_axes(axes: tf.Tensor) -> tf.Tensor:
    """The unit quaternion for any six numbers, which are first made orthonormal."""
    first, second = tf.split(axes, 2, -1)
    first = unit(first)
    second = unit(second - _dot(first, second) * first)
    (xx, yx, zx), (xy, yy, zy) = tf.split(first, 3, -1), tf.split(second, 3, -1)
    xz, yz, zz = yx * zy - zx * yy, zx * xy - xx * zy, xx * yy - yx * xy
    # The rows of 4qqᵀ are all multiples of q. That with the largest diagonal is the most precise.
    rows = [
        [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
        [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
        [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
        [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
    ]
    diagonal = tf.concat([row[index] for index, row in enumerate(rows)], -1)
    chosen = tf.split(tf.one_hot(tf.argmax(diagonal, -1, tf.int32), 4), 4, -1)
    return unit(sum(is_it * tf.concat(row, -1) for is_it, row in zip(chosen, rows, strict=True)))


def _dot(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(first * second, -1, keepdims=True)
