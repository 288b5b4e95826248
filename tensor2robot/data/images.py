"""JPEG and PNG in a graph, to the pixels that `pictures.decode_image` gives.

Headers are read by hand, for a whole batch at once, for two errors that TensorFlow cannot give: its
decoders allocate whatever size a header claims, and narrow 16 bits to 8 in silence. It has no op
that reads a PNG's header, and Pillow cannot run inside an export.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import gin
import numpy as np
import tensorflow as tf

from tensor2robot._internal.compat import map_side_by_side
from tensor2robot.data.pictures import JPEG_MAGIC, LUMA, PNG_MAGIC
from tensor2robot.data.pipelines import plain
from tensor2robot.data.storage import DataLimits, describe, format_of, named_specs
from tensor2robot.specs import ExtendedTensorSpec, flatten_spec_structure, is_encoded_image_spec
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.structure import flat_specs
from tensor2robot.specs.transforms import scale_image

# What follows 0xFF in a JPEG: a frame header, a segment with a length, or nothing to skip.
_FRAME, _SEGMENT, _BARE = range(3)
_MARKERS = np.full(256, _SEGMENT, np.int32)
_MARKERS[[0x00, 0x01, *range(0xD0, 0xDA), 0xFF]] = _BARE
_MARKERS[[marker for marker in range(0xC0, 0xD0) if marker not in (0xC4, 0xC8, 0xCC)]] = _FRAME
_MAX_SEGMENTS = 4096


class Headers(NamedTuple):
    """One entry for each image. What is neither JPEG nor PNG has a size of zero."""

    size: tf.Tensor  # int64 [N, 2]: height and width.
    is_16_bit: tf.Tensor
    is_grey: tf.Tensor


def _bytes_at(strings: tf.Tensor, start: tf.Tensor, count: int) -> tf.Tensor:
    """Returns int32 [N, count], with zeros past a string's end."""
    pieces = tf.strings.substr(strings, start, tf.fill(tf.shape(start), count))
    return tf.cast(tf.io.decode_raw(pieces, tf.uint8, fixed_length=count), tf.int32)


def _big_endian(digits: tf.Tensor, width: int) -> tf.Tensor:
    digits = tf.reshape(tf.cast(digits, tf.int64), [-1, 2, width])
    return tf.reduce_sum(digits * (256 ** np.arange(width, dtype=np.int64)[::-1]), -1)


def _jpeg_frames(strings: tf.Tensor, is_jpeg: tf.Tensor) -> tf.Tensor:
    """Steps from segment to segment, and returns the first 10 bytes of each frame header."""
    ends = tf.strings.length(strings)

    def step(start: tf.Tensor, _: tf.Tensor, __: tf.Tensor) -> tuple[tf.Tensor, ...]:
        head = _bytes_at(strings, start, 10)
        lead, marker, high, low = tf.unstack(head[:, :4], axis=1)
        kind = tf.where(tf.equal(lead, 0xFF), tf.gather(_MARKERS, marker), _BARE)
        jump = tf.where(tf.equal(kind, _SEGMENT), 2 + 256 * high + low, 1)
        found = tf.equal(kind, _FRAME)
        after = tf.where(found, start, tf.minimum(start + jump, ends))
        return after, head * tf.cast(found, tf.int32)[:, None], tf.reduce_any(after > start)

    _, frames, _ = tf.while_loop(
        lambda start, frames, moved: moved,
        step,
        (tf.where(is_jpeg, 2, ends), tf.zeros([tf.size(strings), 10], tf.int32), True),
        shape_invariants=(tf.TensorShape([None]), tf.TensorShape([None, 10]), tf.TensorShape([])),
        maximum_iterations=_MAX_SEGMENTS,
    )
    return frames


