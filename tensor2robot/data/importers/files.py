"""Finding a data set's files, and reading the arrays on disk that HDF5 and Zarr both are."""

import collections
import filecmp
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensor2robot.data.framing import is_ignored
from tensor2robot.data.importers.episode import Episode, as_text, note
from tensor2robot.data.pictures import JPEG_MAGIC, PNG_MAGIC
from tensor2robot.data.storage import DataLimits, some
from tensor2robot.errors import DataError

Sources = Path | Sequence[Path]

# What UMI, Diffusion Policy and robosuite call every recording.
_TOOLS_NAMES = ("dataset", "replay_buffer", "demo")


def natural_order(name: object) -> list[Any]:
    """A sort key that puts demo_2 before demo_10."""
    parts = re.split(r"(\d+)", str(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def as_paths(sources: Sources) -> list[Path]:
    return [sources] if isinstance(sources, Path) else list(sources)


def is_hidden(name: str) -> bool:
    """Whether a relative path is hidden, a backup or unfinished, or lies in such a folder."""
    return any(map(is_ignored, name.split("/")))


def walk(path: Path, is_whole: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """Yields the files at every depth that are not hidden, in natural order.

    A folder for which `is_whole` holds is yielded, and not entered.
    """
    if not path.is_dir() or is_whole(path):
        yield path
        return
    for child in sorted(path.iterdir(), key=natural_order):
        is_loop = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
        if not is_loop and not is_ignored(child.name):
            yield from walk(child, is_whole)


def find(
    sources: Sources, is_wanted: Callable[[Path], bool], what: str, companions: tuple[str, ...] = ()
) -> dict[Path, str]:
    """Returns the wanted files or folders under the sources, each with a short name.

    Other files are noted, unless their names end in one of `companions`. Of files in one folder
    that have the same bytes, only the first is returned.

    Raises:
      DataError: If a source has none.
    """
    found: dict[Path, tuple[Path, str]] = {}
    paths = as_paths(sources)
    for source in paths:
        if not source.exists():
            raise DataError(f"{source}: expected {what}, found no such path")
        every = {path: is_wanted(path) for path in walk(source, is_wanted)}
        wanted = [path for path in every if every[path]]
        names = [path.name for path in every if not every[path]]
        if not wanted:
            raise DataError(f"{source}: expected {what}, found {some(names, str) or 'no files'}")
        if names := [name for name in names if not name.endswith(companions)]:
            note(f"left out files of other kinds: {some(names, str)}")
        for path in wanted:
            name = path if len(paths) > 1 else path.relative_to(source)
            if path.resolve() in found:
                note(f"read {path} once, though it is named twice")
            found.setdefault(path.resolve(), (path, name.as_posix() if name.name else path.name))
    names_by_path = dict(found.values())
    return {path: names_by_path[path] for path in _drop_copies(names_by_path)}


def _drop_copies(paths: Iterable[Path]) -> list[Path]:
    kept: dict[object, list[Path]] = {}
    for path in sorted(paths, key=lambda path: (len(path.name), natural_order(path))):
        alike = kept.setdefault((path.parent, path.stat().st_size) if path.is_file() else path, [])
        if first := next((p for p in alike if filecmp.cmp(p, path, shallow=False)), None):
            note(f"left out {path} (a copy of {first.name})")
        else:
            alike.append(path)
    return sorted((path for alike in kept.values() for path in alike), key=natural_order)


def name_tasks(paths: Iterable[Path]) -> dict[Path, str]:
    """Names a task for each file or store, with its folders where its own name does not tell."""
    parts = {}
    for path in paths:
        *folders, name = Path(os.path.abspath(path)).parts
        stem = re.sub(r"(\.(zarr|zip|hdf5?|h5))+$", "", name, flags=re.IGNORECASE)
        parts[path] = tuple(folders if stem in _TOOLS_NAMES else [*folders, stem])
    names = {}
    for path, own in parts.items():
        others, depth = set(parts.values()) - {own}, 1
        while others := {other for other in others if other[-depth:] == own[-depth:]}:
            depth += 1
        names[path] = "/".join(own[-depth:])
    return names


def note_holes(names: Iterable[str]) -> None:
    """Notes the numbers that a series such as episode_0, episode_1, episode_3 skips."""
    series: dict[tuple[str, str], set[int]] = {}
    for name in names:
        if match := re.fullmatch(r"(.*?)(\d{1,5})(\.\w+)?", name):
            series.setdefault((match[1], match[3] or ""), set()).add(int(match[2]))
    for (start, end), numbers in series.items():
        holes = [n for n in range(min(numbers), max(numbers)) if n not in numbers]
        if 0 < len(holes) <= len(numbers):  # With more holes than that, these are not counts.
            note(f"the numbering skips {some([f'{start}{n}{end}' for n in holes], str)}")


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
