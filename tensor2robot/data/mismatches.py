"""Why a record does not match its specs, in words."""

import difflib
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor2robot.data import rlds
from tensor2robot.data.pictures import image_mismatch, peek_image
from tensor2robot.data.schema import Schema
from tensor2robot.data.storage import (
    FLOAT_PNG,
    FLOATS,
    INTEGERS,
    STRINGS,
    Specs,
    describe,
    format_count,
    format_of,
    is_raw,
    list_dtype,
    list_shape,
    list_size,
    raw_size,
    some,
    user_key,
)
from tensor2robot.errors import DataError
from tensor2robot.specs.array_spec import ArraySpec

_NOUNS = {FLOATS: "float", INTEGERS: "integer", STRINGS: "string"}


def mismatch_error(place: str, problems: Sequence[str]) -> DataError:
    """The error for a record that has these problems."""
    return DataError("\n  ".join([f"{place} does not match the specs:", *problems]))


def damaged_image(spec: ArraySpec) -> str:
    """The problem of a record whose image has a sound header and does not decode."""
    return (
        f"record key {spec.name!r}: expected a whole image, found one that is truncated or corrupt "
        "after its header"
    )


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


def _check(message: Any, spec: ArraySpec, schema: Schema) -> tuple[str | None, int]:
    """Returns what is wrong, and the number of steps."""
    context, lists = message.context.feature, message.feature_lists.feature_list
    in_lists = spec.is_sequence and not schema.flat_steps
    if spec.name not in (lists if in_lists else context):
        if spec.name in (context if in_lists else lists):
            found = "one value for the whole record" if in_lists else "a value for each step"
            return f"found {found}. Set is_sequence={not in_lists}", 0
        if spec.is_optional or spec.varlen_default_value is not None:
            return None, 0
        return f"missing; {_list_keys(str(spec.name), [*context, *lists], schema)}", 0
    declared, size = schema.find_declared(spec.name), list_size(spec)
    # Steps that lie end to end could be cut anew at any size that divides them.
    is_cut = spec.is_sequence and schema.flat_steps
    if (
        is_cut
        and declared
        and list_dtype(declared) == list_dtype(spec)
        and size != list_size(declared)
    ):
        return f"expected {describe(spec)} at each step, found {describe(declared)}", 0
    lists, sound = schema.lists_of(message, spec), set()
    has_content = bool(spec.data_format) or list_dtype(spec) == INTEGERS != spec.dtype
    for step, (dtype, values) in enumerate(lists):
        # Most steps are alike, and checking each would take longer than reading it.
        kind = (dtype, tuple(values) if has_content else len(values))
        if kind not in sound and (problem := _check_list(dtype, values, spec)):
            return (f"at step {step}, {problem}" if spec.is_sequence else problem), 0
        sound.add(kind)
    return None, len(lists) if spec.is_sequence else 0


def _list_keys(name: str, keys: list[str], schema: Schema) -> str:
    keys = sorted(key.removeprefix(rlds.STEPS) if schema.flat_steps else key for key in keys)
    endings = [key for key in keys if key.endswith((f"/{name}", f".{name}"))]
    if near := endings or difflib.get_close_matches(name, keys, n=1):
        return f"the record has {near[0]!r}"
    return f"the record has {some(keys) or 'no keys'}"


def _check_list(dtype: Any, values: Sequence[Any], spec: ArraySpec) -> str | None:
    count, size = len(values), list_size(spec)
    if spec.varlen_default_value is not None:
        fits = True
    elif None in list_shape(spec):
        fits = count % size == 0
    else:
        fits = count == size or (spec.is_optional and not count)
    if not fits or (dtype is not None and dtype != list_dtype(spec)):
        found = format_count(count, _NOUNS[dtype]) if dtype is not None else "no value"
        return f"expected {describe(spec)}, found {found}{_advise(dtype, values, spec)}"
    if spec.is_image:
        return next(filter(None, (image_mismatch(value, spec) for value in values)), None)
    if is_raw(spec) and values and (values[0] or not (spec.is_sequence or spec.is_optional)):
        return _check_raw(values[0], spec)
    if dtype == INTEGERS != spec.dtype:
        numbers = np.array(values, np.int64)
        lost = numbers[numbers.astype(spec.dtype).astype(np.int64) != numbers]
        if lost.size:
            return (
                f"expected {describe(spec)}, found {lost[0]}, which {spec.dtype.name} cannot hold"
            )
    return None


def _check_raw(data: bytes, spec: ArraySpec) -> str | None:
    size = raw_size(spec)
    if format_of(spec) == FLOAT_PNG:
        if data[24:26] != b"\x08\x06":  # The header's bit depth and colour type.
            return f"expected {describe(spec)} as the four channels of a PNG, found other bytes"
        return image_mismatch(data, spec.replace(shape=(*spec.shape[:2], 1)))
    if format_of(spec) == "zlib":
        try:
            data = zlib.decompressobj().decompress(data, 2 * size)
        except zlib.error:
            return f"expected {describe(spec)} as ZLIB data, found other bytes"
    if len(data) != size:
        return f"expected {describe(spec)} as {size:,} raw bytes, found {len(data):,}"
    return None


def _advise(dtype: Any, values: Sequence[Any], spec: ArraySpec) -> str:
    if not values:
        return ". If it may be absent, set is_optional=True"
    if dtype == STRINGS and list_dtype(spec) != STRINGS:
        if image := peek_image(values[0]):
            return f" holding an image. Set data_format={image.data_format!r}"
        if len(values[0]) == raw_size(spec):
            return f" of {len(values[0])} bytes. If those are the tensor, set data_format='raw'"
    return ""