def all_usual_jpegs(strings: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Whether all are colour JPEGs of this size, laid out as libjpeg does by default.

    It takes a tenth of the ops of `read_headers`, and passes nothing that that would refuse.
    """
    table, frame = (
        b"\xff\xdb\x00\x43",
        struct.pack(">2sHBHHB", b"\xff\xc0", 17, 8, height, width, 3),
    )
    segments = {0: b"\xff\xd8\xff\xe0\x00\x10", 20: table, 89: table, 158: frame}
    columns = [start + i for start, data in segments.items() for i in range(len(data))]
    octets = tf.io.decode_raw(strings, tf.uint8, fixed_length=columns[-1] + 1)
    expected = np.frombuffer(b"".join(segments.values()), np.uint8)
    return tf.reduce_all(tf.equal(tf.gather(octets, columns, axis=1), expected))


def read_headers(strings: tf.Tensor) -> Headers:
    """Reads the headers of a vector of encoded images."""
    is_jpeg = tf.equal(tf.strings.substr(strings, 0, len(JPEG_MAGIC)), JPEG_MAGIC)
    is_png = tf.equal(tf.strings.substr(strings, 0, len(PNG_MAGIC)), PNG_MAGIC)
    frame = _jpeg_frames(strings, is_jpeg)
    png = _bytes_at(strings, tf.zeros_like(strings, tf.int32), 26)
    png_size = _big_endian(png[:, 16:24], 4)[:, ::-1]
    return Headers(
        size=tf.where(is_png[:, None], png_size, _big_endian(frame[:, 5:9], 2)),
        is_16_bit=is_png & tf.equal(png[:, 24], 16),
        is_grey=tf.where(is_png, tf.equal(png[:, 25] % 4, 0), tf.equal(frame[:, 9], 1)),
    )


_SMALL_PIXELS = 128 * 128  # Up to here, reading every header costs a fair share of decoding.


def decode_images(strings: tf.Tensor, spec: Any) -> tf.Tensor:
    """Decodes strings of any shape into that shape plus the spec's [height, width, channels].

    An empty string gives zeros. A float spec is scaled to [0, 1]. Every header is checked against
    the spec before any image is decoded.
    """
    spec = ArraySpec.of(spec)
    (spec,) = named_specs(
        {spec.name or "image": spec.replace(data_format=spec.data_format or "jpeg")}
    ).values()
    strings = tf.convert_to_tensor(strings, tf.string)
    shape = spec.shape[-3:]
    dtype = tf.uint16 if spec.dtype == np.uint16 else tf.uint8
    flat = tf.reshape(strings, [-1])
    if _may_be_usual_jpeg(spec):
        is_usual = all_usual_jpegs(flat, *shape[:2]) & (tf.size(flat) > 0)
        images = tf.cond(
            is_usual, lambda: _decode_each(flat, 3, dtype), lambda: _decode_any(flat, spec, dtype)
        )
    else:
        images = _decode_any(flat, spec, dtype)
    images = tf.reshape(images, tf.concat([tf.shape(strings), tf.shape(images)[1:]], 0))
    images.set_shape(strings.shape.concatenate(shape))
    return scale_image(images, tf.as_dtype(spec.dtype)) if spec.is_floating else images


def _may_be_usual_jpeg(spec: ArraySpec) -> bool:
    height, width, channels = spec.shape[-3:]
    is_jpeg = format_of(spec) != "png" and spec.dtype != np.uint16
    most = min(_SMALL_PIXELS, DataLimits().max_image_pixels)
    return bool(is_jpeg and channels == 3 and height and width and height * width <= most)


def _decode_any(strings: tf.Tensor, spec: ArraySpec, dtype: tf.DType) -> tf.Tensor:
    filled = tf.where(tf.not_equal(strings, b""))
    decoded = tf.cond(
        tf.size(filled) > 0,
        lambda: _decode_filled(tf.gather_nd(strings, filled), spec, dtype),
        lambda: tf.zeros([0, *(size or 0 for size in spec.shape[-3:])], dtype),
    )
    shape = tf.concat([tf.shape(strings, tf.int64), tf.shape(decoded, tf.int64)[1:]], 0)
    return tf.cond(
        tf.equal(tf.size(filled), tf.size(strings)),
        lambda: decoded,
        lambda: tf.scatter_nd(filled, decoded, shape),
    )


def _decode_filled(strings: tf.Tensor, spec: ArraySpec, dtype: tf.DType) -> tf.Tensor:
    checked, is_grey = _check(strings, spec, dtype)
    if spec.shape[-1] == 3:
        return _decode_each(checked, 3, dtype)
    return tf.cond(
        is_grey,
        lambda: _decode_each(checked, 1, dtype),
        lambda: _to_grey(_decode_each(checked, 3, dtype)),
    )


def _check(strings: tf.Tensor, spec: ArraySpec, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the strings once their headers have passed, and whether all are grey."""
    headers, (height, width) = read_headers(strings), spec.shape[-3:-1]
    size = tf.stack([height or headers.size[0, 0], width or headers.size[0, 1]])
    size = tf.cast(size, tf.int64)
    pixels = tf.reduce_prod(tf.cast(size, tf.float64))
    fits = (
        tf.reduce_all(tf.equal(headers.size, size))
        & tf.reduce_all(tf.equal(headers.is_16_bit, dtype == tf.uint16))
        & (pixels <= DataLimits().max_image_pixels)
    )
    message = (
        f"{spec.name}: expected JPEG or PNG of {describe(spec)} within "
        "DataLimits.max_image_pixels, found another size or bit depth. Heights and widths:"
    )
    check = tf.raw_ops.Assert(condition=fits, data=[message, headers.size], summarize=8)
    with tf.control_dependencies([check]):
        return tf.identity(strings), tf.reduce_all(headers.is_grey)


def _decode_each(strings: tf.Tensor, channels: int, dtype: tf.DType) -> tf.Tensor:
    def decode(string: tf.Tensor) -> tf.Tensor:
        if dtype == tf.uint16:
            return tf.io.decode_png(string, channels, tf.uint16)
        # This op reads PNG too. Its default method is up to 41 levels away from Pillow.
        return tf.io.decode_jpeg(string, channels, dct_method="INTEGER_ACCURATE")

    return map_side_by_side(decode, strings)


def _to_grey(images: tf.Tensor) -> tf.Tensor:
    luma = tf.reduce_sum(tf.cast(images, tf.int64) * LUMA, -1, keepdims=True)
    return tf.cast((luma + 2**15) // 2**16, images.dtype)


def _map_images(
    convert: Callable[[tf.Tensor, ExtendedTensorSpec], tf.Tensor],
    feature_spec: Any,
    label_spec: Any,
) -> Callable[..., Any]:
    def on_group(tensors: Any, specs: Any) -> Any:
        flat = flatten_spec_structure(tensors)
        for key, spec in flat_specs(specs).items():
            if key in flat and is_encoded_image_spec(spec):
                flat[key] = convert(tf.convert_to_tensor(flat[key]), spec)
        return None if tensors is None else flat

    @plain
    def on_both(features: Any, labels: Any = None) -> tuple[Any, Any]:
        return on_group(features, feature_spec), on_group(labels, label_spec)

    return on_both


@gin.configurable
def create_compress_fn(feature_spec: Any, label_spec: Any, quality: int = 90) -> Callable[..., Any]:
    """Returns `fn(features, labels)`, which turns each image, batched or not, into a string.

    An image is encoded in its spec's `data_format`, and uint16 always as PNG.

    Args:
      feature_spec: Those with a `data_format` of "jpeg" or "png" are the images.
      label_spec: The labels' specs, or None.
      quality: For JPEG, from 1 to 100.
    """

    def compress(images: tf.Tensor, spec: ExtendedTensorSpec) -> tf.Tensor:
        if images.dtype.is_floating:
            images = tf.saturate_cast(tf.round(tf.cast(images, tf.float32) * 255), tf.uint8)
        is_png = str(spec.data_format).lower() == "png" or images.dtype == tf.uint16

        @plain
        def encode(image: tf.Tensor) -> tf.Tensor:
            return tf.io.encode_png(image) if is_png else tf.io.encode_jpeg(image, quality=quality)

        shape = tf.shape(images)
        frames = tf.reshape(images, tf.concat([[-1], shape[-3:]], 0))
        strings = tf.map_fn(encode, frames, fn_output_signature=tf.string)
        return tf.ensure_shape(tf.reshape(strings, shape[:-3]), images.shape[:-3])

    return _map_images(compress, feature_spec, label_spec)


@gin.configurable
def create_decompress_fn(feature_spec: Any, label_spec: Any) -> Callable[..., Any]:
    """Returns the inverse of `create_compress_fn`'s function."""
    return _map_images(decode_images, feature_spec, label_spec)
