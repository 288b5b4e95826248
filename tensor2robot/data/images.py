"""Encoding and decoding JPEG and PNG.

Pixels are those of Pillow's `Image.open(...).convert("RGB")` or `convert("L")`: alpha is dropped,
and EXIF orientation is not applied. Nothing is ever resized or moved to another bit depth.
"""

import io
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image, JpegImagePlugin, PngImagePlugin

from tensor2robot._mapping import map_side_by_side
from tensor2robot.data.image_headers import JPEG_MAGIC, PNG_MAGIC, all_usual_jpegs, read_headers
from tensor2robot.data.limits import DataLimits
from tensor2robot.errors import DataError
from tensor2robot.specs import ExtendedTensorSpec
from tensor2robot.specs.images import check_image_spec, scale_image
from tensor2robot.specs.tensor_spec import describe

_PILLOW_LUMA = (19595, 38470, 7471)  # In 65,536ths.
_SMALL_PIXELS = 128 * 128  # Up to here, reading every header costs a fair share of decoding.


def decode_images(strings: tf.Tensor, spec: ExtendedTensorSpec) -> tf.Tensor:
    """Decodes strings of any shape into that shape plus the spec's [height, width, channels].

    An empty string gives zeros. A float spec is scaled to [0, 1]. Every header is checked against
    the spec before any image is decoded.
    """
    check_image_spec(spec.name or "image", spec)
    strings = tf.convert_to_tensor(strings, tf.string)
    shape = spec.shape[-3:]
    dtype = tf.uint16 if spec.dtype == tf.uint16 else tf.uint8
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
    return scale_image(images, spec.dtype) if spec.dtype.is_floating else images


def _may_be_usual_jpeg(spec: ExtendedTensorSpec) -> bool:
    height, width, channels = spec.shape[-3:]
    is_jpeg = str(spec.data_format).lower() != "png" and spec.dtype != tf.uint16
    most = min(_SMALL_PIXELS, DataLimits().max_image_pixels)
    return bool(is_jpeg and channels == 3 and height and width and height * width <= most)


def _decode_any(strings: tf.Tensor, spec: ExtendedTensorSpec, dtype: tf.DType) -> tf.Tensor:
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


def _decode_filled(strings: tf.Tensor, spec: ExtendedTensorSpec, dtype: tf.DType) -> tf.Tensor:
    checked, is_grey = _check(strings, spec, dtype)
    if spec.shape[-1] == 3:
        return _decode_each(checked, 3, dtype)
    return tf.cond(
        is_grey,
        lambda: _decode_each(checked, 1, dtype),
        lambda: _to_grey(_decode_each(checked, 3, dtype)),
    )


def _check(
    strings: tf.Tensor, spec: ExtendedTensorSpec, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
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
        f"{spec.name or 'Image'}: expected JPEG or PNG of {describe(spec)} within "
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
    luma = tf.reduce_sum(tf.cast(images, tf.int64) * _PILLOW_LUMA, -1, keepdims=True)
    return tf.cast((luma + 2**15) // 2**16, images.dtype)


class ImageInfo(NamedTuple):
    """What an encoded image's header says."""

    data_format: str
    shape: tuple[int, int, int]
    dtype: tf.DType


def peek_image(data: bytes) -> ImageInfo | None:
    """Reads one header in Python. None: `data` does not start as a JPEG or a PNG does."""
    is_png = data.startswith(PNG_MAGIC)
    if not is_png and not data.startswith(JPEG_MAGIC):
        return None
    try:
        # Not `Image.open`, which applies a size limit of its own.
        open_image = PngImagePlugin.PngImageFile if is_png else JpegImagePlugin.JpegImageFile
        image = open_image(io.BytesIO(data))
    except (OSError, SyntaxError, ValueError):
        return None
    is_grey = data[25] % 4 == 0 if is_png else image.mode == "L"
    return ImageInfo(
        "png" if is_png else "jpeg",
        (image.height, image.width, 1 if is_grey else 3),
        tf.uint16 if is_png and data[24] == 16 else tf.uint8,
    )


def image_mismatch(data: bytes, spec: ExtendedTensorSpec) -> str | None:
    """Says why an image's header rules out `spec`, if it does."""
    if not data:
        return None
    info = peek_image(data)
    if info is None:
        return f"expected a JPEG or PNG image, found {len(data):,} bytes that start {data[:8]!r}"
    height, width, _ = info.shape
    if height * width > (limit := DataLimits().max_image_pixels):
        return (
            f"expected at most {limit:,} pixels, found a header of {height}×{width}. If that is "
            "right, raise DataLimits.max_image_pixels"
        )
    if not spec.shape[-3:-1].is_compatible_with([height, width]):
        return (
            f"expected {describe(spec)}, found a {info.data_format.upper()} of height {height} and "
            f"width {width}. Declare that size, and resize in a preprocessor"
        )
    if (info.dtype == tf.uint16) != (spec.dtype == tf.uint16):
        return (
            f"expected {describe(spec)}, found a {info.data_format.upper()} of "
            f"{8 * info.dtype.size} bits. Declare it as {info.dtype.name}"
        )
    return None


def encode_image(image: np.ndarray, data_format: str, jpeg_quality: int = 95) -> bytes:
    """Encodes uint8, or uint16 as PNG, of shape [height, width] or [height, width, 1 or 3]."""
    is_png = data_format.lower() == "png"
    if image.dtype == np.uint16 and not is_png:
        raise DataError("JPEG holds 8 bits, found a uint16 image. Use data_format='png'.")
    if image.dtype == np.uint16 and image.shape[2:] == (3,):
        return bytes(tf.io.encode_png(image).numpy())  # Pillow has no such mode.
    picture = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    if not is_png:
        return jpeg_string(picture, jpeg_quality)
    buffer = io.BytesIO()
    picture.save(buffer, "PNG", compress_level=1)  # The default is too slow for a live camera.
    return buffer.getvalue()


def jpeg_string(image: Image.Image, jpeg_quality: int = 90) -> bytes:
    """Encodes a Pillow image as JPEG."""
    buffer = io.BytesIO()
    # By default JPEG halves the colours' resolution. A policy trained on such records misplaces
    # small objects in the raw frames that the robot sends.
    image.save(buffer, "JPEG", quality=jpeg_quality, subsampling="4:4:4")
    return buffer.getvalue()


def numpy_to_image_string(
    image_array: Any, image_format: str = "jpeg", data_type: Any = np.uint8
) -> bytes:
    """Casts an array to `data_type`, and encodes it as "jpeg" or "png"."""
    if image_format.lower() not in ("jpeg", "jpg", "png"):
        raise DataError(f"image_format: expected 'jpeg' or 'png', found {image_format!r}")
    return encode_image(np.asarray(image_array).astype(data_type), image_format)
