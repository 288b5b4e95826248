"""Streams from arrays on disk, which HDF5 and Zarr both are."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.data.importers.episode import Episode, as_text
from tensor2robot.data.importers.notes import note
from tensor2robot.data.limits import DataLimits
from tensor2robot.data.pictures import JPEG_MAGIC, PNG_MAGIC
from tensor2robot.errors import DataError

_READ_BYTES = 2**23
_INSTRUCTION = re.compile(
    r"(.*[/.])?((natural_)?lang(uage)?(_instruction|_raw)?|instruction|prompt|task(_description|_name)?)s?"
)


class Rows(Sequence[Any]):
    """Rows of an array, read some whole chunks at a time. Its slices share the last read."""

    def __init__(self, read: Callable[[int], Any], per_read: int, rows: range) -> None:
        self._read, self._per_read, self._rows = read, per_read, rows

    @classmethod
    def of(cls, array: Any) -> "Rows":
        """`array` has `shape`, `dtype` and `chunks`, and is read by slicing."""
        row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
        row_bytes = row_bytes if array.dtype.kind in "biufSU" else _READ_BYTES // 64
        chunk = array.chunks[0] if array.chunks else 1
        per_read = chunk * max(1, _READ_BYTES // max(1, chunk * row_bytes))

        @functools.lru_cache(1)
        def read(block: int) -> Any:
            if row_bytes > DataLimits().max_record_bytes:
                raise DataError(
                    f"a step of {row_bytes:,} bytes is past DataLimits.max_record_bytes"
                )
            try:
                values = array[block * per_read : (block + 1) * per_read]
            except Exception as error:  # Each codec has errors of its own.
                raise DataError(f"it cannot be read: {error}") from error
            return values.astype(object) if values.dtype.kind == "T" else values

        return cls(read, per_read, range(array.shape[0]))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Rows(self._read, self._per_read, self._rows[index])
        block, row = divmod(self._rows[index], self._per_read)
        return _strip_padding(self._read(block)[row])


def _strip_padding(row: Any) -> Any:
    """Frames of unequal length are stored with zeros after them. No JPEG or PNG ends in one."""
    is_bytes = getattr(row, "dtype", None) == np.uint8 and row.ndim == 1
    if isinstance(row, np.void) or (
        is_bytes and row[:8].tobytes().startswith((JPEG_MAGIC, PNG_MAGIC))
    ):
        return row.tobytes().rstrip(b"\0")
    return row


def is_instruction(key: str) -> bool:
    return bool(_INSTRUCTION.fullmatch(key))


def find_instruction(values: Mapping[str, Any]) -> str:
    """The first text under a key that names an instruction, or "" if there is none."""
    for key in sorted(filter(is_instruction, values)):
        value = values[key]
        value = value[0] if isinstance(value, Rows | list) and len(value) else value
        if np.asarray(value).dtype.kind in "SUO" and np.size(value) and (text := as_text(value)):
            return text
    return ""


def count_steps(streams: Mapping[str, Rows]) -> int:
    """The number of steps: that of the actions, or else of most streams."""
    lengths = [len(rows) for key, rows in streams.items() if key in ("action", "actions")]
    counts = collections.Counter(lengths or sorted(map(len, streams.values()), reverse=True))
    return counts.most_common(1)[0][0] if counts else 0


def cut_to_one_length(streams: Mapping[str, Rows], name: str | None) -> dict[str, Rows]:
    """The streams that have a row for each step, or one more for the state after the last."""
    length, kept = count_steps(streams), {}
    for key, rows in streams.items():
        if len(rows) == length + 1:
            note(f"left out the last row of {key}, which is one more than there are steps", name)
        if len(rows) in (length, length + 1):
            kept[key] = rows[:length]
        else:
            note(f"no {key} (it does not have a row for each step)", name)
    return kept


def split_at(
    streams: Mapping[str, Rows], ends: np.ndarray, name: str
) -> Iterator[tuple[range, Episode]]:
    """Cuts streams that hold one episode after another, and yields each with its rows."""
    if ends.ndim != 1 or ends.dtype.kind not in "iuf" or np.any(ends != np.floor(ends)):
        raise DataError(
            f"{name}episode_ends: expected whole numbers, found {ends.dtype}{list(ends.shape)}"
        )
    bounds = [0, *map(int, ends)]
    if bounds != sorted(bounds):
        raise DataError(f"{name}episode_ends: expected numbers that ascend, found {ends}")
    streams = cut_to_one_length(streams, None)
    length = count_steps(streams)
    if length > bounds[-1]:
        note(f"left out the {length - bounds[-1]:,} rows after {name}episode_ends")
    for number, (start, end) in enumerate(itertools.pairwise(bounds)):
        if end > length:
            note("no data (the arrays end before the episode does)", f"{name}{number}")
            continue
        steps = {key: rows[start:end] for key, rows in streams.items()}
        yield range(start, end), Episode(steps, name=f"{name}{number}")
