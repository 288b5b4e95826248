"""What `t2r inspect` learns from values, whether they come from records or from an importer."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensor2robot.data.duplicates import fold_name
from tensor2robot.data.importers.episode import is_action
from tensor2robot.data.pictures import peek_image
from tensor2robot.data.storage import Specs, some
from tensor2robot.specs.array_spec import dtype_name
from tensor2robot.specs.description import Description

FORMAT_VERSION = 1
_MAX_PLACES, _MAX_KINDS, _MAX_COLUMNS = 3, 200, 128
_MIN_STEPS, _JUMP = 8, 10  # A jump is this many times a column's usual large move.

# A key, its number of steps if it has steps, and an array, a list of strings, or None if unread.
Values = tuple[str, int | None, Any]


@dataclasses.dataclass
class _Range:
    """The least and the most of all of a key's finite values, and of each column's."""

    low: float | None = None
    high: float | None = None
    non_finite: int = 0
    columns: tuple[np.ndarray, np.ndarray] | None = None

    def add(self, values: np.ndarray) -> bool:
        """Returns whether all were finite."""
        finite = values[np.isfinite(values)]
        self.non_finite += values.size - finite.size
        if finite.size:
            low, high = finite.min().item(), finite.max().item()
            self.low = low if self.low is None else min(self.low, low)
            self.high = high if self.high is None else max(self.high, high)
        return finite.size == values.size

    def add_columns(self, steps: np.ndarray) -> None:
        if self.columns is not None and self.columns[0].shape == steps.shape[1:]:
            steps = np.vstack([steps, *self.columns])
        self.columns = steps.min(0), steps.max(0)


class Findings:
    """Counts and ranges; problems, which fail a check; and warnings, which deserve a look."""

    def __init__(self) -> None:
        self._ranges: dict[str, _Range] = collections.defaultdict(_Range)
        self._problems: dict[tuple[str, str], dict[str, Any]] = {}
        self._warnings: dict[tuple[str, str], dict[str, Any]] = {}
        self._lengths: collections.Counter[int] = collections.Counter()
        self._tasks: collections.Counter[str] = collections.Counter()
        self._counts: collections.Counter[str] = collections.Counter()
        self.count = 0

    def problem(self, kind: str, message: str, place: str | None = None) -> None:
        _tally(self._problems, kind, message, place)

    def warning(self, kind: str, message: str, place: str | None = None) -> None:
        _tally(self._warnings, kind, message, place)

    def has_errors(self) -> bool:
        return any(kind in ("damage", "mismatch") for kind, _ in self._problems)

    def _add_values(self, key: str, values: Any, length: int | None, place: str) -> None:
        if not isinstance(values, np.ndarray):
            if (length or 0) >= _MIN_STEPS and len(set(values)) == 1 and peek_image(values[0]):
                self.warning("constant", f"{key!r} shows one picture for a whole episode", place)
            return
        if not self._ranges[key].add(values):
            self.problem("non_finite", f"{key!r} has NaN or infinite values", place)
        is_signal = values.dtype.kind == "f" or is_action(key)
        if (
            is_signal
            and length
            and not values.size % length
            and 0 < values.size <= length * _MAX_COLUMNS
        ):
            steps = values.reshape(length, -1).astype(float)
            self._ranges[key].add_columns(steps)
            if length >= _MIN_STEPS and (jump := _find_largest_jump(steps)):
                step, column, before, after = jump
                is_wrap = abs(abs(after - before) - 2 * np.pi) < 0.3
                what = "jumps by 2π, as an angle that wraps does" if is_wrap else "jumps"
                where = f"{place}, step {step}, column {column}: {before:.4g} to {after:.4g}"
                self.warning("jump", f"{key!r} {what}", where)

    def add(self, task: str | None, streams: Iterable[Values], place: str) -> None:
        """Takes in one record or episode."""
        lengths = {}
        for key, length, values in streams:
            if length is not None:
                lengths[key] = length
            if values is None or len(values):
                self._counts[key] += 1
            if values is not None:
                self._add_values(key, values, length, place)
        self.count += 1
        if task is not None:
            self._tasks[task] += 1
        if not lengths:
            return
        usual = collections.Counter(sorted(lengths.values())[::-1]).most_common(1)[0][0]
        self._lengths[usual] += 1
        for key, length in sorted(lengths.items()):
            if length != usual:
                message = f"{key!r} has another number of steps than the other streams"
                self.problem("unequal_streams", message, f"{place} ({length}, not {usual})")

    def check_tasks(self, least: int | None, noun: str) -> None:
        for task, count in sorted(self._tasks.items()):
            if count < (least or 0):
                self.problem("small_task", f"task {task!r}: expected {least} {noun}, found {count}")
        spellings = collections.defaultdict(list)
        for task in self._tasks:
            spellings[fold_name(task)].append(task)
        if alike := [names for names in spellings.values() if len(names) > 1]:
            self.warning("duplicate", f"tasks differ only in letter case or spaces: {some(alike)}")

    def report(self, specs: Specs, description: Description) -> dict[str, Any]:
        """The part of the report that every source of data has."""
        steps = sum(length * count for length, count in self._lengths.items())
        keys, columns = {}, description.columns
        for key, spec in specs.items():
            span = self._ranges[spec.name or key]
            keys[key] = {
                "dtype": dtype_name(spec.dtype),
                "shape": list(spec.shape),
                "data_format": spec.data_format,
                "per_step": spec.is_sequence,
                "columns": columns.get(key),
                "min": span.low,
                "max": span.high,
                "non_finite": span.non_finite,
                "records": self._counts[spec.name or key],
                "image_sizes": [],
            }
            if span.columns is not None and steps > 1:
                self._warn_if_constant(key, span.columns[0] == span.columns[1], columns.get(key))
        return {
            "format_version": FORMAT_VERSION,
            "records": self.count,
            "steps": steps if self._lengths else None,
            "episode_lengths": [min(self._lengths), max(self._lengths)] if self._lengths else None,
            "tasks": dict(sorted(self._tasks.items())),
            "fps": description.fps,
            "description": description.to_json(),
            "keys": keys,
            "specs": {key: spec.replace(name=None).to_json() for key, spec in specs.items()},
            "warnings": list(self._warnings.values()),
            "problems": list(self._problems.values()),
        }

    def _warn_if_constant(
        self, key: str, is_constant: np.ndarray, names: Sequence[str] | None
    ) -> None:
        columns = np.flatnonzero(is_constant).tolist()
        if still := [names[i] if names and i < len(names) else str(i) for i in columns]:
            where = f" in {'columns' if len(still) > 1 else 'column'} {', '.join(still)}"
            self.warning("constant", f"{key!r} never changes{'' if is_constant.all() else where}")


def _tally(found: dict[tuple[str, str], Any], kind: str, message: str, place: str | None) -> None:
    if (kind, message) not in found and len(found) >= _MAX_KINDS:
        message = "more of this kind"
    empty = {"kind": kind, "message": message, "count": 0, "places": []}
    entry = found.setdefault((kind, message), empty)
    entry["count"] += 1
    if place and len(entry["places"]) < _MAX_PLACES:
        entry["places"].append(place)


def _find_largest_jump(steps: np.ndarray) -> tuple[int, int, float, float] | None:
    """Returns the step, the column, and the values before and after, if any column jumps.

    A column that only ever switches, as a gripper's does, has switching as its usual move.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        moves = np.nan_to_num(np.abs(np.diff(steps, axis=0)), posinf=0)
        span = np.ptp(np.nan_to_num(steps, posinf=0, neginf=0), axis=0)
    ranked, moving = np.sort(moves, axis=0), np.count_nonzero(moves, axis=0)
    # A spike is two large moves, out and back, so at least two are set aside.
    usual = ranked[len(moves) - 1 - np.maximum(moving // 10, 2), np.arange(moves.shape[1])]
    is_jump = (moving >= _MIN_STEPS - 1) & (ranked[-1] > np.maximum(_JUMP * usual, span / 2) + 1e-6)
    if not is_jump.any():
        return None
    column = int(np.argmax(ranked[-1] * is_jump))
    step = int(moves[:, column].argmax())
    return step + 1, column, steps[step, column], steps[step + 1, column]
