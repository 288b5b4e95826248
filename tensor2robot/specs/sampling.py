"""Placeholders and made-up values that match specs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.specs.structure import assert_valid_spec_structure, map_with_paths
from tensor2robot.specs.tensor_spec import ExtendedTensorSpec


def _make(
    make: Callable[[list[Any], tf.DType], Any],
    structure: Any,
    batch: list[Any],
    unknown: int | None,
) -> Any:
    """Calls `make(shape, dtype)` for each spec, with `unknown` for time and for unknown sizes."""

    def leaf(_: str, spec: Any) -> Any:
        if spec is None:
            return None
        spec = ExtendedTensorSpec.to_spec(spec)
        shape = [None] * spec.is_sequence + spec.shape.as_list()
        return make(batch + [unknown if size is None else size for size in shape], spec.dtype)

    assert_valid_spec_structure(structure)
    return map_with_paths(leaf, structure)


def _batch_axis(batch_size: int | None) -> list[Any]:
    return [batch_size] if batch_size is not None and batch_size > 0 else []


def make_placeholders(spec_structure: Any, batch_size: int | None = None) -> Any:
    """Returns graph-mode placeholders. `batch_size` None is an unknown size; 0 is no batch axis."""
    batch = [None] if batch_size is None else _batch_axis(batch_size)
    return _make(
        lambda shape, dtype: tf.compat.v1.placeholder(dtype, shape), spec_structure, batch, None
    )


def make_constant_numpy(
    spec_structure: Any, constant_value: Any, batch_size: int | None = 2, sequence_length: int = 3
) -> Any:
    """Returns filled arrays. Time and unknown axes have `sequence_length` entries."""

    def constant(shape: list[int], dtype: tf.DType) -> np.ndarray:
        is_text = dtype == tf.string and not isinstance(constant_value, bytes)
        value = str(constant_value).encode() if is_text else constant_value
        return np.full(shape, value, dtype.as_numpy_dtype)

    return _make(constant, spec_structure, _batch_axis(batch_size), sequence_length)


def make_random_numpy(
    spec_structure: Any,
    batch_size: int | None = 2,
    sequence_length: int = 3,
    seed: int | np.random.Generator | None = None,
) -> Any:
    """Like `make_constant_numpy`, but uniform in [0, 1), or in [0, 255) for integers."""
    generator = np.random.default_rng(seed)

    def draw(shape: list[int], dtype: tf.DType) -> np.ndarray:
        if dtype == tf.string:
            return np.array(generator.integers(255, size=shape).astype(bytes), object)
        if dtype.is_floating:
            return np.array(generator.random(shape), dtype.as_numpy_dtype)
        limit = 2 if dtype.is_bool else min(255, dtype.max)
        return np.array(generator.integers(limit, size=shape), dtype.as_numpy_dtype)

    return _make(draw, spec_structure, _batch_axis(batch_size), sequence_length)


def make_random_tensors(
    spec_structure: Any, batch_size: int | None = 2, sequence_length: int = 3
) -> Any:
    """Like `make_random_numpy`, as random ops."""

    def draw(shape: list[int], dtype: tf.DType) -> tf.Tensor:
        if dtype.is_floating:
            return tf.random.uniform(shape, dtype=dtype)
        limit = 2 if dtype.is_bool else 255 if dtype == tf.string else min(255, dtype.max)
        values = tf.random.uniform(shape, maxval=int(limit), dtype=tf.int32)
        return tf.as_string(values) if dtype == tf.string else tf.cast(values, dtype)

    return _make(draw, spec_structure, _batch_axis(batch_size), sequence_length)
