"""What a robot's numbers mean. It travels from the recording, through training, to the robot."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, DataError, check_choice

Columns = Sequence[float] | np.ndarray
QUATERNIONS = ("quaternion_xyzw", "quaternion_wxyz")
_BY_COLUMN = ("vector", "angle", "binary")
KINDS = (*_BY_COLUMN, "rotation_vector", *QUATERNIONS)
# Clocks drift and drop frames. Rates further apart than this are different rates.
_RATE_TOLERANCE = 0.1


@dataclasses.dataclass(frozen=True)
class Part:
    """What a run of a vector's columns means.

    Args:
      size: How many columns it has.
      kind: "vector", "angle" (it wraps), "binary" (a gripper that is open or closed),
        "rotation_vector", "quaternion_xyzw" or "quaternion_wxyz".
      unit: Such as "m". An angle is in "rad" unless this is "deg". None: unknown.
      control: For an action, whether it is a "target" or a "change". None: unknown.
      observation: The key of the observation that it is a target for, or a change of.
      start: Its first column in that observation.
    """

    size: int
    kind: str = "vector"
    unit: str | None = None
    control: str | None = None
    observation: str | None = None
    start: int = 0

    def __post_init__(self) -> None:
        check_choice("A part's kind", self.kind, KINDS)
        check_choice("A part's control", self.control, ("target", "change", None))
        wanted = 4 if self.kind in QUATERNIONS else 3 if self.kind == "rotation_vector" else None
        if not isinstance(self.size, int) or self.size < 1 or wanted not in (None, self.size):
            raise ConfigError(
                f"A part of kind {self.kind!r}: expected a size of {wanted or '1 or more'}, found "
                f"{self.size!r}"
            )

    @property
    def turn(self) -> float:
        """One whole turn, in the part's unit."""
        return 360.0 if self.unit == "deg" else 2 * math.pi


def slice_parts(parts: Sequence[Part]) -> Iterator[tuple[Part, slice]]:
    """Yields each part with its columns."""
    start = 0
    for part in parts:
        yield part, slice(start, start + part.size)
        start += part.size


def change_columns(parts: Sequence[Part], first: int, size: int, /, **changes: Any) -> list[Part]:
    """Makes `size` columns one part, which is like the first of them but for `changes`."""

    def cut(start: int, stop: float) -> Iterator[Part]:
        for part, columns in slice_parts(parts):
            skipped = max(start - columns.start, 0)
            count = int(min(stop, columns.stop)) - columns.start - skipped
            if count > 0:
                kind = part.kind if count == part.size or part.kind in _BY_COLUMN else "vector"
                start_there = part.start + skipped if part.observation else 0
                yield dataclasses.replace(part, size=count, kind=kind, start=start_there)

    changed = dataclasses.replace(next(cut(first, first + size)), size=size, **changes)
    return [*cut(0, first), changed, *cut(first + size, math.inf)]


@dataclasses.dataclass(frozen=True)
class Camera:
    """How a camera's own frames became the stored pictures.

    Args:
      size: The (height, width) of its own frames.
      turn: By how many degrees they were turned anticlockwise, before resizing.
      resize: "stretch"; "pad", which keeps proportions and adds black bars as openpi's clients do;
        or "nearest", which stretches and makes no new value, for depth and class numbers.
    """

    size: tuple[int, int]
    turn: int = 0
    resize: str = "stretch"

    def __post_init__(self) -> None:
        height, width = self.size
        object.__setattr__(self, "size", (int(height), int(width)))
        check_choice("A camera's turn", self.turn, (0, 90, 180, 270))
        check_choice("A camera's resize", self.resize, ("stretch", "pad", "nearest"))

    def prepare(self, frames: np.ndarray, size: Sequence[int]) -> np.ndarray:
        """Turns and resizes [..., height, width, channels], for importers and predictors."""
        frames = np.rot90(frames, self.turn // 90, (-3, -2))
        if frames.shape[-3:-1] == tuple(size):
            return frames
        result = np.zeros((*frames.shape[:-3], *size, frames.shape[-1]), frames.dtype)
        for index in np.ndindex(frames.shape[:-3]):
            top, left, height, width = self.content_box(size)
            resized = self._resize(frames[index], height, width)
            result[index][top : top + height, left : left + width] = resized
        return result

    def content_box(self, size: Sequence[int]) -> tuple[int, int, int, int]:
        """The (top, left, height, width) that a frame fills in a picture of `size`."""
        if self.resize != "pad":
            return 0, 0, size[0], size[1]
        own = self.size[::-1] if self.turn % 180 else self.size
        ratio = max(own[0] / size[0], own[1] / size[1])
        height, width = (max(1, int(side / ratio)) for side in own)
        return (size[0] - height) // 2, (size[1] - width) // 2, height, width

    def _resize(self, frame: np.ndarray, height: int, width: int) -> np.ndarray:
        if self.resize == "nearest" or frame.dtype != np.uint8:
            rows = (2 * np.arange(height) + 1) * frame.shape[0] // (2 * height)
            columns = (2 * np.arange(width) + 1) * frame.shape[1] // (2 * width)
            return frame[rows[:, None], columns]
        from PIL import Image  # A policy with no camera needs NumPy alone.

        image = Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame)
        method = Image.Resampling.BILINEAR if self.resize == "pad" else Image.Resampling.LANCZOS
        gap = None if self.resize == "pad" else 2.0  # Far quicker, and hardly different.
        return np.atleast_3d(np.asarray(image.resize((width, height), method, reducing_gap=gap)))


