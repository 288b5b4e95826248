"""Specs derived from other specs, and tensors brought in line with them."""

from typing import Any

import tensorflow as tf

from tensor2robot.errors import SpecError
from tensor2robot.specs.struct import TensorSpecStruct
from tensor2robot.specs.structure import (
    Structure,
    assert_valid_spec_structure,
    flat_specs,
    flatten_spec_structure,
    is_flat_spec_or_tensors_structure,
    map_with_paths,
)
from tensor2robot.specs.tensor_spec import ExtendedTensorSpec, describe


def _map_specs(function: Any, structure: Structure) -> Any:
    assert_valid_spec_structure(structure)
    return map_with_paths(
        lambda path, leaf: (
            None if leaf is None else function(path, ExtendedTensorSpec.to_spec(leaf))
        ),
        structure,
    )


def copy_tensorspec(
    spec_structure: Structure, prefix: str = "", batch_size: int | None = None
) -> Structure:
    """Copies specs under new names.

    Args:
      prefix: Each name becomes `prefix/name`. An unnamed spec is read from the record key that
        equals its path, so it becomes `prefix/path`.
      batch_size: If positive, prepends an axis of that size; if negative, an unknown axis.
    """

    def copy(path: str, spec: ExtendedTensorSpec) -> ExtendedTensorSpec:
        name = f"{prefix}/{spec.name or path}" if prefix else spec.name
        return ExtendedTensorSpec.from_spec(spec, name=name, batch_size=batch_size)

    return _map_specs(copy, spec_structure)


def filter_required_flat_tensor_spec(flat_tensor_spec: Structure) -> TensorSpecStruct:
    """Returns the flat dict `flat_tensor_spec` without its optional specs."""
    if not is_flat_spec_or_tensors_structure(flat_tensor_spec):
        raise SpecError("Expected a flat dict of specs; pass it through flatten_spec_structure")
    specs = flatten_spec_structure(flat_tensor_spec).items()
    return TensorSpecStruct((k, s) for k, s in specs if not getattr(s, "is_optional", False))


def add_sequence_length_specs(spec_structure: Structure) -> TensorSpecStruct:
    """Returns `spec_structure` flat, with a scalar int64 `<key>_length` for each sequence."""
    specs = flat_specs(spec_structure)
    for key, spec in specs.items():
        if spec.is_sequence:
            specs[f"{key}_length"] = ExtendedTensorSpec(
                (),
                tf.int64,
                name=f"{spec.name or key}_length",
                is_optional=spec.is_optional,
                dataset_key=spec.dataset_key,
            )
    return specs


def replace_dtype(tensor_spec_struct: Any, from_dtype: tf.DType, to_dtype: tf.DType) -> Structure:
    """Returns the flat `tensor_spec_struct`, with `from_dtype` changed in place to `to_dtype`."""
    for key, spec in list(tensor_spec_struct.items()):
        if spec is not None and spec.dtype == from_dtype:
            tensor_spec_struct[key] = ExtendedTensorSpec.from_spec(spec, dtype=to_dtype)
    return tensor_spec_struct


def cast_float32_to_bfloat16(tensor_spec_struct: Any, output_spec: Structure) -> Structure:
    """Casts float32 tensors to bfloat16, in place.

    Args:
      tensor_spec_struct: Tensors by path.
      output_spec: Only tensors that are bfloat16 here are cast.
    """
    for key, spec in flat_specs(output_spec).items():
        tensor = tensor_spec_struct.get(key)
        if tensor is not None and (tensor.dtype, spec.dtype) == (tf.float32, tf.bfloat16):
            tensor_spec_struct[key] = tf.cast(tensor, tf.bfloat16)
    return tensor_spec_struct


def is_encoded_image_spec(spec: tf.TensorSpec) -> bool:
    """Returns whether records hold `spec` as JPEG or PNG. Its name plays no part."""
    return (getattr(spec, "data_format", None) or "").lower() in ("jpeg", "jpg", "png")


def check_image_spec(key: str, spec: ExtendedTensorSpec) -> None:
    """Raises unless an image could be decoded into `spec`."""
    if spec.dtype not in (tf.uint8, tf.uint16) and not spec.dtype.is_floating:
        raise SpecError(
            f"Image spec {key!r}: expected uint8, uint16 or a float dtype, found {spec.dtype.name}"
        )
    if (spec.shape.rank or 0) < 3 or spec.shape[-1] not in (1, 3):
        raise SpecError(
            f"Image spec {key!r}: expected a shape that ends in [height, width, 1 or 3], "
            f"found {describe(spec)}"
        )


def with_integer_images(spec_structure: Structure) -> TensorSpecStruct:
    """Returns flat specs in which float images are uint8, as records and cameras deliver them."""
    specs = flat_specs(spec_structure)
    for key, spec in specs.items():
        if is_encoded_image_spec(spec):
            check_image_spec(key, spec)
            specs[key] = spec.replace(dtype=tf.uint8) if spec.dtype.is_floating else spec
    return specs


def scale_image(image: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Scales a uint8 or uint16 image to [0, 1]."""
    return tf.cast(tf.cast(image, tf.float32) * (1 / image.dtype.max), dtype)
