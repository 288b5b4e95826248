"""Specs derived from other specs, and tensors brought in line with them."""

from typing import Any

import tensorflow as tf

from tensor2robot.errors import SpecError
from tensor2robot.specs.struct import TensorSpecStruct
from tensor2robot.specs.structure import (
    assert_valid_spec_structure,
    flat_specs,
    flatten_spec_structure,
    is_flat_spec_or_tensors_structure,
    map_with_paths,
)
from tensor2robot.specs.tensor_spec import ExtendedTensorSpec


def _map_specs(function: Any, structure: Any) -> Any:
    assert_valid_spec_structure(structure)
    return map_with_paths(
        lambda path, leaf: (
            None if leaf is None else function(path, ExtendedTensorSpec.to_spec(leaf))
        ),
        structure,
    )


def tensorspec_from_tensors(tensors: Any) -> Any:
    """Returns the specs of a structure of tensors or arrays."""
    return _map_specs(lambda _, spec: spec, tensors)


def copy_tensorspec(spec_structure: Any, prefix: str = "", batch_size: int | None = None) -> Any:
    """Copies specs, naming each `prefix/name`. `batch_size` is as in `from_spec`.

    An unnamed spec is read from the record key that equals its path, so it becomes `prefix/path`.
    """

    def copy(path: str, spec: ExtendedTensorSpec) -> ExtendedTensorSpec:
        name = f"{prefix}/{spec.name or path}" if prefix else spec.name
        return ExtendedTensorSpec.from_spec(spec, name=name, batch_size=batch_size)

    return _map_specs(copy, spec_structure)


def maybe_ignore_batch(spec_or_tensors: Any, ignore_batch: bool = False) -> Any:
    """With `ignore_batch`, returns the structure's specs without axis 0."""
    if not ignore_batch:
        return spec_or_tensors
    return _map_specs(lambda _, spec: spec.replace(shape=spec.shape[1:]), spec_or_tensors)


def filter_required_flat_tensor_spec(flat_tensor_spec: Any) -> TensorSpecStruct:
    """Drops the optional specs of a flat structure."""
    if not is_flat_spec_or_tensors_structure(flat_tensor_spec):
        raise SpecError("Expected a flat dict of specs; pass it through flatten_spec_structure")
    specs = flatten_spec_structure(flat_tensor_spec).items()
    return TensorSpecStruct((k, s) for k, s in specs if not getattr(s, "is_optional", False))


def filter_spec_structure_by_dataset(
    spec_structure: Any, dataset_key: str | None, filter_none: bool = True
) -> TensorSpecStruct:
    """Keeps the specs that one data set holds. An empty key keeps all."""
    specs = flatten_spec_structure(spec_structure, filter_none).items()
    return TensorSpecStruct(
        (k, s) for k, s in specs if not dataset_key or getattr(s, "dataset_key", "") == dataset_key
    )


def add_sequence_length_specs(spec_structure: Any) -> TensorSpecStruct:
    """Adds a scalar int64 `<key>_length` for each sequence spec."""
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


def replace_dtype(tensor_spec_struct: Any, from_dtype: tf.DType, to_dtype: tf.DType) -> Any:
    """Changes the dtype of matching specs in a flat structure, in place, and returns it."""
    for key, spec in list(tensor_spec_struct.items()):
        if spec is not None and spec.dtype == from_dtype:
            tensor_spec_struct[key] = ExtendedTensorSpec.from_spec(spec, dtype=to_dtype)
    return tensor_spec_struct


def cast_float32_to_bfloat16(tensor_spec_struct: Any, output_spec: Any) -> Any:
    """Casts, in place, the float32 tensors whose `output_spec` is bfloat16."""
    for key, spec in flat_specs(output_spec).items():
        tensor = tensor_spec_struct.get(key)
        if tensor is not None and (tensor.dtype, spec.dtype) == (tf.float32, tf.bfloat16):
            tensor_spec_struct[key] = tf.cast(tensor, tf.bfloat16)
    return tensor_spec_struct


def cast_bfloat16_to_float32(tensor_spec_struct: Any) -> Any:
    """Casts, in place, every bfloat16 tensor of a flat structure."""
    for key, tensor in list(tensor_spec_struct.items()):
        if tensor is not None and tensor.dtype == tf.bfloat16:
            tensor_spec_struct[key] = tf.cast(tensor, tf.float32)
    return tensor_spec_struct


def pad_or_clip_tensor_to_spec_shape(tensor: tf.Tensor, tensor_spec: tf.TensorSpec) -> tf.Tensor:
    """Cuts axis 1 of a batch to the spec's length, or pads it with `varlen_default_value`."""
    length = tensor_spec.shape[0]
    tensor = tf.convert_to_tensor(tensor)[:, :length]
    paddings = [[0, 0]] * tensor.shape.rank
    paddings[1] = [0, length - tf.shape(tensor)[1]]
    value = getattr(tensor_spec, "varlen_default_value", None)
    fill = (value or "") if tensor.dtype == tf.string else tf.cast(value or 0, tensor.dtype)
    padded = tf.pad(tensor, paddings, constant_values=fill)
    return tf.ensure_shape(padded, [tensor.shape[0], length, *tensor.shape[2:]])