@dataclasses.dataclass(frozen=True)
class Range:
    """What a vector did in some data. Each field has one number for each column.

    Args:
      low: The least values.
      high: The greatest values.
      middle: Angles and rotations are spelled as near to this as they can be, in `low` and `high`
        and whenever a model sees them. So a wrap lies where the data never went.
      step: For a target, how far it ever was from the present pose. None: unknown.
    """

    low: Columns
    high: Columns
    middle: Columns
    step: Columns | None = None

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            vars(self)[name] = None if values is None else tuple(map(float, values))


@dataclasses.dataclass(frozen=True)
class Description:
    """What a robot's streams mean, by record key. Whatever is absent is unknown.

    >>> arm = Description(
    ...     fps=30,
    ...     columns={"joints": ["pan", "elbow"], "action": ["pan", "elbow"]},
    ...     parts={"action": [{"size": 2, "control": "target", "observation": "joints"}]},
    ... )
    >>> Description(columns={"joints": ["elbow", "pan"]}).column_orders(arm, "demos")
    {'joints': [1, 0]}

    Args:
      fps: Steps a second.
      columns: For a vector, the name of each column.
      parts: For a vector, the `Part`s that cover its columns, or dicts of their fields.
      cameras: For pictures, the `Camera` that made them, or a dict of its fields.
      ranges: For a vector, its `Range`. Training and adapting measure these.
    """

    fps: float | None = None
    columns: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    parts: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    cameras: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    ranges: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            if self.fps is not None and not 0 < self.fps < math.inf:
                raise ValueError(f"fps must be above 0, not {self.fps}")
            columns = {key: tuple(map(str, names)) for key, names in self.columns.items()}
            parts = {key: tuple(_make(Part, p) for p in ps) for key, ps in self.parts.items()}
            cameras = {key: _make(Camera, given) for key, given in self.cameras.items()}
            ranges = {key: _make(Range, given) for key, given in self.ranges.items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise ConfigError(f"Expected a description of a robot's streams: {error}") from error
        vars(self).update(columns=columns, parts=parts, cameras=cameras, ranges=ranges)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any] | None) -> "Description":
        """Reads what `to_json` wrote, from among other fields."""
        known = [field.name for field in dataclasses.fields(cls)]
        return cls(**{k: v for k, v in (fields or {}).items() if k in known and v})

    def to_json(self) -> dict[str, Any]:
        """The fields that are known."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value}

    def select(self, keys: Mapping[str, str]) -> "Description":
        """Keeps the streams that `keys` has, each under the new key that it gives."""

        def pick(streams: Mapping[str, Any]) -> dict[str, Any]:
            return {new: streams[old] for old, new in keys.items() if old in streams}

        parts = {
            key: [dataclasses.replace(p, observation=keys.get(p.observation)) for p in given]
            for key, given in pick(self.parts).items()
        }
        return Description(
            self.fps, pick(self.columns), parts, pick(self.cameras), pick(self.ranges)
        )

    def fill(self, other: "Description") -> "Description":
        """Takes from `other` what this one does not know."""
        return Description(
            self.fps or other.fps,
            {**other.columns, **self.columns},
            {**other.parts, **self.parts},
            {**other.cameras, **self.cameras},
            {**other.ranges, **self.ranges},
        )

    def column_orders(self, expected: "Description", where: str) -> dict[str, list[int]]:
        """Checks that this data can be used as `expected`'s, and says how to reorder it.

        Returns:
          For each vector whose columns are in another order, the indices that put them in the
          expected one: `values[..., order]`.

        Raises:
          DataError: If the two disagree in any way that reordering does not mend.
        """

        def refuse(what: str, wanted: Any, found: Any, fix: str) -> DataError:
            return DataError(f"{where}: expected {what} {wanted}, found {found}. {fix}")

        if self.fps and expected.fps and abs(self.fps / expected.fps - 1) > _RATE_TOLERANCE:
            fix = "An action means another motion at another rate. Record or import at one rate."
            raise refuse("a rate of", f"{expected.fps:g} steps a second", f"{self.fps:g}", fix)
        orders = {}
        for key in self.columns.keys() & expected.columns.keys():
            names, wanted = self.columns[key], expected.columns[key]
            if names == wanted:
                continue
            if sorted(names) != sorted(wanted) or len(set(names)) < len(names):
                fix = "Use one robot's data, or give its columns the same names."
                raise refuse(f"{key!r} to have the columns", list(wanted), list(names), fix)
            orders[key] = [names.index(name) for name in wanted]
        for key in self.parts.keys() & expected.parts.keys():
            found, meant = _column_meanings(self.parts[key]), _column_meanings(expected.parts[key])
            found = [found[index] for index in orders.get(key, range(len(found)))]
            for column, pair in enumerate(zip(meant, found, strict=False)):
                if any(a and b and a != b for a, b in zip(*pair, strict=True)):
                    first, second = (" ".join(filter(None, meaning)) for meaning in pair)
                    raise refuse(f"column {column} of {key!r} to be", first, second, "Convert one.")
        for key in self.cameras.keys() & expected.cameras.keys():
            ours, theirs = self.cameras[key], expected.cameras[key]
            if (ours.turn, ours.resize == "pad") != (theirs.turn, theirs.resize == "pad"):
                fix = "Import both with the same flags."
                raise refuse(f"the pictures of {key!r} to come from", theirs, ours, fix)
        return orders


def _make(cls: type, given: Any) -> Any:
    return given if isinstance(given, cls) else cls(**given)


def _column_meanings(parts: Sequence[Part]) -> list[tuple[str | None, ...]]:
    """Each column's kind, unit and control, where they are known."""
    return [
        (None if part.kind == "vector" else part.kind, part.unit, part.control)
        for part in parts
        for _ in range(part.size)
    ]
