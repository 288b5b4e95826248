"""Passes over more pictures than fit in memory at once."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tensor2robot.meta_learning.task_map import count_of, sum_of_turns
from tensor2robot.models import Batch, Outputs
from tensor2robot.specs import flatten_spec_structure
from tensor2robot.specs.structure import flat_specs, map_with_paths

_VALUES = 2**22  # In a chunk's features: 341 colour pictures of 64×64.
_FEWEST_SAMPLES = 32
_SMALLEST_PICTURE = 1000


def size_for(feature_specs: Any) -> int | None:
    """How many samples make a chunk. None: samples are small, or whole episodes, so all of them."""
    specs = flat_specs(feature_specs).values()
    if any(spec.is_sequence or not spec.shape.is_fully_defined() for spec in specs):
        return None
    values = sum(spec.shape.num_elements() for spec in specs if spec.shape.rank >= 3)
    return max(_FEWEST_SAMPLES, _VALUES // values) if values >= _SMALLEST_PICTURE else None


def joined(function: Callable[[Batch], Outputs], batch: Batch, size: int) -> Outputs:
    """`function(batch)`, whose results have a row for each sample, a chunk at a time."""
    count = count_of(flatten_spec_structure(batch))
    traced = _traced(lambda start: function(_rows(batch, start, tf.minimum(start + size, count))))
    like = traced.structured_outputs

    def turn(start: tf.Tensor, done: Outputs) -> tuple[tf.Tensor, Outputs]:
        return start + size, {k: tf.concat([done[k], v], 0) for k, v in traced(start).items()}

    # LiteRT cannot start from empty tensors, so the first row is a blank.
    blank = {key: tf.zeros([1, *value.shape[1:]], value.dtype) for key, value in like.items()}
    shapes = {key: tf.TensorShape([None, *value.shape[1:]]) for key, value in like.items()}
    _, done = tf.while_loop(
        lambda start, _: start < count,
        turn,
        (0, blank),
        (tf.TensorShape([]), shapes),
        parallel_iterations=1,
    )
    return {key: value[1:] for key, value in done.items()}


def averaged(function: Callable[[Batch], Outputs], batch: Batch, size: int) -> Outputs:
    """`function(batch)`, whose results are means over samples, a chunk at a time.

    Each chunk takes every nth sample, so that its batch statistics are like those of the whole.
    """
    count = count_of(flatten_spec_structure(batch))
    turns = -(-count // size)

    def share(turn: tf.Tensor) -> Outputs:
        rows = -((turn - count) // turns)
        results = function(_rows(batch, turn, count, turns)).items()
        return {k: v * (tf.cast(rows, v.dtype) / tf.cast(count, v.dtype)) for k, v in results}

    return sum_of_turns(_traced(share), turns)


def _rows(batch: Batch, *limits: Any) -> Batch:
    def rows(x: tf.Tensor) -> tf.Tensor:
        # A stride that is a tensor makes TensorFlow forget even the rank.
        return tf.ensure_shape(x[slice(*limits)], [None, *x.shape[1:]])

    return map_with_paths(lambda _, x: None if x is None else rows(x), batch)


def _traced(function: Callable[[tf.Tensor], Outputs]) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int32))
