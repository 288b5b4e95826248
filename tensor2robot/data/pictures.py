"""JPEG and PNG to and from NumPy arrays, one picture at a time and with no TensorFlow.

Pixels are those of Pillow's `Image.open(...).convert("RGB")` or `convert("L")`: alpha is dropped,
and EXIF orientation is not applied. Nothing is ever resized or moved to another bit depth.
"""

import io
import tempfile
import zlib
from typing import Any, NamedTuple

import numpy as np
import png
from PIL import Image, JpegImagePlugin, PngImagePlugin

from tensor2robot.data.storage import DataLimits, describe, format_of
from tensor2robot.errors import DataError
from tensor2robot.specs.array_spec import ArraySpec, fits

JPEG_MAGIC = b"\xff\xd8\xff"
PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
LUMA = (19595, 38470, 7471)  # Pillow's weights of red, green and blue in grey, in 65,536ths.
DECODE_ERRORS = (OSError, SyntaxError, ValueError, png.Error, zlib.error)

_MIN_SIDE = 8  # A smaller array is taken for a matrix.
_NO_DEEP_JPEG = "JPEG holds 8 bits, found a uint16 image. Use data_format='png'"
_MAX_JPEG_SIDE, _MAX_PNG_SIDE = 65_500, 1_000_000  # libjpeg's and libpng's.


class ImageInfo(NamedTuple):
    """What an encoded image's header says."""

    data_format: str
    shape: tuple[int, int, int]
    dtype: np.dtype


def open_image(data: bytes) -> Image.Image:
    """Like `Image.open`, for JPEG and PNG alone, and without Pillow's own limit on the size."""
    if data.startswith(PNG_MAGIC):
        return PngImagePlugin.PngImageFile(io.BytesIO(data))
    return JpegImagePlugin.JpegImageFile(io.BytesIO(data))


def peek_image(data: bytes) -> ImageInfo | None:
    """Reads one header. None: `data` does not start as a JPEG or a PNG does."""
    try:
        image = open_image(data)
    except DECODE_ERRORS:
        return None
    is_png = image.format == "PNG"  # Pillow's mode hides the depth of a PNG in colour.
    is_grey = data[25] % 4 == 0 if is_png else image.mode == "L"
    return ImageInfo(
        "png" if is_png else "jpeg",
        (image.height, image.width, 1 if is_grey else 3),
        np.dtype(np.uint16 if is_png and data[24] == 16 else np.uint8),
    )


def size_mismatch(height: int, width: int, data_format: str) -> str | None:
    """Says why no image of this size can be read, if none can."""
    if height * width > (limit := DataLimits().max_image_pixels):
        return (
            f"expected at most {limit:,} pixels, found {height}×{width}. If that is right, raise "
            "DataLimits.max_image_pixels"
        )
    most = _MAX_PNG_SIDE if data_format == "png" else _MAX_JPEG_SIDE
    if not 0 < min(height, width) <= max(height, width) <= most:
        return (
            f"expected a {data_format.upper()}'s sides to be 1 to {most:,}, found {height}×{width}"
        )
    return None


def image_mismatch(data: bytes, spec: Any) -> str | None:
    """Says why an image's header rules out `spec`, if it does."""
    if not data:
        return None
    info, spec = peek_image(data), ArraySpec.of(spec)
    if info is None:
        return f"expected a JPEG or PNG image, found {len(data):,} bytes that start {data[:8]!r}"
    height, width, _ = info.shape
    if problem := size_mismatch(height, width, info.data_format):
        return problem
    if not fits(spec.shape[-3:-1], (height, width)):
        return (
            f"expected {describe(spec)}, found a {info.data_format.upper()} of height {height} and "
            f"width {width}. Declare that size, and resize in a preprocessor"
        )
    if (info.dtype == np.uint16) != (spec.dtype == np.uint16):
        return (
            f"expected {describe(spec)}, found a {info.data_format.upper()} of "
            f"{8 * info.dtype.itemsize} bits. Declare it as {info.dtype.name}"
        )
    return None


