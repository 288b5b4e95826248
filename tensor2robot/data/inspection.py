"""One pass over a data set that says what it holds and what is wrong with it."""

import collections
import dataclasses
import itertools
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from tensor2robot.data import rlds
from tensor2robot.data.framing import verified_records
from tensor2robot.data.messages import NOT_AN_EXAMPLE, entries_of, features_of, to_message
from tensor2robot.data.reader import RecordReader, create_reader
from tensor2robot.data.schema import TASK, Schema, present_specs
from tensor2robot.data.sources import Patterns, find_record_files
from tensor2robot.data.storage import Specs, is_raw, join_specs, known_size, list_shape
from tensor2robot.data.surveys import KeySurvey, survey
from tensor2robot.errors import DataError, did_you_mean
from tensor2robot.specs.array_spec import ArraySpec, dtype_name

FORMAT_VERSION = 1
_MAX_PLACES, _MAX_PROBLEMS = 3, 200


@dataclasses.dataclass
class _Range:
    low: float | None = None
    high: float | None = None
    non_finite: int = 0

    def add(self, values: np.ndarray) -> bool:
        """Returns whether all were finite."""
        finite = values[np.isfinite(values)]
        self.non_finite += values.size - finite.size
        if finite.size:
            low, high = finite.min().item(), finite.max().item()
            self.low = low if self.low is None else min(self.low, low)
            self.high = high if self.high is None else max(self.high, high)
        return finite.size == values.size


def inspect_dataset(
    path: Patterns,
    model: Any = None,
    task_key: str | None = TASK,
    min_episodes: int | None = None,
    max_records: int | None = None,
) -> dict[str, Any]:
    """Returns JSON data that describes a data set. Its `problems` each have a `kind`.

    Args:
      path: As for `read_dataset`.
      model: Every record is checked against its in-specs.
      task_key: The key whose value names a record's task. None: each file is a task.
      min_episodes: Tasks with fewer records are listed.
      max_records: Stops early.
    """
    schema = Schema(find_record_files(path))
    reader = _model_reader(schema, model) if model is not None else None
    if task_key == TASK:
        task_key = schema.task_key or TASK
    elif task_key is not None and not schema.has(task_key):
        known = list(schema.specs)
        raise DataError(
            f"No key {task_key!r} names tasks in {known}.{did_you_mean(task_key, known)}"
        )
    scan = _Scan(schema, reader, task_key)
    records = itertools.islice(scan.records(), max_records)
    for file_path, number, record in tqdm(records, "Reading", unit="record", delay=2, disable=None):
        scan.add(file_path, number, record)
    is_complete = max_records is None or scan.count < max_records
    # Only decoding finds an image that is damaged after its header.
    if reader and is_complete and not scan.has_errors() and (fault := reader.first_fault()):
        scan.problem("mismatch", str(fault))
    for task, count in sorted(scan.tasks.items()) if is_complete else []:
        if count < (min_episodes or 0):
            noun = "episodes" if schema.is_episodic else "records"
            scan.problem(
                "small_task", f"task {task!r}: expected {min_episodes} {noun}, found {count}"
            )
    return {"format_version": FORMAT_VERSION, "complete": is_complete, **scan.report()}


def _model_reader(schema: Schema, model: Any) -> RecordReader:
    def specs_of(preprocessor: Any) -> Specs:
        return join_specs(
            preprocessor.get_in_feature_specification("train"),
            preprocessor.get_in_label_specification("train"),
        )

    preprocessor = model.preprocessor
    holds_tasks = any(key.startswith("condition") for key in schema.specs)
    if not holds_tasks:  # A meta model's tasks are then drawn from ordinary samples.
        preprocessor = getattr(model, "sample_preprocessor", preprocessor)
    specs = present_specs(specs_of(preprocessor), [schema])
    return create_reader(schema, specs, model.episode_window)


