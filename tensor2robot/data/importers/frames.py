"""Telling pictures from other arrays, and bringing them to [height, width, channels]."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from tensor2robot.data import pictures
from tensor2robot.errors import ConfigError, DataError

_MIN_SIDE = 8
_MEASURED = re.compile(
    r"depth|(?<![a-z])(seg|mask|point|xyz|pcd|flow|disparity|normals?(?![a-z]))", re.IGNORECASE
)
_CAMERA = re.compile("img|image|rgb|cam|pixel|colou?r|view|gr[ae]y", re.IGNORECASE)


def height_and_width(size: Any) -> tuple[int, int] | None:
    """Reads a `size` argument: None, one side of a square, or (height, width)."""
    if size is None:
        return None
    sides = list(size) if isinstance(size, list | tuple) else [size]
    if len(sides) not in (1, 2) or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ConfigError(f"size: expected one side or (height, width) above 0, found {size!r}")
    if problem := pictures.size_mismatch(sides[0], sides[-1], "jpeg"):
        raise ConfigError(f"size: {problem}")
    return sides[0], sides[-1]


def is_measured(key: str) -> bool:
    """Whether a key names values that only look like a picture, such as depth or class numbers."""
    return bool(_MEASURED.search(key))


def is_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) >= _MIN_SIDE


def has_picture_shape(shape: tuple[int, ...]) -> bool:
    is_last = len(shape) >= 2 and shape[2:] in ((), (1,), (3,)) and min(shape[:2]) >= _MIN_SIDE
    return is_last or is_channels_first(shape)


def channels_last(frame: np.ndarray) -> np.ndarray:
    return np.atleast_3d(np.moveaxis(frame, 0, -1) if is_channels_first(frame.shape) else frame)


def white_level(key: str, frames: Iterable[np.ndarray]) -> int | None:
    """Returns 1 or 255, the white of a camera whose frames are not uint8. None: it is no camera."""
    values = np.stack([channels_last(frame) for frame in frames])
    if is_measured(key) or not 0 <= values.min() <= values.max() <= 255:
        return None
    white = 255 if values.max() > 1 or values.dtype.kind != "f" else 1
    levels = values * (255 / white)
    has_levels = np.abs(levels - np.rint(levels)).max() < 1e-3 and len(np.unique(levels)) > 2
    signs = [bool(_CAMERA.search(key)), values.shape[-1] == 3, has_levels]
    return white if sum(signs) >= 2 else None


def decode(data: bytes) -> np.ndarray:
    """Returns the pixels of a JPEG or a PNG, at their own depth."""
    if (info := pictures.peek_image(data)) is None:
        raise DataError("expected a JPEG or a PNG, found other bytes")
    if problem := pictures.size_mismatch(*info.shape[:2], info.data_format):
        raise DataError(problem)
    try:
        return pictures.decode_image(data, info.shape[2], info.dtype)
    except pictures.DECODE_ERRORS as error:
        raise DataError(f"an image is damaged: {error}") from error


def swap_red_and_blue(data: bytes) -> np.ndarray:
    """Decodes a picture that OpenCV encoded from RGB, which it took for BGR."""
    return decode(data)[..., ::-1]


def resize(frame: np.ndarray, sides: tuple[int, int], is_smooth: bool = True) -> np.ndarray:
    """Resizes uint8 [height, width, 1 or 3]. Unless `is_smooth`, no new value appears."""
    image = Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame)
    method = Image.Resampling.LANCZOS if is_smooth else Image.Resampling.NEAREST
    return np.atleast_3d(np.asarray(image.resize(sides[::-1], method)))
