"""Flattening and packing structures: nests of dicts, named tuples, lists and tuples."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot.errors import SpecError
from tensor2robot.specs.struct import TensorSpecStruct
from tensor2robot.specs.tensor_spec import ExtendedTensorSpec, describe

# A nest of dicts, named tuples, lists and tuples, whose leaves are specs, tensors, arrays or None.
Structure = Any

# Not beside the struct, which a robot imports without Keras.
compat.register_mapping(TensorSpecStruct)


def _is_leaf(value: Any) -> bool:
    kinds = (tf.TensorSpec, np.ndarray, np.generic)
    return value is None or isinstance(value, kinds) or tf.is_tensor(value)


def _children(structure: Structure) -> list[tuple[Any, Any]] | None:
    """A container's (key, child) pairs in `tf.nest` order, or None for a leaf."""
    if isinstance(structure, Mapping):
        return [(key, structure[key]) for key in sorted(structure)]
    if isinstance(structure, list | tuple):
        keys = getattr(structure, "_fields", range(len(structure)))
        return list(zip(keys, structure, strict=True))
    return None


def _join(path: str, key: Any) -> str:
    return f"{path}/{key}" if path else str(key)


def _leaves(structure: Structure, path: str = "") -> Iterator[tuple[str, Any]]:
    children = _children(structure)
    if children is None:
        yield path, structure
    for key, child in children or ():
        yield from _leaves(child, _join(path, key))


def map_with_paths(
    function: Callable[[str, Any], Any], structure: Structure, path: str = ""
) -> Any:
    """Returns `structure`, in its own container types, with each leaf `function(path, leaf)`."""
    if isinstance(structure, Mapping):
        mapped = {k: map_with_paths(function, v, _join(path, k)) for k, v in structure.items()}
        return type(structure)(mapped)  # type: ignore[call-arg]
    children = _children(structure)
    if children is None:
        return function(path, structure)
    values = [map_with_paths(function, child, _join(path, key)) for key, child in children]
    return type(structure)(*values) if hasattr(structure, "_fields") else type(structure)(values)


def assert_valid_spec_structure(spec_structure: Structure) -> None:
    """Checks a structure.

    Args:
      spec_structure: A nest of dicts, named tuples, lists and tuples.

    Raises:
      SpecError: If a leaf is not a spec, a tensor, an array or None, or if two specs of one name
        differ in shape or dtype.
    """
    named: dict[tuple[str, str], tuple[str, ExtendedTensorSpec]] = {}
    for path, leaf in _leaves(spec_structure):
        if not _is_leaf(leaf):
            raise SpecError(
                f"{path}: expected a spec, a tensor, an array or None, found {type(leaf).__name__}"
            )
        if isinstance(leaf, tf.TensorSpec) and leaf.name:
            spec = ExtendedTensorSpec.to_spec(leaf)
            first_path, first = named.setdefault((spec.dataset_key, spec.name), (path, spec))
            if first != spec:
                raise SpecError(
                    f"{first_path} and {path} are both named {spec.name!r}, so they must agree; "
                    f"found {describe(first)} and {describe(spec)}"
                )


def is_flat_spec_or_tensors_structure(spec_or_tensors: Structure) -> bool:
    """Returns whether `spec_or_tensors` is a dict of only specs, tensors, arrays and None."""
    return isinstance(spec_or_tensors, Mapping) and all(map(_is_leaf, spec_or_tensors.values()))


def flatten_spec_structure(spec_structure: Structure, filter_none: bool = True) -> TensorSpecStruct:
    """Keys a structure's leaves by their `a/b/c` paths.

    Args:
      filter_none: Whether to drop leaves that are None.

    Returns:
      A new struct: in the order given if that was flat, and otherwise as `tf.nest` sorts.
    """
    assert_valid_spec_structure(spec_structure)
    flat = is_flat_spec_or_tensors_structure(spec_structure)
    leaves = spec_structure.items() if flat else _leaves(spec_structure)
    return TensorSpecStruct((k, v) for k, v in leaves if v is not None or not filter_none)


def flat_specs(spec_structure: Structure) -> TensorSpecStruct:
    """Flattens a structure, which may be None, into `ExtendedTensorSpec`s."""
    flat = flatten_spec_structure(spec_structure)
    return TensorSpecStruct((k, ExtendedTensorSpec.to_spec(v)) for k, v in flat.items())


def pack_flat_sequence_to_spec_structure(spec_structure: Structure, flat: Mapping[str, Any]) -> Any:
    """Arranges flat tensors as their specs are arranged.

    Args:
      flat: Tensors by path. Those with no spec are dropped.

    Returns:
      The specs' structure, with None for each absent optional tensor.

    Raises:
      SpecError: If `flat` is nested, or lacks a required tensor.
    """
    assert_valid_spec_structure(spec_structure)
    if not is_flat_spec_or_tensors_structure(flat):
        raise SpecError("Expected a flat dict of tensors; pass it through flatten_spec_structure")

    def pick(path: str, spec: Any) -> Any:
        if spec is None:
            return None
        if flat.get(path) is None and not getattr(spec, "is_optional", False):
            raise SpecError(f"{path} is required but missing; found {list(flat)}")
        return flat.get(path)

    packed = map_with_paths(pick, spec_structure)
    if isinstance(packed, TensorSpecStruct):
        return TensorSpecStruct((key, packed[key]) for key in sorted(packed))
    return packed
