"""Batches of serialised Examples or SequenceExamples to tensors, as specs describe them."""

from collections.abc import Callable, Mapping
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.data import images
from tensor2robot.data.storage import (
    Specs,
    is_raw,
    join_specs,
    known_size,
    list_dtype,
    list_shape,
    split_groups,
)
from tensor2robot.errors import SpecError
from tensor2robot.specs import ExtendedTensorSpec, is_encoded_image_spec
from tensor2robot.specs.tensor_spec import describe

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
      label_tspec: Likewise.
      decode_images: False leaves images as encoded strings.
    """
    specs = join_specs(feature_tspec, label_tspec)

    @tf.autograph.experimental.do_not_convert
    def parse(*inputs: Any) -> Any:
        tensors: Tensors = {}
        for dataset_key in sorted({spec.dataset_key for spec in specs.values()}):
            part = {key: spec for key, spec in specs.items() if spec.dataset_key == dataset_key}
            tensors |= parse_records(_records_of(inputs, dataset_key), part)
        features, labels = split_groups(decode(tensors, specs) if decode_images else tensors)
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


def decode(tensors: Mapping[str, tf.Tensor], specs: Specs) -> Tensors:
    """Decodes the images among parsed tensors, once for specs that share one."""
    result, decoded = dict(tensors), {}
    for key, spec in specs.items():
        if key in tensors and is_encoded_image_spec(spec):
            source = (tensors[key].ref(), spec)
            if source not in decoded:
                decoded[source] = images.decode_images(tensors[key], spec)
            result[key] = decoded[source]
    return result


def parse_records(records: Any, specs: Specs, flat_steps: bool = False) -> Tensors:
    """Parses a vector of records, and leaves images encoded.

    With `flat_steps`, a sequence's steps lie end to end in one list of an Example, as in RLDS.
    """
    records = tf.convert_to_tensor(records, tf.string)
    if records.shape.rank not in (1, None):
        raise SpecError(f"Expected a batch of records, found shape {records.shape}. Batch first.")
    records = tf.ensure_shape(records, [None])
    tensors: Tensors = {}
    pending = dict(specs)
    while pending:  # One op reads a record key in one way, so a second way takes a second op.
        lists: dict[bool, dict[str, Any]] = {False: {}, True: {}}
        taken = {}
        for key, spec in pending.items():
            feature = _feature(spec, flat_steps)
            in_feature_lists = spec.is_sequence and not flat_steps
            if lists[in_feature_lists].setdefault(spec.name, feature) == feature:
                taken[key] = in_feature_lists
        if lists[True]:
            context, steps, lengths = tf.io.parse_sequence_example(records, *lists.values())
        else:
            context, steps, lengths = tf.io.parse_example(records, lists[False]), {}, {}
        for key, in_feature_lists in taken.items():
            spec = pending.pop(key)
            value = (steps if in_feature_lists else context)[spec.name]
            if in_feature_lists:
                is_ragged = isinstance(value, tf.RaggedTensor)
                tensors[f"{key}_length"] = value.row_lengths() if is_ragged else lengths[spec.name]
            elif spec.is_sequence:
                value, tensors[f"{key}_length"] = _split_steps(value, spec)
            tensors[key] = _convert(_densify(value, spec), spec)
    for tensor in tensors.values():
        tensor.set_shape(records.shape.concatenate(tensor.shape[1:]))
    return tensors


def _feature(spec: ExtendedTensorSpec, flat_steps: bool) -> Any:
    shape, dtype = list_shape(spec), list_dtype(spec)
    varies = None in shape or spec.varlen_default_value is not None
    if varies or spec.is_optional or (spec.is_sequence and flat_steps):
        return tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
    if spec.is_sequence:
        return tf.io.FixedLenSequenceFeature(shape, dtype)
    return tf.io.FixedLenFeature(shape, dtype)


def checked(value: tf.Tensor, condition: tf.Tensor, message: str) -> tf.Tensor:
    """Returns `value`, which fails with `message` unless all of `condition` holds."""
    check = tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[message])
    with tf.control_dependencies([check]):
        return tf.identity(value)


def _expected(spec: ExtendedTensorSpec, found: str) -> str:
    return f"Record key {spec.name}: expected {describe(spec)}, found {found}"


def _split_steps(value: tf.RaggedTensor, spec: ExtendedTensorSpec) -> tuple[tf.Tensor, tf.Tensor]:
    shape = list_shape(spec)
    if None in shape or spec.varlen_default_value is not None:
        raise SpecError(f"Spec {spec.name!r}: the steps of RLDS data need a fixed shape")
    counts, size = value.row_lengths(), known_size(shape)
    lengths = checked(counts // size, tf.equal(counts % size, 0), _expected(spec, "another size"))
    steps = tf.RaggedTensor.from_row_lengths(
        tf.reshape(value.values, [-1, *shape]), lengths, validate=False
    )
    return steps.to_tensor(), lengths


def _densify(value: Any, spec: ExtendedTensorSpec) -> tf.Tensor:
    """Pads lists of any length to the spec's shape, after checking that it can mean them."""
    if not isinstance(value, tf.RaggedTensor):
        return value
    shape = list_shape(spec)
    size, fill = known_size(shape), None
    counts = (value.values if spec.is_sequence else value).row_lengths()
    if spec.varlen_default_value is not None:
        sound = tf.constant(True)
        if not is_encoded_image_spec(spec):
            fill = spec.varlen_default_value
            fill = (fill or "") if value.dtype == tf.string else tf.cast(fill, value.dtype)
    elif None in shape:
        sound = tf.equal(counts % size, 0)
    else:
        sound = tf.equal(counts, size) | tf.equal(counts, 0)
    outer = [None] * (1 + spec.is_sequence)
    dense = value.to_tensor(fill, shape=[*outer, None if None in shape else size])
    dense = checked(dense, sound, _expected(spec, "another number of values"))
    sizes = tf.unstack(tf.shape(dense))
    inner = [sizes[-1] // size if n is None else n for n in shape]
    return tf.reshape(dense, [*sizes[:-1], *inner])


def _convert(value: tf.Tensor, spec: ExtendedTensorSpec) -> tf.Tensor:
    if is_raw(spec):
        return _decode_raw(value, spec)
    return value if is_encoded_image_spec(spec) else cast_exactly(value, spec)


def cast_exactly(value: tf.Tensor, spec: ExtendedTensorSpec) -> tf.Tensor:
    """Casts to the spec's dtype. An integer that does not fit is an error, not wrapped around."""
    if value.dtype == spec.dtype:
        return value
    cast = tf.cast(value, spec.dtype)
    if spec.dtype.is_floating:
        return cast
    fits = tf.equal(tf.cast(cast, value.dtype), value)
    return checked(cast, fits, _expected(spec, "a value that this dtype cannot hold"))


def _decode_raw(strings: tf.Tensor, spec: ExtendedTensorSpec) -> tf.Tensor:
    size = known_size(spec.shape) * spec.dtype.size
    if str(spec.data_format).lower() == "zlib":
        empty = tf.equal(strings, b"")  # Padding, which is no ZLIB stream.
        strings = tf.where(empty, b"x\x9c\x03\x00\x00\x00\x00\x01", strings)
        strings = tf.io.decode_compressed(strings, "ZLIB")
    counts = tf.strings.length(strings)
    is_padded = spec.is_sequence or spec.is_optional
    sound = tf.equal(counts, size) | (tf.equal(counts, 0) & is_padded)
    strings = checked(strings, sound, _expected(spec, f"other than {size} bytes"))
    octets = tf.io.decode_raw(strings, tf.uint8, fixed_length=size)
    shape = tf.concat([tf.shape(strings), tf.constant(list(spec.shape), tf.int32)], 0)
    if spec.dtype.size > 1:
        octets = tf.reshape(octets, [-1, spec.dtype.size])
    values = tf.cast(octets, tf.bool) if spec.dtype.is_bool else tf.bitcast(octets, spec.dtype)
    return tf.ensure_shape(tf.reshape(values, shape), strings.shape.concatenate(spec.shape))
