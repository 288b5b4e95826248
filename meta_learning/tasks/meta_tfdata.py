"""Merging and splitting the leading axes of structures. Any axis may be unknown or empty."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.errors import SpecError


def shape_of(tensor: tf.Tensor) -> list[Any]:
    """A tensor's sizes: ints where they are known, scalar tensors elsewhere."""
    static = tf.TensorShape(tensor.shape).as_list()
    return [tf.shape(tensor)[axis] if n is None else n for axis, n in enumerate(static)]


def _is_array(value: Any) -> bool:
    return tf.is_tensor(value) or isinstance(value, np.ndarray)


def _map_tensors(function: Callable[[tf.Tensor], tf.Tensor], structure: Any) -> Any:
    return tf.nest.map_structure(lambda x: function(x) if _is_array(x) else x, structure)


def merge_first_n_dims(structure: Any, n: int) -> Any:
    """Returns the nest with the first `n` axes merged, in each tensor that has as many."""

    def merge(tensor: tf.Tensor) -> tf.Tensor:
        shape = shape_of(tensor)
        return tensor if len(shape) < n else tf.reshape(tensor, [math.prod(shape[:n]), *shape[n:]])

    return _map_tensors(merge, structure)


def expand_batch_dims(structure: Any, batch_sizes: Sequence[Any] | tf.Tensor) -> Any:
    """Returns the nest with axis 0 of each tensor split into `batch_sizes`. Scalars pass."""
    sizes = tf.unstack(batch_sizes) if tf.is_tensor(batch_sizes) else list(batch_sizes)

    def expand(tensor: tf.Tensor) -> tf.Tensor:
        shape = shape_of(tensor)
        return tf.reshape(tensor, [*sizes, *shape[1:]]) if shape else tensor

    return _map_tensors(expand, structure)


def flatten_batch_examples(tensor_collection: Any) -> Any:
    """Returns [tasks, samples, ...] as [tasks * samples, ...]. Tensors of rank 1 pass."""
    return merge_first_n_dims(tensor_collection, 2)


def multi_batch_apply(f: Callable[..., Any], num_batch_dims: int, *args: Any, **kwargs: Any) -> Any:
    """Returns what `f`, which takes one batch axis, gives for tensors that share several."""
    tensors = (x for x in tf.nest.flatten((args, kwargs)) if _is_array(x))
    first = next((x for x in tensors if len(x.shape) >= num_batch_dims), None)
    if first is None:
        raise SpecError(
            f"multi_batch_apply: expected a tensor of rank {num_batch_dims} or more, found none"
        )
    args, kwargs = merge_first_n_dims((args, kwargs), num_batch_dims)
    return expand_batch_dims(f(*args, **kwargs), shape_of(first)[:num_batch_dims])
