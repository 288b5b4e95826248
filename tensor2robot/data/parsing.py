"""Batches of serialised Examples or SequenceExamples to tensors, as specs describe them."""

from collections.abc import Callable, Mapping
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot._internal.compat import map_side_by_side
from tensor2robot.data import images
from tensor2robot.data.images import read_headers
from tensor2robot.data.storage import (
    FLOAT_PNG,
    Specs,
    counted_lengths,
    describe,
    format_of,
    is_raw,
    join_specs,
    list_dtype,
    list_shape,
    list_size,
    raw_size,
    split_groups,
)
from tensor2robot.errors import SpecError
from tensor2robot.specs import TensorSpecStruct
from tensor2robot.specs.array_spec import ArraySpec

Tensors = dict[str, tf.Tensor]


@gin.configurable
def create_parse_tf_example_fn(
    feature_tspec: Any, label_tspec: Any = None, decode_images: bool = True
) -> Callable[..., Any]:
    """Returns a function from a batch of records to features, or to (features, labels).

    It takes a vector of strings, a (keys, strings) pair, or `{dataset_key: strings}`, and returns
    flat structs sorted by key. Sequences are padded to the batch's longest, and each adds
    `<key>_length`. An optional tensor that a record lacks is zeros.

    Args:
      feature_tspec: Specs. Each is read from the record key `name`, or from its path if unnamed.
      label_tspec: The labels' specs. None gives features alone.
      decode_images: False leaves images as encoded strings.

    Raises:
      SpecError: If no record can hold a spec.
    """
    specs = join_specs(feature_tspec, label_tspec)

    @tf.autograph.experimental.do_not_convert
    def parse(*inputs: Any) -> Any:
        tensors: Tensors = {}
        for dataset_key in sorted({spec.dataset_key for spec in specs.values()}):
            part = {key: spec for key, spec in specs.items() if spec.dataset_key == dataset_key}
            tensors |= with_lengths(*parse_records(_records_of(inputs, dataset_key), part), part)
        features, labels = to_structs(decode(tensors, specs) if decode_images else tensors)
        return features if label_tspec is None else (features, labels)

    return parse


def _records_of(inputs: Any, dataset_key: str) -> Any:
    if isinstance(inputs, tuple):
        return _records_of(inputs[-1], dataset_key)
    if not isinstance(inputs, Mapping):
        return inputs
    if dataset_key not in inputs:
        raise SpecError(f"Expected records for dataset_key {dataset_key!r}, found {list(inputs)}")
    return _records_of(inputs[dataset_key], dataset_key)


def to_structs(joined: Mapping[str, Any]) -> tuple[TensorSpecStruct, TensorSpecStruct | None]:
    """Turns tensors under the keys of `join_specs` into features, and labels or None."""
    features, labels = map(TensorSpecStruct, split_groups(joined))
    return features, labels or None


def with_lengths(tensors: Tensors, lengths: Tensors, specs: Specs) -> Tensors:
    """Adds each sequence's `<key>_length`, unless the records have a value of that name."""
    result = dict(tensors)
    for name, key in counted_lengths(specs).items():
        result[name] = lengths[key]
        if name in tensors:
            result[name] = tf.where(tf.equal(tensors[name], 0), lengths[key], tensors[name])
    return result


def decode(tensors: Mapping[str, tf.Tensor], specs: Specs) -> Tensors:
    """Decodes the images among parsed tensors, once for specs that share one."""
    result, decoded = dict(tensors), {}
    for key, spec in specs.items():
        if key in tensors and spec.is_image:
            source = (tensors[key].ref(), spec)
            if source not in decoded:
                decoded[source] = images.decode_images(tensors[key], spec)
            result[key] = decoded[source]
    return result


def parse_records(records: Any, specs: Specs, flat_steps: bool = False) -> tuple[Tensors, Tensors]:
    """Parses a vector of records into tensors, with images left encoded, and sequences' lengths.

    With `flat_steps`, a sequence's steps lie end to end in one list of an Example, as in RLDS.
    """
    records = tf.convert_to_tensor(records, tf.string)
    if records.shape.rank not in (1, None):
        raise SpecError(f"Expected a batch of records, found shape {records.shape}. Batch first.")
    records = tf.ensure_shape(records, [None])
    tensors: Tensors = {}
    lengths: Tensors = {}
    pending = dict(specs)
    while pending:  # One op reads a record key in one way, so a second way takes a second op.
        lists: dict[bool, dict[Any, Any]] = {False: {}, True: {}}
        taken = {}
        for key, spec in pending.items():
            feature = _feature(spec, flat_steps)
            in_feature_lists = spec.is_sequence and not flat_steps
            if lists[in_feature_lists].setdefault(spec.name, feature) == feature:
                taken[key] = in_feature_lists
        if lists[True]:
            context, steps, counts = tf.io.parse_sequence_example(records, *lists.values())
        else:
            context, steps, counts = tf.io.parse_example(records, lists[False]), {}, {}
        for key, in_feature_lists in taken.items():
            spec = pending.pop(key)
            value = (steps if in_feature_lists else context)[spec.name]
            if in_feature_lists:
                is_ragged = isinstance(value, tf.RaggedTensor)
                lengths[key] = value.row_lengths() if is_ragged else counts[spec.name]
            elif spec.is_sequence:
                value, lengths[key] = _split_steps(value, spec)
            tensors[key] = _convert(_densify(value, spec), spec)
    for tensor in [*tensors.values(), *lengths.values()]:
        tensor.set_shape(records.shape.concatenate(tensor.shape[1:]))
    return tensors, lengths


