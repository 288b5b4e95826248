"""How a spec's tensor lies in a record: in which kind of list, and as how many entries."""

import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tensor2robot.errors import SpecError
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct, is_encoded_image_spec
from tensor2robot.specs.images import check_image_spec
from tensor2robot.specs.structure import flat_specs
from tensor2robot.specs.tensor_spec import describe

# Flat, and each named for its record key. Unlike in a struct, one name may have several meanings.
Specs = dict[str, ExtendedTensorSpec]

LIST_NAMES = {tf.float32: "float_list", tf.int64: "int64_list", tf.string: "bytes_list"}
_GROUPS = ("features/", "labels/")


def is_raw(spec: ExtendedTensorSpec) -> bool:
    """Whether the tensor is one string of little-endian bytes, compressed ("zlib") or not."""
    return (spec.data_format or "").lower() in ("raw", "zlib")


def list_dtype(spec: ExtendedTensorSpec) -> tf.DType:
    """The dtype of the record's list: float32, int64 or string."""
    if spec.data_format or spec.dtype == tf.string:
        return tf.string
    return tf.float32 if spec.dtype.is_floating else tf.int64


def list_shape(spec: ExtendedTensorSpec) -> list[int | None]:
    """The shape of the list's entries in one record or step. An image is one entry."""
    shape = list(spec.shape)
    return shape[:-3] if is_encoded_image_spec(spec) else [] if is_raw(spec) else shape


def known_size(shape: Any) -> int:
    """The product of the sizes that are known."""
    return math.prod(size for size in shape if size is not None)


def named_specs(spec_structure: Any) -> Specs:
    """Flattens specs, gives unnamed ones their path as a name, and refuses what no record holds."""
    specs = {}
    for key, spec in flat_specs(spec_structure).items():
        if is_encoded_image_spec(spec):
            check_image_spec(key, spec)
        elif spec.data_format and not is_raw(spec):
            raise SpecError(
                f"Spec {key!r}: expected a data_format of 'jpeg', 'png', 'raw', 'zlib' or None, "
                f"found {spec.data_format!r}"
            )
        dtype = spec.dtype
        is_number = dtype.is_floating or dtype.is_integer or dtype.is_bool
        if not is_number and (dtype != tf.string or is_raw(spec)):
            raise SpecError(f"Spec {key!r}: records cannot hold {dtype.name} in this format")
        is_loose = is_raw(spec) and not spec.shape.is_fully_defined()
        if spec.shape.rank is None or None in list_shape(spec)[1:] or is_loose:
            raise SpecError(
                f"Spec {key!r}: in a record only the first axis may be unknown (none, for raw "
                f"bytes), found {describe(spec)}"
            )
        specs[key] = spec.replace(name=spec.name or key)
    return specs


def join_specs(feature_spec: Any, label_spec: Any) -> Specs:
    """Puts features under `features/` and labels under `labels/`, to be parsed in one pass."""
    groups = zip(_GROUPS, (feature_spec, label_spec), strict=True)
    return {group + k: spec for group, specs in groups for k, spec in named_specs(specs).items()}


def split_groups(joined: Mapping[str, Any]) -> tuple[TensorSpecStruct, TensorSpecStruct | None]:
    """Undoes `join_specs`, on specs or tensors: sorted features, and labels or None."""
    features, labels = (
        TensorSpecStruct(
            (k[len(group) :], joined[k]) for k in sorted(joined) if k.startswith(group)
        )
        for group in _GROUPS
    )
    return features, labels or None


def user_key(key: str) -> str:
    """A joined key as the user wrote it."""
    return key.split("/", 1)[1] if key.startswith(_GROUPS) else key
