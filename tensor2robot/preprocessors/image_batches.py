"""The forms in which images come to a transformation, and one random draw for each example."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tensor2robot.errors import SpecError
from tensor2robot.randomness import next_seed

# A list of batches, each [batch, ..., height, width, depth], or of single images; or one of either.
Images = Any


def as_batches(images: Images) -> list[tf.Tensor]:
    """Returns `images` as a list of batches. A single image becomes a batch of one."""
    tensors = [tf.convert_to_tensor(x) for x in _as_list(images)]
    if {min(x.shape.rank or 0, 4) for x in tensors} not in ({3}, {4}):
        raise SpecError(
            "Expected images of [height, width, depth], or else batches of them, found shapes "
            f"{[str(x.shape) for x in tensors]}"
        )
    return [x[None] if x.shape.rank == 3 else x for x in tensors]


def as_given(images: Images, batches: Sequence[tf.Tensor]) -> Images:
    """Returns `batches` in the form that `images` had before `as_batches`."""
    pairs = zip(_as_list(images), batches, strict=True)
    results = [batch[0] if len(given.shape) == 3 else batch for given, batch in pairs]
    return results if isinstance(images, Sequence) else results[0]


def _as_list(tensors: Images) -> list[Any]:
    """Returns a list of `tensors`, which may be a single one."""
    return list(tensors) if isinstance(tensors, Sequence) else [tensors]


def draw_uniform(batch: tf.Tensor, low: float, high: float) -> tf.Tensor:
    """Returns a number from `low` to `high` for each example of `batch`."""
    return tf.random.stateless_uniform(tf.shape(batch)[:1], next_seed(), low, high)


def per_example(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Returns [batch] `values` in a shape that broadcasts against `like`."""
    values = tf.reshape(values, [-1] + [1] * (len(like.shape) - 1))
    return values if values.dtype == tf.bool else tf.cast(values, like.dtype)
