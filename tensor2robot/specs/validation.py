"""Checking tensors against specs. One error lists every mismatch."""

from typing import Any

import tensorflow as tf

from tensor2robot.errors import SpecError, did_you_mean
from tensor2robot.specs.struct import TensorSpecStruct
from tensor2robot.specs.structure import (
    Structure,
    flat_specs,
    flatten_spec_structure,
    pack_flat_sequence_to_spec_structure,
)
from tensor2robot.specs.tensor_spec import ExtendedTensorSpec, describe


def _mismatch(expected: Any, actual: Any, ignore_batch: bool) -> str | None:
    want, have = ExtendedTensorSpec.to_spec(expected), ExtendedTensorSpec.to_spec(actual)
    axes = ["batch"] if ignore_batch else []
    if want.is_sequence and have.is_extracted:
        axes.append("time")
    shape = tf.TensorShape([None] * len(axes)).concatenate(want.shape)
    if want.dtype == have.dtype and shape.is_compatible_with(have.shape):
        return None
    after = f" after the {' and '.join(axes)} {'axes' if axes[1:] else 'axis'}" if axes else ""
    return f"expected {describe(want)}{after}, found {describe(have)}"


def _check(expected: Any, actual: Any, ignore_batch: bool, exact: bool, what: str) -> None:
    specs, found = flat_specs(expected), flatten_spec_structure(actual)
    extras = [key for key in found if key not in specs]
    problems = [f"{key}: not in the specs" for key in extras] if exact else []
    for key, spec in specs.items():
        if key in found:
            if problem := _mismatch(spec, found[key], ignore_batch):
                problems.append(f"{key}: {problem}")
        elif exact or not spec.is_optional:
            problems.append(
                f"{key}: missing; expected {describe(spec)}.{did_you_mean(key, extras)}"
            )
    if problems:
        raise SpecError("\n  ".join([f"{what} do not match the specs:", *problems]))


def assert_equal(expected: Any, actual: Any, ignore_batch: bool = False) -> None:
    """Checks that two structures have the same keys, dtypes and shapes.

    Args:
      ignore_batch: Whether the tensors have a batch axis that the specs lack.
    """
    _check(expected, actual, ignore_batch, exact=True, what="The tensors")


def assert_required(
    expected: Any, actual: Any, ignore_batch: bool = False, *, what: str = "The tensors"
) -> None:
    """Like `assert_equal`, but allows extra tensors and absent optional ones.

    Args:
      ignore_batch: Whether the tensors have a batch axis that the specs lack.
    """
    _check(expected, actual, ignore_batch, exact=False, what=what)


def validate_and_flatten(
    expected_spec: Structure,
    actual_tensors_or_spec: Structure,
    ignore_batch: bool = False,
    *,
    what: str = "The tensors",
) -> TensorSpecStruct:
    """Checks tensors with `assert_required`, and flattens them.

    Args:
      ignore_batch: Whether the tensors have a batch axis that the specs lack.

    Returns:
      A flat struct, which keeps any extra tensors.
    """
    assert_required(expected_spec, actual_tensors_or_spec, ignore_batch, what=what)
    return flatten_spec_structure(actual_tensors_or_spec)


def validate_and_pack(
    expected_spec: Structure,
    actual_tensors_or_spec: Structure,
    ignore_batch: bool = False,
    *,
    what: str = "The tensors",
) -> Structure:
    """Checks tensors with `assert_required`, and arranges them as the specs are.

    Args:
      ignore_batch: Whether the tensors have a batch axis that the specs lack.

    Returns:
      The specs' structure, with None for each absent optional tensor.
    """
    flat = validate_and_flatten(expected_spec, actual_tensors_or_spec, ignore_batch, what=what)
    return pack_flat_sequence_to_spec_structure(expected_spec, flat)


def pack_batch(specs: Any, batch: Any, what: str) -> Structure:
    """Turns a batch of tensors or arrays into what a model's or preprocessor's methods take.

    That is tensors arranged as the specs are, with a struct in place of a plain dict, and with the
    `<key>_length` of each sequence when the batch has it. None stays None.
    """
    if batch is None or specs is None:
        return None
    flat = validate_and_flatten(specs, batch, ignore_batch=True, what=what)
    tensors = {key: tf.convert_to_tensor(value) for key, value in flat.items()}
    packed = pack_flat_sequence_to_spec_structure(specs, tensors)
    if not isinstance(packed, dict):
        return packed
    lengths = [f"{key}_length" for key, spec in flat_specs(specs).items() if spec.is_sequence]
    return TensorSpecStruct(packed, **{key: tensors[key] for key in lengths if key in tensors})
