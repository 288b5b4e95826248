"""How one stream is stored: chosen from its first values, and then held to."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.data import encoding, pictures
from tensor2robot.data.importers import frames
from tensor2robot.data.importers.episode import Stream, own, value_of
from tensor2robot.data.storage import FLOATS, STRINGS, is_image
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.specs.array_spec import ArraySpec, to_array

_BLOCK_BYTES = 2**20
_MAX_LISTED = 2**15  # Numbers in one step. More are smaller and far quicker to read as bytes.
_SAMPLED_FRAMES = 4


@dataclasses.dataclass(frozen=True)
class Settings:
    """The user's choices of what may be lost. See `import_episodes`."""

    sides: tuple[int, int] | None = None
    image_format: str = "jpeg"
    jpeg_quality: int = 95
    exact_floats: bool = False


@dataclasses.dataclass
class StreamEncoder:
    """Encodes one key's values, in every episode.

    Attributes:
      spec: Of one step. Its name is the key.
      is_given: Whether the importer chose the spec, so that nothing is converted to fit it.
      white: 1 or 255, for a camera whose frames come as floats.
      changes: What was done to the values, each with the most that it moved one.
    """

    spec: ArraySpec
    settings: Settings
    is_given: bool = False
    white: int | None = None
    changes: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def choose(cls, key: str, first: Any, stream: Stream, settings: Settings) -> "StreamEncoder":
        """Returns the encoder for a stream that begins with `first`."""
        values = [first]
        spec = encoding.infer_spec(key, first)
        if isinstance(first, bytes) and is_image(spec):
            if not settings.sides or spec.dtype != np.uint8:
                return cls(spec, settings)
            first = frames.decode(first)
        array = to_array(first)
        is_frame = frames.has_picture_shape(array.shape) and array.dtype.kind in "fiu"
        if isinstance(stream, Sequence | np.ndarray) and not is_image(spec):
            count = min(
                len(stream), _SAMPLED_FRAMES if is_frame else _BLOCK_BYTES // max(1, array.nbytes)
            )
            values += [
                value_of(stream[i]) for i in np.linspace(0, len(stream) - 1, count, dtype=int)
            ]
        is_pixels = array.dtype in (np.uint8, np.uint16)
        may_convert = is_frame and not is_pixels and not settings.exact_floats
        white = frames.white_level(key, map(np.asarray, values)) if may_convert else None
        if not white and not (is_frame and is_pixels):
            return cls(_spec_of_numbers(key, values, settings), settings)
        shape, dtype = (
            frames.channels_last(array).shape,
            np.dtype(np.uint8) if white else array.dtype,
        )
        if dtype == np.uint8 and settings.sides:
            shape = (*settings.sides, shape[2])
        is_photo = dtype == np.uint8 and shape[2] == 3 and not frames.is_measured(key)
        spec = ArraySpec(
            shape, dtype, key, data_format=settings.image_format if is_photo else "png"
        )
        return cls(spec, settings, white=white)

    def to_json(self) -> dict[str, Any]:
        fields = {"is_given": self.is_given, "white": self.white, "changes": self.changes}
        return {"spec": self.spec.to_json(), **fields}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], settings: Settings) -> "StreamEncoder":
        return cls(**{**fields, "spec": ArraySpec.of(fields["spec"]), "settings": settings})

    def blocks(self, stream: Stream) -> Iterator[Any]:
        """Cuts a stream into runs of steps that are worth a thread's while and cheap to hold."""
        step_bytes = self.spec.dtype.itemsize * math.prod(size or 1 for size in self.spec.shape)
        # A frame that is to be resized may be far larger than its spec.
        most = 4 if self.settings.sides and is_image(self.spec) else _BLOCK_BYTES
        count = min(most, max(1, _BLOCK_BYTES // step_bytes))
        if isinstance(stream, np.ndarray):
            return (stream[start : start + count] for start in range(0, len(stream), count))
        steps = map(own, stream)
        return iter(lambda: list(itertools.islice(steps, count)), [])

    def encode(self, block: Any) -> tuple[int, bytes, dict[str, float]]:
        """Returns the number of steps, their feature list, and what `changes` should learn.

        Raises:
          DataError: If a value cannot be read, or does not fit the spec.
          ConfigError: If only other settings can store it.
        """
        key, changes = str(self.spec.name), dict[str, float]()
        values = block if isinstance(block, np.ndarray) else [value_of(step) for step in block]
        if is_image(self.spec) and not self.is_given:
            values = [self._frame(value, changes) for value in values]
        try:
            arrays = encoding.to_arrays({key: self.spec}, {key: values}, is_block=True)
        except DataError as error:
            raise DataError(str(error).split(f"{key}: ", 1)[-1]) from error
        array = arrays[key]
        if array.dtype != STRINGS and self.spec.data_format == "jpeg":
            quality = self.settings.jpeg_quality
            changes[f"JPEG of quality {quality} (--image_format png loses nothing)"] = 0
        if self.spec.dtype == FLOATS and array.dtype != FLOATS and (moved := _rounding(array)):
            changes["narrowed to float32 (--exact_floats keeps them)"] = moved
        steps = encoding.to_feature_list(self.spec, array, self.settings.jpeg_quality)
        return len(array), steps, changes

    def _frame(self, value: Any, changes: dict[str, float]) -> Any:
        key, sides = str(self.spec.name), self.settings.sides
        sides = sides if self.spec.dtype == np.uint8 else None
        if isinstance(value, bytes):
            if (info := pictures.peek_image(value)) is None:
                raise DataError("expected a JPEG or a PNG at every step, found other bytes")
            if not sides:
                self._check_size(info.shape)
                return value
            value = frames.decode(value)
        if frames.is_channels_first(np.shape(value)):
            changes["channels moved last"] = 0
        frame = frames.channels_last(np.asarray(value))
        if self.white and frame.dtype != np.uint8:
            levels = frame * np.float32(255 / self.white)
            if not -0.5 < levels.min() <= levels.max() < 255.5:
                raise ConfigError(
                    f"{key}: expected a picture from 0 to {self.white}, as in the first episode; "
                    f"found {frame.min()} to {frame.max()}. --exact_floats keeps such values."
                )
            frame = np.rint(levels).astype(np.uint8)
            change = f"0 to {self.white} stored as 8-bit pixels (--exact_floats keeps the numbers)"
            moved = round(float(np.abs(levels - frame).max()), 3) * self.white / 255
            changes[change] = max(moved, changes.get(change, 0))
        if sides and frame.dtype == np.uint8:
            changes[f"resized to {sides[0]}×{sides[1]}"] = 0
            frame = frames.resize(frame, sides, is_smooth=not frames.is_measured(key))
        self._check_size(frame.shape)
        return frame

    def _check_size(self, shape: tuple[int, ...]) -> None:
        if shape[:2] != self.spec.shape[:2] and self.spec.dtype == np.uint8:
            raise ConfigError(
                f"{self.spec.name}: expected {self.spec.shape} as in earlier frames, found "
                f"{shape}. For cameras, give --size."
            )
        if shape[2:] == (3,):  # Grey pictures read as colour, and lose nothing by it.
            self.spec = self.spec.replace(shape=(*self.spec.shape[:2], 3))


def _spec_of_numbers(key: str, values: list[Any], settings: Settings) -> ArraySpec:
    try:
        array = to_array(values)
    except ValueError as error:
        raise DataError(str(error)) from error
    if array.dtype.kind not in "biufO" or not array.size:
        raise DataError(f"expected numbers or text, found {array.dtype}{list(array.shape[1:])}")
    spec = ArraySpec(array.shape[1:], array.dtype, key)
    if array.dtype.kind == "f":
        is_wide = array.dtype.itemsize > FLOATS.itemsize
        if is_wide and (settings.exact_floats or _rounding(array) > encoding.MAX_ROUNDING):
            spec = spec.replace(dtype=np.float64, data_format="raw")
        else:
            spec = spec.replace(dtype=FLOATS)
    is_large = array[0, ...].size > _MAX_LISTED and array.dtype != STRINGS
    return spec.replace(data_format="zlib") if is_large else spec


def _rounding(array: np.ndarray) -> float:
    """The most that float32 moves one of the values."""
    finite = array[np.isfinite(array)].astype(np.float64)
    with np.errstate(over="ignore"):
        return float(np.abs(finite.astype(FLOATS) - finite).max(initial=0))