class _Scan:
    def __init__(self, schema: Schema, reader: RecordReader | None, task_key: str | None) -> None:
        self._schema, self._reader = schema, reader
        declared = schema.find_declared(task_key) if task_key else None
        self._task_key = declared.name if declared else task_key
        self._surveys: dict[str, KeySurvey] = {}
        self._ranges: dict[str, _Range] = collections.defaultdict(_Range)
        self._problems: dict[tuple[str, str], dict[str, Any]] = {}
        self._lengths: collections.Counter[int] = collections.Counter()
        self.tasks: collections.Counter[str] = collections.Counter()
        self.count = 0

    def problem(self, kind: str, message: str, place: str | None = None) -> None:
        if (kind, message) not in self._problems and len(self._problems) >= _MAX_PROBLEMS:
            message = "more of this kind"
        empty = {"kind": kind, "message": message, "count": 0, "places": []}
        entry = self._problems.setdefault((kind, message), empty)
        entry["count"] += 1
        entry["places"] += [place] if place and len(entry["places"]) < _MAX_PLACES else []

    def has_errors(self) -> bool:
        return any(kind in ("damage", "mismatch") for kind, _ in self._problems)

    def records(self) -> Iterator[tuple[str, int, bytes]]:
        for file in self._schema.files:
            try:
                for number, record in enumerate(verified_records(file)):
                    yield file.path, number, record
            except DataError as error:
                self.problem("damage", str(error))

    def add(self, path: str, number: int, record: bytes) -> None:
        place, message = f"{path}, record {number}", to_message(record)
        if message is None:
            return self.problem("damage", NOT_AN_EXAMPLE, place)
        self.count += 1
        survey(self._surveys, message)
        lengths, task = {}, os.path.basename(path) if self._task_key is None else None
        for key, in_lists, features in features_of(message):
            declared = self._schema.find_declared(key)
            values = [value for feature in features for value in entries_of(feature)[1]]
            if in_lists:
                lengths[key] = len(features)
            elif declared and declared.is_sequence:
                lengths[key] = len(values) // max(1, known_size(list_shape(declared)))
            numbers = _numbers(values, declared)
            if numbers is not None and not self._ranges[key].add(numbers):
                self.problem("non_finite", f"{key!r} has NaN or infinite values", place)
            if key == self._task_key and values:
                first = values[: len(values) // max(1, lengths.get(key, 1))]
                task = ",".join(_text(value) for value in first)
        if task is not None:
            self.tasks[task] += 1
        if lengths:
            self._add_lengths(lengths, place)
        for line in self._reader.mismatches(message) if self._reader else []:
            self.problem("mismatch", line, place)

    def _add_lengths(self, lengths: dict[str, int], place: str) -> None:
        usual = collections.Counter(sorted(lengths.values())[::-1]).most_common(1)[0][0]
        self._lengths[usual] += 1
        for key, length in sorted(lengths.items()):
            if length != usual:
                message = f"{key!r} has another number of steps than the other streams"
                self.problem("unequal_streams", message, f"{place} ({length}, not {usual})")

    def report(self) -> dict[str, Any]:
        schema, files = self._schema, self._schema.files
        inferred = {k: s.to_spec(k, self.count) for k, s in sorted(self._surveys.items())}
        specs = schema.declared or {key: spec for key, spec in inferred.items() if spec}
        keys = {key: self._describe(spec) for key, spec in specs.items()}
        names = {spec.name for spec in specs.values()}
        steps = sum(length * count for length, count in self._lengths.items())
        kind = "SequenceExample" if schema.is_episodic else "Example"
        return {
            "format": "RLDS" if schema.flat_steps else kind,
            "files": [file.path for file in files],
            "compression": sorted({file.compression or "none" for file in files}),
            "bytes": sum(file.size for file in files),
            "splits": list(rlds.find_splits(os.path.dirname(files[0].path) or ".")),
            "records": self.count,
            "steps": steps if self._lengths else None,
            "episode_lengths": [min(self._lengths), max(self._lengths)] if self._lengths else None,
            "tasks": dict(sorted(self.tasks.items())),
            "keys": keys,
            "unreadable_keys": [key for key in inferred if key not in names],
            "specs": {k: spec.replace(name=None).to_json() for k, spec in specs.items()},
            "problems": list(self._problems.values()),
        }

    def _describe(self, spec: ArraySpec) -> dict[str, Any]:
        found, span = self._surveys.get(spec.name), self._ranges[spec.name]
        images = {image for image in found.images if image} if found else set()
        return {
            "dtype": dtype_name(spec.dtype),
            "shape": list(spec.shape),
            "data_format": spec.data_format,
            "per_step": spec.is_sequence,
            "records": found.filled if found else 0,
            "min": span.low,
            "max": span.high,
            "non_finite": span.non_finite,
            "image_sizes": sorted(map(list, {image.shape[:2] for image in images})),
        }


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _numbers(values: Sequence[Any], declared: ArraySpec | None) -> np.ndarray | None:
    if not values or not isinstance(values[0], bytes):
        return np.array(values)
    if declared is None or not is_raw(declared):
        return None
    try:
        if declared.data_format == "zlib":
            size = known_size(declared.shape) * declared.dtype.itemsize
            values = [zlib.decompressobj().decompress(value, size) for value in values]
        return np.frombuffer(b"".join(values), declared.dtype).astype(float)
    except (ValueError, zlib.error):
        return None
