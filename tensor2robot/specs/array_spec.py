"""Specs in NumPy's terms, for the code that also runs on a robot."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot.errors import SpecError, did_you_mean
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK, EpisodeWindow


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """An `ExtendedTensorSpec` that needs no TensorFlow.

    Args:
      shape: Without the batch and time axes. None is an unknown size.
      dtype: Strings are objects.
      name: The key in records. None: the spec's path.
      is_optional: Whether the array may be absent.
      is_sequence: Whether the array has a time axis after the batch axis.
      data_format: "jpeg" or "png" for an encoded image, "raw" or "zlib" for little-endian bytes.
      dataset_key: Which of several zipped data sets holds the array.
      varlen_default_value: If set, records hold any number of entries along axis 0, and are clipped
        or padded with this value to `shape[0]`.
    """

    shape: tuple[int | None, ...]
    dtype: np.dtype
    name: str | None = None
    is_optional: bool = False
    is_sequence: bool = False
    data_format: str | None = None
    dataset_key: str = ""
    varlen_default_value: Any = None

    def __post_init__(self) -> None:
        shape = (self.shape,) if isinstance(self.shape, int) else self.shape
        object.__setattr__(self, "shape", tuple(None if n is None else int(n) for n in shape))
        object.__setattr__(self, "dtype", _numpy_dtype(self.dtype))

    @classmethod
    def of(cls, spec: Any) -> "ArraySpec":
        """Returns the same spec in NumPy's terms.

        Args:
          spec: A spec of any class, or a dict of its fields as `specs_to_json` writes them.

        Raises:
          SpecError: If it is neither, or its rank is unknown.
        """
        if isinstance(spec, cls):
            return spec
        known = [field.name for field in dataclasses.fields(cls)]
        if isinstance(spec, Mapping):
            fields = {"dtype": "float32", **spec}
            fields.pop("is_extracted", None)
            if unknown := [field for field in fields if field not in known]:
                raise SpecError(
                    f"A spec has no field {unknown[0]!r}.{did_you_mean(unknown[0], known)}"
                )
            if isinstance(default := fields.get("varlen_default_value"), Mapping):
                fields["varlen_default_value"] = bytes.fromhex(default["hex"])
        else:
            fields = {field: getattr(spec, field) for field in known if hasattr(spec, field)}
        try:
            return cls(**fields)
        except (TypeError, ValueError) as error:
            raise SpecError(f"Expected a spec of known rank and dtype, found {spec!r}") from error

    def replace(self, **changes: Any) -> "ArraySpec":
        """Returns a copy with some fields changed.

        Args:
          **changes: The new values, by field.
        """
        return dataclasses.replace(self, **changes)

    def to_json(self) -> dict[str, Any]:
        """Returns the fields that differ from their defaults, as `specs_to_json` writes them."""
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)[2:]}
        changed = {k: value for k, value in fields.items() if value != getattr(ArraySpec, k)}
        if isinstance(default := self.varlen_default_value, bytes):
            changed["varlen_default_value"] = {"hex": default.hex()}
        elif isinstance(default, np.generic):
            changed["varlen_default_value"] = default.item()
        return {"shape": list(self.shape), "dtype": dtype_name(self.dtype), **changed}

    @property
    def sample_shape(self) -> tuple[int | None, ...]:
        """The shape of one sample: `shape`, after the time axis if there is one."""
        return (None,) * self.is_sequence + self.shape

    def __str__(self) -> str:
        return describe(self.dtype, self.sample_shape)


def _numpy_dtype(dtype: Any) -> np.dtype:
    dtype = getattr(dtype, "as_numpy_dtype", dtype)
    dtype = np.dtype(object if isinstance(dtype, str) and dtype == "string" else dtype)
    return np.dtype(object) if dtype.kind in "SU" else dtype.newbyteorder("=")


def dtype_name(dtype: np.dtype) -> str:
    """The name that TensorFlow has for a dtype."""
    return "string" if dtype.kind in "OSU" else dtype.name


def describe(dtype: np.dtype, shape: tuple[int | None, ...]) -> str:
    """Returns, for messages, the likes of `float32[?,7]`."""
    return f"{dtype_name(dtype)}[{','.join('?' if n is None else str(n) for n in shape)}]"


def step_specs(
    features: Mapping[str, ArraySpec],
    labels: Mapping[str, ArraySpec],
    window: EpisodeWindow | None = None,
) -> dict[str, ArraySpec]:
    """Returns the per-step specs behind a model's windowed ones, by record key, without masks."""
    window = window or EpisodeWindow()
    steps: dict[str, ArraySpec] = {}
    sides = (features, window.history, HISTORY_MASK), (labels, window.chunk, CHUNK_MASK)
    for specs, size, mask_key in sides:
        for key, spec in specs.items():
            if size is not None:
                if spec.shape[:1] != (size,):
                    raise SpecError(
                        f"Spec {key!r}: with {window}, expected a first axis of {size}, "
                        f"found {spec}"
                    )
                if key == mask_key:
                    continue
                spec = spec.replace(shape=spec.shape[1:], varlen_default_value=None)
            name = spec.name or key
            first = steps.setdefault(name, spec.replace(name=name))
            if (first.shape, first.dtype) != (spec.shape, spec.dtype):
                raise SpecError(
                    f"Two specs read the record key {name!r}, so their steps must agree; found "
                    f"{first} and {spec}"
                )
    return steps
