"""Why a record does not match its specs, in words."""

import difflib
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.data import rlds
from tensor2robot.data.images import image_mismatch, peek_image
from tensor2robot.data.schema import Schema, entries_of
from tensor2robot.data.storage import Specs, is_raw, known_size, list_dtype, list_shape, user_key
from tensor2robot.specs import ExtendedTensorSpec, is_encoded_image_spec
from tensor2robot.specs.tensor_spec import describe

_NOUNS = {tf.float32: "float", tf.int64: "integer", tf.string: "string"}


def find_mismatches(message: Any, specs: Specs, schema: Schema, in_step: bool = False) -> list[str]:
    """Returns one line for each of the stored specs that a record does not match.

    With `in_step`, sequences must also have one length.
    """
    problems, lengths = [], {}
    for key, spec in specs.items():
        problem, length = _check(message, spec, schema)
        if problem:
            problems.append(f"{user_key(key)} (record key {spec.name!r}): {problem}")
        elif spec.is_sequence and (length or not spec.is_optional):
            lengths[spec.name] = length
    if in_step and len(set(lengths.values())) > 1:
        found = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        problems.append(f"expected the same number of steps in every stream, found that {found}")
    return list(dict.fromkeys(problems))


def _check(message: Any, spec: ExtendedTensorSpec, schema: Schema) -> tuple[str | None, int]:
    """Returns what is wrong, and the number of steps."""
    context, lists = message.context.feature, message.feature_lists.feature_list
    in_lists = spec.is_sequence and not schema.flat_steps
    if spec.name not in (lists if in_lists else context):
        if spec.name in (context if in_lists else lists):
            found = "one value for the whole record" if in_lists else "a value for each step"
            return f"found {found}. Set is_sequence={not in_lists}", 0
        if spec.is_optional or spec.varlen_default_value is not None:
            return None, 0
        return f"missing; {_other_keys(spec.name, [*context, *lists], schema)}", 0
    if in_lists:
        for step, feature in enumerate(lists[spec.name].feature):
            if problem := _check_list(*entries_of(feature), spec):
                return f"at step {step}, {problem}", 0
        return None, len(lists[spec.name].feature)
    dtype, values = entries_of(context[spec.name])
    if not spec.is_sequence:
        return _check_list(dtype, values, spec), 0
    size, declared = known_size(list_shape(spec)), schema.find_declared(spec.name)
    # Steps that lie end to end could be cut anew at any size that divides them.
    if declared and list_dtype(declared) == list_dtype(spec) and size != _entries(declared):
        return f"expected {describe(spec)} at each step, found {describe(declared)}", 0
    for start in range(0, len(values), size):
        if problem := _check_list(dtype, values[start : start + size], spec):
            return f"at step {start // size}, {problem}", 0
    return None, len(values) // size


def _entries(spec: ExtendedTensorSpec) -> int:
    return known_size(list_shape(spec))


def _other_keys(name: str, keys: list[str], schema: Schema) -> str:
    keys = sorted(key.removeprefix(rlds.STEPS) if schema.flat_steps else key for key in keys)
    endings = [key for key in keys if key.endswith((f"/{name}", f".{name}"))]
    if near := endings or difflib.get_close_matches(name, keys, n=1):
        return f"the record has {near[0]!r}"
    return (
        f"the record has {', '.join(map(repr, keys[:20])) or 'no keys'}{', ...' * (len(keys) > 20)}"
    )


def _check_list(dtype: Any, values: Sequence[Any], spec: ExtendedTensorSpec) -> str | None:
    count, size = len(values), _entries(spec)
    if spec.varlen_default_value is not None:
        fits = True
    elif None in list_shape(spec):
        fits = count % size == 0
    else:
        fits = count == size or (spec.is_optional and not count)
    if not fits or dtype not in (None, list_dtype(spec)):
        found = f"{count} {_NOUNS[dtype]}{'s' * (count != 1)}" if dtype else "no value"
        return f"expected {describe(spec)}, found {found}{_advice(dtype, values, spec)}"
    if is_encoded_image_spec(spec):
        return next(filter(None, (image_mismatch(value, spec) for value in values)), None)
    if is_raw(spec) and values and (values[0] or not (spec.is_sequence or spec.is_optional)):
        return _check_raw(values[0], spec)
    if dtype == tf.int64 and spec.dtype != tf.int64:
        numbers = np.array(values, np.int64)
        lost = numbers[numbers.astype(spec.dtype.as_numpy_dtype).astype(np.int64) != numbers]
        if lost.size:
            return (
                f"expected {describe(spec)}, found {lost[0]}, which {spec.dtype.name} cannot hold"
            )
    return None


def _check_raw(data: bytes, spec: ExtendedTensorSpec) -> str | None:
    size = known_size(spec.shape) * spec.dtype.size
    if str(spec.data_format).lower() == "zlib":
        try:
            data = zlib.decompressobj().decompress(data, 2 * size)
        except zlib.error:
            return f"expected {describe(spec)} as ZLIB data, found other bytes"
    if len(data) != size:
        return f"expected {describe(spec)} as {size:,} raw bytes, found {len(data):,}"
    return None


def _advice(dtype: Any, values: Sequence[Any], spec: ExtendedTensorSpec) -> str:
    if not values:
        return ". If it may be absent, set is_optional=True"
    if dtype == tf.string and list_dtype(spec) != tf.string:
        if image := peek_image(values[0]):
            return f" holding an image. Set data_format={image.data_format!r}"
        if len(values[0]) == known_size(spec.shape) * spec.dtype.size:
            return f" of {len(values[0])} bytes. If those are the tensor, set data_format='raw'"
    return ""
