"""NumPy values to the entries of records, as specs describe them."""

import functools
import logging
import numbers
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot.data import pictures
from tensor2robot.data.messages import FeatureList, SequenceExample, fill
from tensor2robot.data.storage import (
    FLOAT_PNG,
    FLOATS,
    STRINGS,
    Specs,
    describe,
    format_of,
    is_floating,
    is_image,
    is_raw,
    list_dtype,
    list_shape,
    named_specs,
    user_key,
)
from tensor2robot.errors import ConfigError, DataError, SpecError, did_you_mean
from tensor2robot.specs.array_spec import ArraySpec, to_array

# A tenth of a millimetre, milliradian or millisecond. float32 is this exact below 2,048.
MAX_ROUNDING = 1e-4
_MIN_IMAGE_SIDE = 8


def encode_example(specs: Any, values: Any, jpeg_quality: int = 95) -> Any:
    """Returns one unbatched sample as a `tf.train.Example`, or a `SequenceExample` for sequences.

    Args:
      specs: A structure of specs.
      values: Arrays, lists or strings under the same keys. A sequence has a leading time axis. An
        image is an array (floats in [0, 1] for a float spec), or bytes that are encoded already.
      jpeg_quality: For images whose `data_format` is "jpeg".

    Raises:
      DataError: If a value does not match its spec.
      SpecError: If no record can hold a spec.
    """
    import tensorflow as tf  # The rest of this file runs on a robot.

    named, jpeg_quality = named_specs(specs), check_quality(jpeg_quality)
    record = to_record(named, to_arrays(named, flatten_values(values)), jpeg_quality, "A sample")
    is_sequence = any(spec.is_sequence for spec in named.values())
    return (tf.train.SequenceExample if is_sequence else tf.train.Example).FromString(record)


def check_quality(jpeg_quality: Any) -> int:
    """Returns `jpeg_quality` if it is one."""
    if not isinstance(jpeg_quality, numbers.Real) or jpeg_quality not in range(101):
        raise ConfigError(
            f"jpeg_quality: expected a whole number up to 100, such as 95, found {jpeg_quality!r}"
        )
    return int(float(jpeg_quality))


