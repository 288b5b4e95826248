"""One pass over a data set that says what it holds and what is wrong with it."""

import itertools
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from tensor2robot.data import pictures, rlds, sidecars
from tensor2robot.data.duplicates import Duplicates
from tensor2robot.data.findings import Findings
from tensor2robot.data.framing import verified_records
from tensor2robot.data.messages import NOT_AN_EXAMPLE, entries_of, features_of, to_message
from tensor2robot.data.schema import TASK, Schema, present_specs
from tensor2robot.data.sources import Patterns, find_record_files
from tensor2robot.data.storage import (
    FLOAT_PNG,
    Specs,
    is_raw,
    join_specs,
    known_size,
    list_size,
    named_specs,
)
from tensor2robot.data.surveys import KeySurvey, survey
from tensor2robot.errors import DataError, did_you_mean
from tensor2robot.specs.array_spec import ArraySpec

if TYPE_CHECKING:
    from tensor2robot.data.reader import RecordReader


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

    Raises:
      DataError: If no record can be read, or `task_key` is not in the data.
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
    found = scan.findings
    is_complete = max_records is None or found.count < max_records
    # Only decoding finds an image that is damaged after its header.
    if reader and is_complete and not found.has_errors() and (fault := reader.first_fault()):
        found.problem("mismatch", str(fault))
    if is_complete:
        found.check_tasks(min_episodes, "episodes" if schema.is_episodic else "records")
    return {"complete": is_complete, **scan.report()}


def label_keys(model: Any) -> list[str]:
    """The keys under which episodes hold a model's labels."""
    preprocessor = getattr(model, "sample_preprocessor", model.preprocessor)
    specs = named_specs(preprocessor.get_in_label_specification("train"))
    return list(dict.fromkeys(str(spec.name).removeprefix(rlds.STEPS) for spec in specs.values()))


def _model_reader(schema: Schema, model: Any) -> "RecordReader":
    from tensor2robot.data.reader import create_reader  # Nothing else here needs TensorFlow.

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
    def __init__(self, schema: Schema, reader: "RecordReader | None", task_key: str | None) -> None:
        self._schema, self._reader, self._task_key = schema, reader, task_key
        self._surveys: dict[str, KeySurvey] = {}
        self._duplicates = Duplicates(schema, task_key)
        self.findings = Findings()

    def records(self) -> Iterator[tuple[str, int, bytes]]:
        for file in self._schema.files:
            try:
                for number, record in enumerate(verified_records(file)):
                    yield file.path, number, record
            except DataError as error:
                self.findings.problem("damage", str(error))

    def add(self, path: str, number: int, record: bytes) -> None:
        place, message = f"{path}, record {number}", to_message(record)
        if message is None:
            return self.findings.problem("damage", NOT_AN_EXAMPLE, place)
        survey(self._surveys, message)
        lengths: dict[str, int] = {}
        for key, length, values in values_of(self._schema, message):
            lengths |= {} if length is None else {key: length}
            self.findings.add_values(key, values, length, place)
        task_key, file_name = self._task_key, os.path.basename(path)
        task = file_name if task_key is None else self._schema.first_value(message, task_key)
        self.findings.add_record(task, lengths, place)
        if self._schema.is_episodic:
            self._duplicates.add(message, task or "", place)
        for line in self._reader.mismatches(message) if self._reader else []:
            self.findings.problem("mismatch", line, place)

    def report(self) -> dict[str, Any]:
        schema, files, found = self._schema, self._schema.files, self.findings
        inferred = {k: s.to_spec(k, found.count) for k, s in sorted(self._surveys.items())}
        specs = schema.declared or {key: spec for key, spec in inferred.items() if spec}
        names = {spec.name for spec in specs.values()}
        kind = "SequenceExample" if schema.is_episodic else "Example"
        details = sidecars.read_details(files[0].folder)
        for sentence in self._duplicates.problems():
            found.warning("duplicate", sentence)
        report = found.report(specs, details.get("columns", {}))
        for key, spec in specs.items():
            keyed = self._surveys.get(str(spec.name))
            sizes = {image.shape[:2] for image in keyed.images if image} if keyed else set()
            report["keys"][key]["records"] = keyed.filled if keyed else 0
            report["keys"][key]["image_sizes"] = sorted(map(list, sizes))
        return {
            "format": "RLDS" if schema.flat_steps else kind,
            "files": [file.path for file in files],
            "compression": sorted({file.compression or "none" for file in files}),
            "bytes": sum(file.size for file in files),
            "splits": list(details.get("splits") or rlds.find_splits(files[0].folder or ".")),
            "fps": details.get("fps"),
            "unreadable_keys": [key for key in inferred if key not in names],
            "notes": details.get("notes", []),
            **report,
        }


def values_of(schema: Schema, message: Any) -> Iterator[tuple[str, int | None, Any]]:
    """Yields each key, its number of steps if it has steps, and an array or a list of strings."""
    for key, in_lists, features in features_of(message):
        declared = schema.find_declared(key)
        values = [value for feature in features for value in entries_of(feature)[1]]
        length = len(features) if in_lists else None
        if not in_lists and declared and declared.is_sequence:
            length = len(values) // max(1, list_size(declared))
        yield key, length, _numbers(values, declared)


def _numbers(values: Sequence[Any], declared: ArraySpec | None) -> Any:
    if not values or not isinstance(values[0], bytes):
        return np.array(values)
    if declared is None or not is_raw(declared):
        return values
    try:
        if declared.data_format == "zlib":
            size = known_size(declared.shape) * declared.dtype.itemsize
            values = [zlib.decompressobj().decompress(value, size) for value in values]
        elif declared.data_format == FLOAT_PNG:
            values = [pictures.open_image(value).convert("RGBA").tobytes() for value in values]
        return np.frombuffer(b"".join(values), declared.dtype)
    except pictures.DECODE_ERRORS:
        return []
