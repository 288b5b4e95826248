"""Decoding batches of JPEG and PNG in a graph, to the pixels that `pictures.decode_image` gives."""

from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot._internal.compat import map_side_by_side
from tensor2robot.data.image_headers import all_usual_jpegs, read_headers
from tensor2robot.data.limits import DataLimits
from tensor2robot.data.pictures import LUMA
from tensor2robot.data.storage import describe, format_of, named_specs
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.images import scale_image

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