def decode_image(data: bytes, channels: int, dtype: Any = np.uint8) -> np.ndarray:
    """Returns [height, width, 1 or 3] of uint8, or of uint16 for a 16-bit PNG.

    Raises:
      One of `DECODE_ERRORS`: If the image is damaged.
    """
    image = open_image(data)
    if dtype != np.uint16:
        image.info.pop("transparency", None)
        pixels = np.asarray(image.convert("RGB" if channels == 3 else "L"))
        return pixels.reshape(image.height, image.width, channels)
    if image.mode.startswith("I"):
        values = np.asarray(image, np.uint16)
    else:  # Pillow keeps only the high byte of colour.
        values = np.array(list(png.Reader(bytes=data).read()[2]), np.uint16)
    pixels = values.reshape(image.height, image.width, -1)
    if pixels.shape[-1] < 3:
        return pixels[..., :1].repeat(channels, -1)
    if channels == 3:
        return pixels[..., :3]
    return ((pixels[..., :3] @ np.array(LUMA, np.int64) + 2**15) >> 16).astype(dtype)[..., None]


def encode_image(image: np.ndarray, data_format: str, jpeg_quality: int = 95) -> bytes:
    """Encodes uint8, or uint16 as PNG, of shape [height, width] or [height, width, channels]."""
    is_png = data_format.lower() == "png"
    if image.dtype == np.uint16 and not is_png:
        raise DataError(f"{_NO_DEEP_JPEG}.")
    buffer = io.BytesIO()
    # The default compression is too slow for a live camera.
    if image.dtype == np.uint16 and image.shape[2:] == (3,):  # Pillow has no such mode.
        writer = png.Writer(*image.shape[1::-1], greyscale=False, bitdepth=16, compression=1)
        writer.write_packed(buffer, (row.astype(">u2").tobytes() for row in image))
        return buffer.getvalue()
    picture = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    if not is_png:
        return _encode_jpeg(picture, jpeg_quality)
    picture.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def check_encodable(images: np.ndarray, spec: ArraySpec) -> None:
    """Raises unless pictures [..., height, width, channels] can be stored as `spec`."""
    problem = size_mismatch(images.shape[-3], images.shape[-2], format_of(spec))
    if spec.dtype == np.uint16 and format_of(spec) != "png":
        problem = _NO_DEEP_JPEG
    if problem and images.shape[0]:
        raise DataError(f"{spec.name}: {problem}.")


def _encode_jpeg(image: Image.Image, jpeg_quality: int) -> bytes:
    # Pillow lets other threads, such as a control loop, run only while it writes to a real file.
    with tempfile.TemporaryFile() as file:
        # By default JPEG halves the colours' resolution. A policy trained on such records
        # misplaces small objects in the raw frames that the robot sends.
        image.save(file, "JPEG", quality=jpeg_quality, subsampling="4:4:4")
        file.seek(0)
        return file.read()


def is_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether a shape is a picture's: [height, width], or that with 1 or 3 channels."""
    return len(shape) >= 2 and shape[2:] in ((), (1,), (3,)) and min(shape[:2]) >= _MIN_SIDE


def is_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) >= _MIN_SIDE


def has_picture_shape(shape: tuple[int, ...]) -> bool:
    return is_channels_last(shape) or is_channels_first(shape)


def to_channels_last(frame: np.ndarray) -> np.ndarray:
    return np.atleast_3d(np.moveaxis(frame, 0, -1) if is_channels_first(frame.shape) else frame)


def decode_frame(data: bytes) -> np.ndarray:
    """Returns the pixels of a JPEG or a PNG at their own depth, or raises a `DataError`."""
    if (info := peek_image(data)) is None:
        raise DataError("expected a JPEG or a PNG, found other bytes")
    if problem := size_mismatch(*info.shape[:2], info.data_format):
        raise DataError(problem)
    try:
        return decode_image(data, info.shape[2], info.dtype)
    except DECODE_ERRORS as error:
        raise DataError(f"an image is damaged: {error}") from error
