"""Specs in NumPy's terms, for the code that also runs on a robot."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.errors import SpecError, did_you_mean
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK, EpisodeWindow

_PIXELS = (np.uint8, np.uint16)
_MIN_SIDE = 8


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
        """Returns a copy with some fields changed."""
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

    def convert(self, value: Any, leading_axes: Collection[int] = (0,)) -> np.ndarray:
        """Returns `value` as an array of this spec, or raises a `SpecError` that says why not.

        The writers, the task generators and the predictors all check values with this. A dtype
        changes only where that loses nothing but a float's precision.

        >>> ArraySpec((2,), "int32").convert([1.0, 2.0])
        array([1, 2], dtype=int32)

        Args:
          value: Numbers or text, in an array or in lists.
          leading_axes: How many axes it may have before those of `sample_shape`, as a batch has.
        """
        array, shape = to_array(value), self.sample_shape
        if array.shape == (0,) and shape and 1 in leading_axes:  # An empty list is a batch of none.
            return np.zeros([size or 0 for size in (0, *shape)], self.dtype)
        leading = array.ndim - len(shape)
        if leading not in leading_axes or not fits(shape, array.shape[leading:]):
            axes = "" if list(leading_axes) == [0] else " after a batch axis"
            if len(leading_axes) > 1:
                axes = ", with or without a batch axis"
            raise SpecError(f"expected {self}{axes}, found {describe(array.dtype, array.shape)}")
        return (
            array if array.dtype == self.dtype and not self._is_float_image else self._cast(array)
        )

    @property
    def is_image(self) -> bool:
        """Whether records hold it as JPEG or PNG pictures."""
        return (self.data_format or "").lower() in ("jpeg", "jpg", "png")

    @property
    def is_floating(self) -> bool:
        """Whether the dtype is a float, which to NumPy bfloat16 is not."""
        return "float" in self.dtype.name

    @property
    def is_depth(self) -> bool:
        """Whether it is float frames of one channel, in which NaN and infinity are holes."""
        sides = [side or _MIN_SIDE for side in self.shape[-3:-1]]
        is_frame = len(sides) == 2 and min(sides) >= _MIN_SIDE and self.shape[-1] == 1
        return is_frame and self.is_floating and not self.is_image

    @property
    def _is_float_image(self) -> bool:
        return self.is_image and self.is_floating

    def _cast(self, array: np.ndarray) -> np.ndarray:
        def mismatch(advice: str = "") -> SpecError:
            return SpecError(f"expected {self}, found {describe(array.dtype, array.shape)}{advice}")

        if not array.size:
            return array.astype(self.dtype)
        is_number = array.dtype.kind in "biuf" or "float" in array.dtype.name
        if not is_number or self.dtype.kind == "O":
            raise mismatch()
        if self._is_float_image and array.dtype in _PIXELS:
            return (array / np.iinfo(array.dtype).max).astype(self.dtype)
        if self._is_float_image and not 0 <= array.min() <= array.max() <= 1:
            raise SpecError(f"expected {self} in [0, 1], found {array.min()} to {array.max()}")
        if len(self.shape) >= 3:
            # Between these the values would survive, and mean another brightness.
            if self.dtype in _PIXELS and (array.dtype.kind in "bf" or array.dtype in _PIXELS):
                raise mismatch(f". Pass the camera's {self.dtype.name} pixels.")
            if self.is_floating and array.dtype in _PIXELS:
                raise mismatch(". Scale the pixels as the training data's were.")
        with np.errstate(all="ignore"):
            cast = array.astype(self.dtype, copy=False)
        if not self.is_floating and not np.array_equal(cast, array):
            raise mismatch(f" with values that {self.dtype.name} cannot hold")
        if self.is_floating and np.isinf(cast).any() and np.any(np.isinf(cast) > np.isinf(array)):
            raise mismatch(f" with values too large for {self.dtype.name}")
        return cast

    @property
    def sample_shape(self) -> tuple[int | None, ...]:
        """The shape of one sample: `shape`, after the time axis if there is one."""
        return (None,) * self.is_sequence + self.shape

    def __str__(self) -> str:
        return describe(self.dtype, self.sample_shape)


def to_array(value: Any) -> np.ndarray:
    """Returns numbers as an array, and text as an array of `bytes` objects."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise SpecError("expected an array, found one with masked entries")
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    try:  # NumPy's own strings drop final zeros.
        array = np.asarray(value, object if isinstance(first, str | bytes) else None)
    except ValueError:
        raise SpecError("expected an array, found rows of different lengths") from None
    if array.dtype.kind not in "SUO":
        return array
    if all(isinstance(entry, str | bytes) for entry in array.flat):
        strings = [v.encode() if isinstance(v, str) else bytes(v) for v in array.flat]
        return np.array(strings, object).reshape(array.shape)
    if (plain := np.array(array.tolist())).dtype.kind in "biuf":
        return plain
    kinds = sorted({type(entry).__name__ for entry in array.flat})
    raise SpecError(f"expected an array of 64-bit numbers or of text, found {' and '.join(kinds)}")


def fits(shape: Sequence[int | None], found: Sequence[int | None]) -> bool:
    """Whether `found` has the rank of `shape`, and each of its known sizes."""
    return len(shape) == len(found) and all(
        n in (None, m) for n, m in zip(shape, found, strict=True)
    )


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
