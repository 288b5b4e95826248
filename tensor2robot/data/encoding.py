"""NumPy values to Examples and SequenceExamples, as specs describe them."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.data.images import encode_image, image_mismatch
from tensor2robot.data.storage import (
    LIST_NAMES,
    Specs,
    is_raw,
    list_dtype,
    list_shape,
    named_specs,
    user_key,
)
from tensor2robot.errors import DataError, did_you_mean
from tensor2robot.specs import ExtendedTensorSpec, is_encoded_image_spec
from tensor2robot.specs.tensor_spec import describe


def encode_example(specs: Any, values: Any, jpeg_quality: int = 95) -> Any:
    """Returns one unbatched sample as an Example, or a SequenceExample if a spec is a sequence.

    Args:
      specs: A structure of specs.
      values: Arrays, lists or strings under the same keys. A sequence has a leading time axis. An
        image is an array (floats in [0, 1] for a float spec), or bytes that are encoded already.
      jpeg_quality: For images whose `data_format` is "jpeg".
    """
    named = named_specs(specs)
    return to_example(named, to_arrays(named, flatten_values(values)), jpeg_quality)


def flatten_values(values: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested dicts and named tuples by path. A list is a leaf."""
    values = values._asdict() if hasattr(values, "_asdict") else values
    if values is not None and not isinstance(values, Mapping):
        raise DataError(f"Expected a dict of values by key, found {type(values).__name__}")
    flat: dict[str, Any] = {}
    for key, value in (values or {}).items():
        if isinstance(value, Mapping) or hasattr(value, "_asdict"):
            flat |= flatten_values(value, f"{prefix}{key}/")
        elif value is not None:
            flat[f"{prefix}{key}"] = value
    return flat


def to_arrays(
    specs: Specs, values: Mapping[str, Any], what: str = "The sample"
) -> dict[str, np.ndarray]:
    """Checks a sample against its specs, and returns copies in their dtypes, without extras."""
    arrays, problems = {}, []
    for key, spec in specs.items():
        if key in values:
            try:
                arrays[key] = _to_array(spec, values[key])
            except (ValueError, TypeError) as error:
                problems.append(f"{user_key(key)}: {error}")
        elif not spec.is_optional:
            near = did_you_mean(user_key(key), [user_key(k) for k in values if k not in specs])
            problems.append(f"{user_key(key)}: missing; expected {describe(spec)}.{near}")
    if problems:
        raise DataError("\n  ".join([f"{what} does not match the specs:", *problems]))
    return arrays


def _is_text(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "SUO" and all(isinstance(v, str | bytes) for v in value.flat)
    return isinstance(value, str | bytes)


def _to_array(spec: ExtendedTensorSpec, value: Any) -> np.ndarray:
    value = value.numpy() if tf.is_tensor(value) else value
    is_text, is_image = _is_text(value), is_encoded_image_spec(spec)
    array = np.array(value, object) if is_text else np.asarray(value)  # "S" drops final zeros.
    shape = list_shape(spec) if is_text and is_image else list(spec.shape)
    if spec.varlen_default_value is not None:
        shape[0] = None
    shape = [None] * spec.is_sequence + shape
    if shape[-1:] == [1] and array.ndim == len(shape) - 1:
        array = array[..., None]
    if array.shape == (0,) and shape[:1] == [None]:
        array = np.zeros([size or 0 for size in shape], spec.dtype.as_numpy_dtype)
        is_text = spec.dtype == tf.string
    found = f"{'string' if is_text else array.dtype.name}[{','.join(map(str, array.shape))}]"
    expected = f"expected {describe(spec)}{' after the time axis' * spec.is_sequence}"
    fits = tf.TensorShape(shape).is_compatible_with(array.shape)
    if not fits or (is_text != (spec.dtype == tf.string) and not is_image):
        raise ValueError(f"{expected}, found {found}")
    if is_text:
        strings = [v.encode() if isinstance(v, str) else bytes(v) for v in array.flat]
        for string in strings if is_image else []:
            if problem := image_mismatch(string, spec):
                raise ValueError(problem)
        return np.array(strings, object).reshape(array.shape)
    if is_image and spec.dtype.is_floating:
        if array.dtype == np.uint8:
            return (array / 255).astype(spec.dtype.as_numpy_dtype)
        if array.size and not 0 <= array.min() <= array.max() <= 1:
            raise ValueError(f"{expected} in [0, 1], found {array.min()} to {array.max()}")
    elif is_image and array.dtype.kind == "f":
        raise ValueError(f"{expected}, found {found}")
    with np.errstate(invalid="ignore"):
        cast = array.astype(spec.dtype.as_numpy_dtype)
    if not spec.dtype.is_floating and not np.array_equal(cast, array):
        raise ValueError(
            f"{expected}, found {found} with values that {spec.dtype.name} cannot hold"
        )
    return cast


def to_entries(spec: ExtendedTensorSpec, array: np.ndarray, jpeg_quality: int) -> list[Any]:
    """The entries of the list that holds one checked tensor, or one step of a sequence."""
    if is_encoded_image_spec(spec) and array.dtype != object:
        if spec.dtype.is_floating:
            array = np.rint(array.astype(np.float32) * 255).astype(np.uint8)
        frames = array.reshape(-1, *array.shape[-3:])
        return [encode_image(frame, str(spec.data_format), jpeg_quality) for frame in frames]
    if is_raw(spec):
        data = array.tobytes()
        return [zlib.compress(data) if str(spec.data_format).lower() == "zlib" else data]
    return list(array.astype(list_dtype(spec).as_numpy_dtype).ravel().tolist())


def fill(feature: Any, spec: ExtendedTensorSpec, entries: list[Any]) -> None:
    """Puts entries into an empty `tf.train.Feature`."""
    values = getattr(feature, LIST_NAMES[list_dtype(spec)])
    values.SetInParent()
    values.value.extend(entries)


def to_example(specs: Specs, arrays: Mapping[str, np.ndarray], jpeg_quality: int) -> Any:
    """Encodes what `to_arrays` returned."""
    is_sequence = any(spec.is_sequence for spec in specs.values())
    example = tf.train.SequenceExample() if is_sequence else tf.train.Example()
    context = example.context if is_sequence else example.features
    written: dict[str, str] = {}
    for key, array in arrays.items():
        spec = specs[key]
        if (first := written.setdefault(spec.name, key)) != key:
            if array.tobytes() != arrays[first].tobytes() and np.any(array != arrays[first]):
                raise DataError(
                    f"{first} and {key} share the record key {spec.name!r}, so they must be equal; "
                    "found different values. Give one spec another name."
                )
        elif spec.is_sequence:
            steps = example.feature_lists.feature_list[spec.name].feature
            for index in range(len(array)):
                fill(steps.add(), spec, to_entries(spec, array[index, ...], jpeg_quality))
        else:
            fill(context.feature[spec.name], spec, to_entries(spec, array, jpeg_quality))
    return example
