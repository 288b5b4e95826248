"""The description of one tensor."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.errors import SpecError
from tensor2robot.specs import protos

# The constructor's arguments after `shape` and `dtype`, with their normalised defaults.
DEFAULTS: dict[str, Any] = {
    "name": None,
    "is_optional": False,
    "is_sequence": False,
    "is_extracted": False,
    "data_format": None,
    "dataset_key": "",
    "varlen_default_value": None,
}


class ExtendedTensorSpec(tf.TensorSpec):
    """An immutable `tf.TensorSpec` that also says how the tensor is stored.

    Two specs are equal when their shapes and dtypes are.

    Args:
      shape: Without the batch and time axes. A bare int means rank 1.
      dtype: Anything `tf.as_dtype` takes.
      name: The key in records. None: the spec's path in its struct.
      is_optional: Whether the tensor may be absent.
      is_sequence: Whether the tensor has a time axis after the batch axis.
      is_extracted: Whether the spec was read off a tensor, so that `shape` has all its axes.
      data_format: "jpeg" or "png" for an encoded image, "raw" for little-endian bytes.
      dataset_key: Which of several zipped data sets holds the tensor.
      varlen_default_value: If set, records hold any number of entries along axis 0, and are clipped
        or padded with this value to `shape[0]`.

    Raises:
      SpecError: If `shape` does not suit a `varlen_default_value`.
    """

    __slots__ = [f"_{field}" for field in DEFAULTS if field != "name"]

    def __init__(
        self,
        shape: Any,
        dtype: Any,
        name: str | None = None,
        is_optional: bool | None = None,
        is_sequence: bool = False,
        is_extracted: bool = False,
        data_format: str | None = None,
        dataset_key: str | None = None,
        varlen_default_value: Any = None,
    ) -> None:
        super().__init__((shape,) if isinstance(shape, int | np.integer) else shape, dtype, name)
        self._is_optional = bool(is_optional)
        self._is_sequence = bool(is_sequence)
        self._is_extracted = bool(is_extracted)
        self._data_format = data_format
        self._dataset_key = dataset_key or ""
        self._varlen_default_value = varlen_default_value
        if varlen_default_value is not None and self.shape.rank != (4 if data_format else 1):
            raise SpecError(
                f"Spec {name!r} has a varlen_default_value, so its shape must be [length], or "
                f"[length, height, width, channels] with a data_format; found {self.shape}"
            )

    @property
    def is_optional(self) -> bool:
        return self._is_optional

    @property
    def is_sequence(self) -> bool:
        return self._is_sequence

    @property
    def is_extracted(self) -> bool:
        return self._is_extracted

    @property
    def data_format(self) -> str | None:
        return self._data_format

    @property
    def dataset_key(self) -> str:
        return self._dataset_key

    @property
    def varlen_default_value(self) -> Any:
        return self._varlen_default_value

    @classmethod
    def from_spec(
        cls,
        spec: tf.TensorSpec,
        shape: Any = None,
        dtype: Any = None,
        name: str | None = None,
        is_optional: bool | None = None,
        is_sequence: bool | None = None,
        is_extracted: bool | None = None,
        data_format: str | None = None,
        dataset_key: str | None = None,
        batch_size: int | None = None,
        varlen_default_value: Any = None,
    ) -> ExtendedTensorSpec:
        """Copies a spec. An argument left as None is inherited.

        Args:
          spec: Any `tf.TensorSpec`.
          shape: As in the constructor.
          dtype: Likewise.
          name: Likewise.
          is_optional: Likewise.
          is_sequence: Likewise.
          is_extracted: Likewise.
          data_format: Likewise.
          dataset_key: Likewise.
          batch_size: If positive, prepends an axis of that size; if negative, an unknown axis.
          varlen_default_value: As in the constructor.

        Returns:
          The copy.

        Raises:
          SpecError: If `spec` is not a spec.
        """
        if not isinstance(spec, tf.TensorSpec):
            raise SpecError(f"from_spec: expected a tf.TensorSpec, found {type(spec).__name__}")
        changes = {
            "shape": shape,
            "dtype": dtype,
            "name": name,
            "is_optional": is_optional,
            "is_sequence": is_sequence,
            "is_extracted": is_extracted,
            "data_format": data_format,
            "dataset_key": dataset_key,
            "varlen_default_value": varlen_default_value,
        }
        fields = fields_of(spec) | {k: v for k, v in changes.items() if v is not None}
        if batch_size:
            leading = tf.TensorShape([batch_size if batch_size > 0 else None])
            # The result describes padded tensors, whose axis 0 is no longer the variable one.
            fields |= {"shape": leading.concatenate(fields["shape"]), "varlen_default_value": None}
        return cls(**fields)

    @classmethod
    def from_tensor(cls, tensor: tf.Tensor, name: str | None = None) -> ExtendedTensorSpec:
        """Returns a spec with all of `tensor`'s axes, named `name` or else after its graph op."""
        if not tf.is_tensor(tensor):
            raise SpecError(f"from_tensor: expected a tensor, found {type(tensor).__name__}")
        name = name or (tensor.op.name if tf.is_symbolic_tensor(tensor) else None)
        return cls(tensor.shape, tensor.dtype, name, is_extracted=True)

    @classmethod
    def to_spec(cls, instance: Any) -> ExtendedTensorSpec:
        """Returns the spec of `instance`, which is a spec, a tensor or an array."""
        if isinstance(instance, cls):
            return instance
        if isinstance(instance, tf.TensorSpec):
            return cls.from_spec(instance)
        if isinstance(instance, np.ndarray | np.generic):
            dtype = tf.string if instance.dtype.kind in "OSU" else instance.dtype
            return cls(instance.shape, dtype, is_extracted=True)
        if tf.is_tensor(instance):  # Unnamed, since an op's name is no record key.
            return cls(instance.shape, instance.dtype, is_extracted=True)
        raise SpecError(f"Expected a spec, a tensor or an array, found {type(instance).__name__}")

    @classmethod
    def from_proto(cls, extended_tensor_spec_proto: Any) -> ExtendedTensorSpec:
        """Returns the spec that the TF1 library's message `extended_tensor_spec_proto` holds."""
        proto = extended_tensor_spec_proto
        fields = {field.name: value for field, value in proto.ListFields() if value != ""}
        fields["shape"] = [None if size < 0 else size for size in proto.shape]
        return cls(**fields)

    @classmethod
    def from_serialized_proto(
        cls, serialized_extended_tensor_spec_proto: bytes
    ) -> ExtendedTensorSpec:
        """Returns the spec that the bytes `serialized_extended_tensor_spec_proto` hold."""
        return cls.from_proto(
            protos.ExtendedTensorSpec.FromString(serialized_extended_tensor_spec_proto)
        )

    def to_proto(self) -> Any:
        """Returns the TF1 library's message.

        That has no place for `is_sequence`, or for padding that is text. `specs_to_json` has.
        """
        fields = {k: v for k, v in changed_fields(self).items() if k != "is_sequence"}
        if isinstance(self.varlen_default_value, str | bytes):
            del fields["varlen_default_value"]
        shape = [-1 if size is None else size for size in self.shape]
        return protos.ExtendedTensorSpec(shape=shape, dtype=self.dtype.as_datatype_enum, **fields)

    def replace(self, **changes: Any) -> ExtendedTensorSpec:
        """Returns a copy with `changes` to its fields. Unlike in `from_spec`, None is a value."""
        return ExtendedTensorSpec(**fields_of(self) | changes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tf.TensorSpec):
            return NotImplemented
        return bool(self.dtype == other.dtype and self.shape == other.shape)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return ExtendedTensorSpec, tuple(fields_of(self).values())

    def __repr__(self) -> str:
        rest = "".join(f", {field}={value!r}" for field, value in changed_fields(self).items())
        shape = None if self.shape.rank is None else tuple(self.shape.as_list())
        return f"ExtendedTensorSpec({shape}, tf.{self.dtype.name}{rest})"


def fields_of(spec: tf.TensorSpec) -> dict[str, Any]:
    """The constructor arguments that describe any `tf.TensorSpec`."""
    rest = {field: getattr(spec, field, default) for field, default in DEFAULTS.items()}
    return {"shape": spec.shape, "dtype": spec.dtype, **rest}


def changed_fields(spec: tf.TensorSpec) -> dict[str, Any]:
    """The fields after `shape` and `dtype` that differ from their defaults."""
    fields = fields_of(spec)
    return {field: fields[field] for field in DEFAULTS if fields[field] != DEFAULTS[field]}


def describe(spec: tf.TensorSpec) -> str:
    """Returns, for messages, the likes of `float32[?,7]`."""
    if spec.shape.rank is None:
        return f"{spec.dtype.name}[...]"
    return f"{spec.dtype.name}[{','.join('?' if n is None else str(n) for n in spec.shape)}]"
