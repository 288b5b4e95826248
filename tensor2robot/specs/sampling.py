"""Placeholders and made-up values that match specs."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.specs.structure import Structure, assert_valid_spec_structure, map_with_paths
from tensor2robot.specs.tensor_spec import ExtendedTensorSpec


def _make(
    make: Callable[[list[Any], ExtendedTensorSpec], Any],
    structure: Structure,
    batch: list[Any],
    unknown: int | None,
) -> Structure:
    """Calls `make(shape, spec)` for each spec, with `unknown` for time and for unknown sizes."""

    def leaf(_: str, spec: Any) -> Any:
        if spec is None:
            return None
        spec = ExtendedTensorSpec.to_spec(spec)
        shape = [None] * spec.is_sequence + spec.shape.as_list()
        return make(batch + [unknown if size is None else size for size in shape], spec)

    assert_valid_spec_structure(structure)
    return map_with_paths(leaf, structure)


def _batch_axis(batch_size: int | None) -> list[Any]:
    return [batch_size] if batch_size is not None and batch_size > 0 else []


def make_placeholders(spec_structure: Structure, batch_size: int | None = None) -> Structure:
    """Makes a graph-mode placeholder for each spec, named as the spec is.

    Args:
      batch_size: The size of axis 0. None: unknown. 0: no batch axis.
    """
    batch = [None] if batch_size is None else _batch_axis(batch_size)

    def placeholder(shape: list[int | None], spec: ExtendedTensorSpec) -> tf.Tensor:
        # A record key may hold any character, and an op's name only these.
        name = re.sub(r"[^A-Za-z0-9_./-]", "_", spec.name or "").strip("_/-")
        return tf.compat.v1.placeholder(spec.dtype, shape, name or None)

    return _make(placeholder, spec_structure, batch, None)


def make_constant_numpy(
    spec_structure: Structure,
    constant_value: Any,
    batch_size: int | None = 2,
    sequence_length: int = 3,
) -> Structure:
    """Makes a filled array for each spec.

    Args:
      batch_size: The size of axis 0. None or 0: no batch axis.
      sequence_length: The size of time and of unknown axes.
    """

    def constant(shape: list[int], spec: ExtendedTensorSpec) -> np.ndarray:
        dtype = spec.dtype
        is_text = dtype == tf.string and not isinstance(constant_value, bytes)
        value = str(constant_value).encode() if is_text else constant_value
        return np.full(shape, value, dtype.as_numpy_dtype)

    return _make(constant, spec_structure, _batch_axis(batch_size), sequence_length)


def make_random_numpy(
    spec_structure: Structure,
    batch_size: int | None = 2,
    sequence_length: int = 3,
    seed: int | np.random.Generator | None = None,
) -> Structure:
    """Makes an array for each spec, uniform in [0, 1), or in [0, 255) for integers.

    Args:
      batch_size: The size of axis 0. None or 0: no batch axis.
      sequence_length: The size of time and of unknown axes.
      seed: Fixes the values. None: new ones each time.
    """
    generator = np.random.default_rng(seed)

    def draw(shape: list[int], spec: ExtendedTensorSpec) -> np.ndarray:
        dtype = spec.dtype
        if dtype == tf.string:
            return np.array(generator.integers(255, size=shape).astype(bytes), object)
        if dtype.is_floating:
            return np.array(generator.random(shape), dtype.as_numpy_dtype)
        limit = 2 if dtype.is_bool else min(255, dtype.max)
        return np.array(generator.integers(limit, size=shape), dtype.as_numpy_dtype)

    return _make(draw, spec_structure, _batch_axis(batch_size), sequence_length)
