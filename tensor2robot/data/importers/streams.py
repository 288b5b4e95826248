"""How one stream is stored: chosen from its first values, and then held to."""

import dataclasses
import itertools
import math
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.data import encoding, pictures
from tensor2robot.data.importers.episode import Episode, Stream, copy_step, is_action, value_of
from tensor2robot.data.sidecars import reorder_columns
from tensor2robot.data.storage import FLOATS, STRINGS
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.specs.array_spec import ArraySpec, to_array
from tensor2robot.specs.description import Camera

_BLOCK_BYTES = 2**20
_MAX_LISTED = 2**15  # Numbers in one step. More are smaller and far quicker to read as bytes.
_SAMPLED_FRAMES = 4
_MIN_MAP_SIDE = 32  # A smaller table of numbers, with no channel axis, is taken for a matrix.
_MEASURED = r"depth|(?<![a-z])(?:seg|mask|point|xyz|pcd|flow|disparity|normals?(?![a-z]))"
_CAMERA = re.compile("img|image|rgb|cam|pixel|colou?r|view", re.IGNORECASE)
_LOCK = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `import_episodes` that say how values are stored."""

    size: tuple[int, int] | None = None
    image_format: str = "jpeg"
    jpeg_quality: int = 95
    exact_floats: bool = False
    pad: bool = False
    turn: int = 0


def parse_size(size: Any) -> tuple[int, int] | None:
    """Reads a `size` argument: None, one side of a square, or (height, width)."""
    if size is None:
        return None
    sides = list(size) if isinstance(size, list | tuple) else [size]
    if len(sides) not in (1, 2) or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ConfigError(f"size: expected one side or (height, width) above 0, found {size!r}")
    if problem := pictures.size_mismatch(sides[0], sides[-1], "jpeg"):
        raise ConfigError(f"size: {problem}")
    return sides[0], sides[-1]


def holds_measurements(key: str, frame: np.ndarray) -> bool:
    """Whether a frame that its source says nothing of holds the likes of depth or class numbers.

    One channel of more than 8 bits does. Otherwise only the key can say so, which at worst keeps
    values that could have been compressed.
    """
    if frame.shape[-1] == 1:
        return frame.dtype != np.uint8 or bool(re.search(_MEASURED, key, re.IGNORECASE))
    words = re.findall(f"({_MEASURED})|rgb|colou?r", key, re.IGNORECASE)
    return bool(words and words[-1])  # A depth camera has a colour stream too.


def find_white(key: str, frames: np.ndarray) -> int | None:
    """Returns 1 or 255, the white of a camera whose frames are not uint8. None: it is no camera."""
    if frames.shape[-1] != 3 or not 0 <= frames.min() <= frames.max() <= 255:
        return None
    white = 255 if frames.max() > 1 or frames.dtype.kind != "f" else 1
    levels = frames * (255 / white)
    has_levels = np.abs(levels - np.rint(levels)).max() < 1e-3 and len(np.unique(levels)) > 2
    return white if has_levels or _CAMERA.search(key) else None


@dataclasses.dataclass
class StreamEncoder:
    """Encodes one key's values, in every episode.

    Attributes:
      spec: Of one step. Its name is the key.
      camera: For pictures, how the first one is turned and resized.
      white: 1 or 255, for a camera whose frames come as floats.
      changes: What was done to the values, each with the most that it moved one.
    """

    spec: ArraySpec
    settings: Settings
    camera: Camera | None = None
    white: int | None = None
    changes: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def choose(
        cls, episode: Episode, key: str, first: Any, stream: Stream, settings: Settings
    ) -> "StreamEncoder":
        """Returns the encoder for a stream that begins with `first`."""
        if key in episode.specs:
            spec = ArraySpec.of(episode.specs[key]).replace(name=key, is_sequence=False)
            return cls(spec, settings)
        info = pictures.peek_image(first) if isinstance(first, bytes) else None
        if info is None:
            encoding.infer_spec(key, first)  # It raises for what is no array.
        array = np.zeros(info.shape, info.dtype) if info else to_array(first)
        is_frame = info or (pictures.has_picture_shape(array.shape) and array.dtype.kind in "fiu")
        is_pixels = array.dtype in (np.uint8, np.uint16)
        values = [first]
        if isinstance(stream, Sequence | np.ndarray) and not (is_frame and is_pixels):
            most = _SAMPLED_FRAMES if is_frame else _BLOCK_BYTES // max(1, array.nbytes)
            indices = np.linspace(0, len(stream) - 1, min(len(stream), most), dtype=int)
            values += [value_of(stream[index]) for index in indices]
        if not is_frame:
            return cls(_choose_numbers(key, values, settings), settings)

        frame = array if info else pictures.to_channels_last(array)
        is_depth = episode.is_depth.get(key, holds_measurements(key, frame))
        white = None
        if not (is_pixels or is_depth or settings.exact_floats):
            frames = [pictures.to_channels_last(np.asarray(value)) for value in values]
            white = find_white(key, np.stack(frames))
        is_8_bit = bool(white) or array.dtype == np.uint8
        resize = "nearest" if is_depth or not is_8_bit else "pad" if settings.pad else "stretch"
        camera = Camera((frame.shape[0], frame.shape[1]), settings.turn, resize)
        size = camera.size[::-1] if settings.turn % 180 else camera.size
        if settings.size and is_8_bit and not (is_depth and settings.pad):
            size = settings.size

        if not is_pixels and not white:
            spec = _choose_numbers(key, values, settings)
            is_map = array.ndim == 3 or min(size) >= _MIN_MAP_SIDE or key in episode.is_depth
            if not is_map:
                return cls(spec, settings)
            shape = (*size, *frame.shape[2 : array.ndim]) if settings.turn else spec.shape
            return cls(spec.replace(shape=shape), settings, camera)
        is_photo = is_8_bit and frame.shape[2] == 3 and not is_depth
        data_format = settings.image_format if is_photo else "png"
        if info and not settings.turn and not (settings.size and is_8_bit):
            data_format = info.data_format
        dtype = np.dtype(np.uint8) if is_8_bit else array.dtype
        spec = ArraySpec((*size, frame.shape[2]), dtype, key, data_format=data_format)
        return cls(spec, settings, camera, white)

    def to_json(self) -> dict[str, Any]:
        camera = self.camera and dataclasses.asdict(self.camera)
        fields = {"camera": camera, "white": self.white, "changes": self.changes}
        return {"spec": self.spec.to_json(), **fields}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], settings: Settings) -> "StreamEncoder":
        camera = Camera(**fields["camera"]) if fields["camera"] else None
        spec = ArraySpec.of(fields["spec"])
        return cls(spec, settings, camera, fields["white"], fields["changes"])

    def split(self, stream: Stream) -> Iterator[Any]:
        """Cuts a stream into runs of steps that are worth a thread's while and cheap to hold."""
        step_bytes = self.spec.dtype.itemsize * math.prod(size or 1 for size in self.spec.shape)
        # A frame that is to be resized may be far larger than its spec.
        most = 4 if self._is_resized else _BLOCK_BYTES
        count = min(most, max(1, _BLOCK_BYTES // step_bytes))
        if isinstance(stream, np.ndarray):
            return (stream[start : start + count] for start in range(0, len(stream), count))
        steps = map(copy_step, stream)
        return iter(lambda: list(itertools.islice(steps, count)), [])

    def encode(self, block: Any, order: Sequence[int] | None, notes: set[str]) -> bytes:
        """Returns some steps' feature list, with their columns in `order`, and adds to `notes`.

        Raises:
          DataError: If a value cannot be read, or does not fit the spec.
          ConfigError: If only other settings can store it.
        """
        key, quality = str(self.spec.name), self.settings.jpeg_quality
        values = block if isinstance(block, np.ndarray) else [value_of(step) for step in block]
        if self.camera and (self.spec.is_image or self.camera.turn):
            values = [self._prepare(value, self.camera) for value in values]
        try:
            array = encoding.to_arrays({key: self.spec}, {key: values}, is_block=True)[key]
        except DataError as error:
            raise DataError(str(error).split(f"{key}: ", 1)[-1]) from error
        if order:
            array = reorder_columns(array, order)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            if is_action(key):
                raise DataError("it has NaN or infinite values")
            notes.add(f"{key} has NaN or infinite values, which are stored as they are")
        if array.dtype != STRINGS and self.spec.data_format == "jpeg":
            self._log_change(f"JPEG of quality {quality} (--image_format png loses nothing)")
        if self.spec.dtype == FLOATS and (moved := encoding.measure_rounding(array)):
            if moved > encoding.MAX_ROUNDING:
                raise ConfigError(
                    f"{key}: expected values that float32 holds, as the first did; found one that "
                    f"it moves by {moved:.2g}. Give --exact_floats."
                )
            self._log_change("narrowed to float32 (--exact_floats keeps them)", moved)
        return encoding.to_feature_list(self.spec, array, quality)

    @property
    def _is_resized(self) -> bool:
        is_8_bit = self.camera and self.spec.is_image and self.spec.dtype == np.uint8
        return bool(is_8_bit and self.settings.size == self.spec.shape[:2])

    def _log_change(self, change: str, moved: float = 0) -> None:
        with _LOCK:
            self.changes[change] = max(moved, self.changes.get(change, 0))

    def _prepare(self, value: Any, camera: Camera) -> Any:
        """Returns a frame as it is to be stored. One that needs no change keeps its bytes."""
        if isinstance(value, bytes):
            if (info := pictures.peek_image(value)) is None:
                raise DataError("expected a JPEG or a PNG at every step, found other bytes")
            if not self._is_resized and not camera.turn:
                self._check_size(info.shape)
                return value
            value = pictures.decode_frame(value)
        if np.ndim(value) not in (2, 3):
            raise DataError(f"expected a picture at every step, found the shape {np.shape(value)}")
        if pictures.is_channels_first(np.shape(value)):
            self._log_change("channels moved last")
        frame = pictures.to_channels_last(np.asarray(value))
        if self.white and frame.dtype != np.uint8:
            frame = self._to_pixels(frame, self.white)
        size = frame.shape[1::-1] if camera.turn % 180 else frame.shape[:2]
        if camera.turn:
            self._log_change(f"turned by {camera.turn} degrees")
        if self._is_resized and self.settings.size:
            size = self.settings.size
            self._log_change(f"resized to {size[0]}×{size[1]}")
        frame = dataclasses.replace(camera, size=frame.shape[:2]).prepare(frame, size)
        self._check_size(frame.shape)
        return frame if len(self.spec.shape) == 3 else frame[..., 0]

    def _to_pixels(self, frame: np.ndarray, white: int) -> np.ndarray:
        levels = frame * np.float32(255 / white)
        is_inside = -0.5 < levels.min() <= levels.max() < 255.5
        is_up_to_one = white == 255 and frame.max() <= 1 and np.any(frame % 1)
        if is_up_to_one or not is_inside:
            raise DataError(
                f"expected a picture from 0 to {white}, as the first was; found another range. "
                "--exact_floats keeps such values"
            )
        pixels = np.rint(levels).astype(np.uint8)
        moved = round(float(np.abs(levels - pixels).max()), 3) * white / 255
        change = f"0 to {white} stored as 8-bit pixels (--exact_floats keeps the numbers)"
        self._log_change(change, moved)
        return pixels

    def _check_size(self, shape: tuple[int, ...]) -> None:
        if shape[:2] != self.spec.shape[:2] and self.spec.dtype == np.uint8:
            raise ConfigError(
                f"{self.spec.name}: expected {self.spec.shape} as in earlier frames, found "
                f"{shape}. For cameras, give --size."
            )
        if shape[2:] == (3,) and self.spec.is_image:  # Grey reads as colour, and loses nothing.
            self.spec = self.spec.replace(shape=(*self.spec.shape[:2], 3))


def _choose_numbers(key: str, values: list[Any], settings: Settings) -> ArraySpec:
    """The spec for some steps of a stream that holds no pictures."""
    try:
        array = to_array(values)
    except ValueError as error:
        raise DataError(str(error)) from error
    if array.dtype.kind not in "biufO" or not array.size:
        raise DataError(f"expected numbers or text, found {array.dtype}{list(array.shape[1:])}")
    spec = ArraySpec(array.shape[1:], FLOATS if array.dtype.kind == "f" else array.dtype, key)
    is_wide = array.dtype.kind == "f" and array.dtype.itemsize > FLOATS.itemsize
    if is_wide and (settings.exact_floats or encoding.is_rounded(spec, array)):
        spec = encoding.widen(spec)
    is_large = array[0, ...].size > _MAX_LISTED and array.dtype != STRINGS
    return spec.replace(data_format="zlib") if is_large else spec