def _feature(spec: ArraySpec, flat_steps: bool) -> Any:
    shape, dtype = list_shape(spec), tf.as_dtype(list_dtype(spec))
    varies = None in shape or 0 in shape or spec.varlen_default_value is not None
    if varies or spec.is_optional or (spec.is_sequence and flat_steps):
        return tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
    if spec.is_sequence:
        return tf.io.FixedLenSequenceFeature(shape, dtype)
    return tf.io.FixedLenFeature(shape, dtype)


def assert_all(value: tf.Tensor, condition: tf.Tensor, message: str) -> tf.Tensor:
    """Returns `value`, which fails with `message` unless all of `condition` holds."""
    check = tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[message])
    with tf.control_dependencies([check]):
        return tf.identity(value)


def _expected(spec: ArraySpec, found: str) -> str:
    return f"Record key {spec.name}: expected {describe(spec)}, found {found}"


def _split_steps(value: tf.RaggedTensor, spec: ArraySpec) -> tuple[tf.Tensor, tf.Tensor]:
    shape = list_shape(spec)
    if None in shape or 0 in shape or spec.varlen_default_value is not None:
        raise SpecError(f"Spec {spec.name!r}: the steps of RLDS data need a fixed shape")
    counts, size = value.row_lengths(), list_size(spec)
    lengths = assert_all(
        counts // size, tf.equal(counts % size, 0), _expected(spec, "another size")
    )
    steps = tf.RaggedTensor.from_row_lengths(
        tf.reshape(value.values, [-1, *shape]), lengths, validate=False
    )
    return steps.to_tensor(), lengths


def _densify(value: Any, spec: ArraySpec) -> tf.Tensor:
    """Pads lists of any length to the spec's shape, after checking that it can mean them."""
    if not isinstance(value, tf.RaggedTensor):
        return value
    shape = list_shape(spec)
    size, fill = list_size(spec), None
    counts = (value.values if spec.is_sequence else value).row_lengths()
    if spec.varlen_default_value is not None:
        sound = tf.constant(True)
        if not spec.is_image:
            fill = spec.varlen_default_value
            fill = (fill or "") if value.dtype == tf.string else tf.cast(fill, value.dtype)
    elif None in shape:
        sound = tf.equal(counts % size, 0)
    else:
        sound = tf.equal(counts, size) | tf.equal(counts, 0)
    outer = [None] * (1 + spec.is_sequence)
    dense = value.to_tensor(fill, shape=[*outer, None if None in shape else size])
    dense = assert_all(dense, sound, _expected(spec, "another number of values"))
    sizes = tf.unstack(tf.shape(dense))
    inner = [sizes[-1] // size if n is None else n for n in shape]
    return tf.reshape(dense, [*sizes[:-1], *inner])


def _convert(value: tf.Tensor, spec: ArraySpec) -> tf.Tensor:
    if is_raw(spec):
        return _decode_raw(value, spec)
    return value if spec.is_image else cast_exactly(value, spec)


def cast_exactly(value: tf.Tensor, spec: ArraySpec) -> tf.Tensor:
    """Casts to the spec's dtype. An integer that does not fit is an error, not wrapped around."""
    if value.dtype == tf.as_dtype(spec.dtype):
        return value
    cast = tf.cast(value, spec.dtype)
    if spec.is_floating:
        return cast
    fits = tf.equal(tf.cast(cast, value.dtype), value)
    return assert_all(cast, fits, _expected(spec, "a value that this dtype cannot hold"))


def _decode_float_pngs(strings: tf.Tensor, spec: ArraySpec) -> tf.Tensor:
    flat = tf.reshape(strings, [-1])
    filled = tf.where(tf.not_equal(flat, b""))  # The others are padding.
    pngs, size = tf.gather_nd(flat, filled), spec.shape[:2]
    pngs = assert_all(
        pngs, tf.equal(read_headers(pngs).size, size), _expected(spec, "another size")
    )
    octets = tf.cond(
        tf.size(pngs) > 0,
        lambda: map_side_by_side(lambda png: tf.io.decode_png(png, 4), pngs),
        lambda: tf.zeros([0, *size, 4], tf.uint8),
    )
    return tf.scatter_nd(filled, octets, tf.stack([tf.size(flat, tf.int64), *size, 4]))


def _decode_bytes(strings: tf.Tensor, spec: ArraySpec) -> tf.Tensor:
    size = raw_size(spec)
    if format_of(spec) == "zlib":
        empty = tf.equal(strings, b"")  # Padding, which is no ZLIB stream.
        strings = tf.where(empty, b"x\x9c\x03\x00\x00\x00\x00\x01", strings)
        strings = tf.io.decode_compressed(strings, "ZLIB")
    counts = tf.strings.length(strings)
    is_padded = spec.is_sequence or spec.is_optional
    sound = tf.equal(counts, size) | (tf.equal(counts, 0) & is_padded)
    strings = assert_all(strings, sound, _expected(spec, f"other than {size} bytes"))
    return tf.io.decode_raw(strings, tf.uint8, fixed_length=size)


def _decode_raw(strings: tf.Tensor, spec: ArraySpec) -> tf.Tensor:
    octets = (_decode_float_pngs if format_of(spec) == FLOAT_PNG else _decode_bytes)(strings, spec)
    shape = tf.concat([tf.shape(strings), tf.constant(list(spec.shape), tf.int32)], 0)
    if spec.dtype.itemsize > 1:
        octets = tf.reshape(octets, [-1, spec.dtype.itemsize])
    values = tf.cast(octets, tf.bool) if spec.dtype == np.bool_ else tf.bitcast(octets, spec.dtype)
    return tf.ensure_shape(tf.reshape(values, shape), strings.shape.concatenate(spec.shape))