def flatten_values(values: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested dicts and named tuples by path. A list is a leaf."""
    values = values._asdict() if hasattr(values, "_asdict") else values
    if values is not None and not isinstance(values, Mapping):
        raise DataError(f"Expected a dict of values by key, found {type(values).__name__}")
    flat: dict[str, Any] = {}
    for key, value in (values or {}).items():
        if isinstance(value, Mapping) or hasattr(value, "_asdict"):
            leaves = flatten_values(value, f"{prefix}{key}/")
        else:
            leaves = {} if value is None else {f"{prefix}{key}": value}
        if twice := [path for path in leaves if path in flat]:
            raise DataError(f"Two values have the path {twice[0]!r}. Rename one.")
        flat |= leaves
    return flat


def infer_spec(key: str, value: Any, image_format: str = "jpeg") -> ArraySpec:
    """The spec for a value that has none. Pictures are images, and floats are float32."""
    if isinstance(value, bytes) and (image := pictures.peek_image(value)):
        return ArraySpec(image.shape, image.dtype, key, data_format=image.data_format)
    try:
        array = to_array(value)
    except (ValueError, TypeError) as error:
        raise DataError(f"{key}: {error}") from error
    spec = ArraySpec(array.shape, array.dtype, key)
    is_picture = array.ndim >= 2 and array.shape[2:] in ((), (1,), (3,))
    if is_picture and min(array.shape[:2]) >= _MIN_IMAGE_SIDE and spec.dtype in ("u1", "u2"):
        data_format = image_format if spec.dtype == np.uint8 else "png"
        return spec.replace(shape=(*array.shape, 1)[:3], data_format=data_format)
    return spec.replace(dtype=FLOATS) if is_floating(spec) else spec


def rounded_keys(specs: Specs, arrays: Mapping[str, np.ndarray]) -> list[str]:
    """The keys whose numbers are stored as float32, and move by more than `MAX_ROUNDING`."""
    keys = []
    for key, array in arrays.items():
        spec = specs[key]
        is_narrow = list_dtype(spec) == FLOATS or (is_raw(spec) and spec.dtype == FLOATS)
        if is_narrow and array.dtype != FLOATS and array.size:
            finite = array[np.isfinite(array)].astype(np.float64)
            with np.errstate(over="ignore"):
                keys += [key] * bool(np.any(np.abs(finite.astype(FLOATS) - finite) > MAX_ROUNDING))
    return keys


@functools.lru_cache(256)
def warn_of_rounding(where: str, key: str) -> None:
    """Warns once for each place and key."""
    logging.getLogger("tensor2robot").warning(
        f"{where}: {user_key(key)!r} is stored as float32, which moves some of its values by more "
        f"than {MAX_ROUNDING}. To keep them, give it a float64 spec with data_format='raw', or "
        "record episodes into a new folder with exact_floats=True."
    )


def to_arrays(
    specs: Specs, values: Mapping[str, Any], what: str = "The sample", is_block: bool = False
) -> dict[str, np.ndarray]:
    """Checks a sample against its specs, and returns copies of its values, without extras.

    With `is_block`, each value has a first axis that its spec leaves out. Numbers keep their own
    precision until `to_entries`.
    """
    arrays, problems = {}, []
    for key, spec in specs.items():
        if key in values:
            try:
                arrays[key] = _to_array(spec, values[key], is_block or spec.is_sequence)
            except (ValueError, TypeError) as error:
                problems.append(f"{user_key(key)}: {error}")
        elif not spec.is_optional:
            near = did_you_mean(user_key(key), [user_key(k) for k in values if k not in specs])
            problems.append(f"{user_key(key)}: missing; expected {describe(spec)}.{near}")
    if problems:
        raise DataError("\n  ".join([f"{what} does not match the specs:", *problems]))
    return arrays


def _to_array(spec: ArraySpec, value: Any, has_steps: bool) -> np.ndarray:
    array = to_array(value)
    is_encoded = array.dtype == STRINGS and is_image(spec)
    one = spec.replace(shape=list_shape(spec), dtype=STRINGS) if is_encoded else spec
    shape = one.shape if spec.varlen_default_value is None else (None, *one.shape[1:])
    one = one.replace(shape=shape, is_sequence=has_steps)
    if shape[-1:] == (1,) and array.ndim == len(one.sample_shape) - 1:
        array = array[..., None]
    if array.shape == (0,) and one.sample_shape[:1] == (None,):
        return np.zeros([size or 0 for size in one.sample_shape], spec.dtype)
    converted = one.convert(array)
    for string in converted.flat if is_encoded else ():
        if problem := pictures.image_mismatch(string, spec):
            raise SpecError(problem)
    return np.array(array if is_floating(spec) and not is_image(spec) else converted)


def to_entries(spec: ArraySpec, steps: np.ndarray, jpeg_quality: int) -> list[Any]:
    """For each of some checked tensors [n, ...], the entries of the list that holds it."""
    if is_image(spec) and steps.dtype != STRINGS:
        pictures.check_encodable(steps, spec)
        if is_floating(spec):
            steps = np.rint(steps.astype(np.float32) * 255).astype(np.uint8)
        encode = functools.partial(
            pictures.encode_image, data_format=format_of(spec), jpeg_quality=jpeg_quality
        )
        return [[encode(frame) for frame in s.reshape(-1, *s.shape[-3:])] for s in steps]
    if is_floating(spec) and steps.dtype != STRINGS:
        with np.errstate(over="ignore"):
            steps = steps.astype(spec.dtype)
    if format_of(spec) == FLOAT_PNG:
        return [[pictures.encode_image(np.ascontiguousarray(s).view("u1"), "png")] for s in steps]
    if is_raw(spec):
        pack = zlib.compress if format_of(spec) == "zlib" else bytes
        return [[pack(step.tobytes())] for step in steps]
    rows = steps.reshape(len(steps), steps[:1].size).astype(list_dtype(spec))
    return list(rows)


def to_feature_list(spec: ArraySpec, steps: np.ndarray, jpeg_quality: int) -> bytes:
    """Some checked steps as a serialised feature list. Such lists, joined, are one."""
    feature_list, dtype = FeatureList(), list_dtype(spec)
    for entries in to_entries(spec, steps, jpeg_quality):
        fill(feature_list.feature.add(), dtype, entries)
    return bytes(feature_list.SerializeToString())


def to_blank_steps(spec: ArraySpec, count: int) -> bytes:
    """Like `to_feature_list`, for steps at which an optional key has no value."""
    feature_list = FeatureList()
    fill(feature_list.feature.add(), list_dtype(spec), [])
    return bytes(feature_list.SerializeToString()) * count


def by_record_key(specs: Specs, arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    """For each record key that has a value, the key of the array that is stored there."""
    written: dict[str, str] = {}
    for key, array in arrays.items():
        first = written.setdefault(str(specs[key].name), key)
        is_same = first == key or array.tobytes() == arrays[first].tobytes()
        if not is_same and not np.array_equal(array, arrays[first]):
            raise DataError(
                f"{first} and {key} share the record key {specs[key].name!r}, so they must be "
                "equal; found different values. Give one spec another name."
            )
    return written


def to_record(
    specs: Specs, arrays: Mapping[str, np.ndarray], jpeg_quality: int, where: str
) -> bytes:
    """Encodes what `to_arrays` returned."""
    for key in rounded_keys(specs, arrays):
        warn_of_rounding(where, key)
    example = SequenceExample()
    for name, key in by_record_key(specs, arrays).items():
        spec, array = specs[key], arrays[key]
        if spec.is_sequence:
            steps = to_feature_list(spec, array, jpeg_quality)
            example.feature_lists.feature_list[name].MergeFromString(steps)
        else:
            (entries,) = to_entries(spec, array[None], jpeg_quality)
            fill(example.context.feature[name], list_dtype(spec), entries)
    return bytes(example.SerializeToString(deterministic=True))
