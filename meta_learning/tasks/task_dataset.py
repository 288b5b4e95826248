"""A data set's records, grouped into tasks."""

import contextlib
import functools
import logging
import operator
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from tensor2robot._internal import fs
from tensor2robot.data import rlds
from tensor2robot.data.duplicates import Duplicates, fold_name
from tensor2robot.data.framing import (
    FOOTER,
    HEADER,
    RecordFile,
    checksum,
    open_binary,
    verified_records,
)
from tensor2robot.data.pipelines import plain
from tensor2robot.data.reader import RecordReader, StepReader, create_reader
from tensor2robot.data.schema import TASK, Schema, name_of, present_specs
from tensor2robot.data.sources import Patterns, find_record_files
from tensor2robot.data.storage import (
    NOT_AN_EXAMPLE,
    Specs,
    entries_of,
    join_specs,
    list_size,
    to_message,
)
from tensor2robot.errors import DataError, did_you_mean
from tensor2robot.meta_learning.tasks.meta_specs import join_samples, under
from tensor2robot.meta_learning.tasks.pools import Layout, Pool, Samples
from tensor2robot.meta_learning.tasks.split import check_names
from tensor2robot.specs import EpisodeWindow, TensorSpecStruct
from tensor2robot.specs.description import Description
from tensor2robot.specs.structure import flat_specs


class Place(NamedTuple):
    """One record. In a compressed file, `offset` is into the index's uncompressed copy."""

    file: RecordFile
    number: int
    offset: int
    size: int
    checksum: bytes

    def __str__(self) -> str:
        return f"{self.file.path}, record {self.number}"


class RecordIndex:
    """Scans files once, then reads records by `Place`, from any thread.

    A compressed file cannot be entered part-way, so its records are copied to a temporary file.
    """

    def __init__(self) -> None:
        self._copy: IO[bytes] | None = None
        self._lock = threading.Lock()

    def scan(self, files: Sequence[RecordFile]) -> Iterator[tuple[Place, bytes]]:
        """Yields every record with its place. Raises at the first that is damaged."""
        for file in tqdm(files, "Indexing tasks", unit="file", delay=2, disable=None):
            position = 0
            for number, record in enumerate(verified_records(file)):
                offset = self._keep(record) if file.compression else position + HEADER
                position += HEADER + len(record) + FOOTER
                yield Place(file, number, offset, len(record), checksum(record)), record

    def _keep(self, record: bytes) -> int:
        try:
            if self._copy is None:
                self._copy = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._copy.close)
            offset = self._copy.seek(0, 2)
            self._copy.write(record)
        except OSError as error:
            raise DataError(
                f"Cannot unpack compressed records in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a larger disk, or store the records uncompressed."
            ) from error
        return offset

    def read(self, places: Sequence[Place]) -> list[bytes]:
        """Returns the records, in the order asked for."""
        records = []
        for place in places:
            with self._open(place.file) as stream:
                stream.seek(place.offset)
                record = stream.read(place.size)
            if checksum(record) != place.checksum:
                raise DataError(f"{place}: it has changed since it was indexed. Start again.")
            records.append(record)
        return records

    @contextlib.contextmanager
    def _open(self, file: RecordFile) -> Iterator[IO[bytes]]:
        if file.compression and self._copy:
            with self._lock:
                yield self._copy
        else:
            with open_binary(file.path) as stream:
                yield stream


class RecordPool(Pool):
    """Unit i is the record at `places[i]`."""

    def __init__(
        self,
        layout: Layout,
        index: RecordIndex,
        places: Sequence[Place],
        reader: RecordReader,
    ) -> None:
        super().__init__(layout)
        self._index, self._places, self._reader = index, places, reader
        self._read_failure: DataError | None = None

    def fetch(self, units: tf.Tensor, steps: tf.Tensor | None = None) -> Samples:
        if steps is None:
            return dict(self._reader.finish(self._records(units)))
        # One episode at a time, so that only the drawn steps of the others are in memory.
        traced = tf.function(self._steps, autograph=False).get_concrete_function(
            tf.TensorSpec([], tf.int32), tf.TensorSpec(steps.shape[1:], tf.int32)
        )
        signature = tf.nest.map_structure(tf.TensorSpec.from_tensor, traced.structured_outputs)
        encoded = tf.map_fn(
            plain(lambda drawn: traced(*drawn)),
            (units, steps),
            fn_output_signature=signature,
            parallel_iterations=1,
        )
        return dict(self._reader.finish(encoded))

    def _steps(self, unit: tf.Tensor, steps: tf.Tensor) -> Samples:
        """Some samples of an episode, with images still encoded."""
        assert isinstance(self._reader, StepReader)
        drawn = self._reader.parse_samples(self._records(unit[None])[0], steps)
        for key, values in drawn.items():
            is_real = tf.reshape(steps >= 0, [-1] + [1] * (len(values.shape) - 1))
            drawn[key] = tf.where(is_real, values, tf.zeros([], values.dtype))
        return drawn

    def chunks(self, size: int) -> tf.data.Dataset:
        reader = self._reader
        if not isinstance(reader, StepReader):
            return super().chunks(size)

        @plain
        def pieces(unit: tf.Tensor) -> tf.data.Dataset:
            # Fetching each piece would parse a long episode again and again.
            samples = reader.parse_samples(self._records(unit[None])[0])
            length = tf.shape(next(iter(samples.values())), tf.int64)[0]
            cut = plain(lambda start: {k: v[start : start + size] for k, v in samples.items()})
            return tf.data.Dataset.range(0, length, size).map(cut)

        units = tf.data.Dataset.range(len(self._places), output_type=tf.int32)
        return units.flat_map(pieces).map(plain(lambda s: reader.finish(s)), num_parallel_calls=2)

    def _records(self, units: tf.Tensor) -> tf.Tensor:
        records = tf.numpy_function(self._read, [units], tf.string, stateful=False)
        return tf.ensure_shape(records, units.shape)

    def _read(self, units: np.ndarray) -> np.ndarray:
        places = [self._places[unit] for unit in units]
        try:
            records = self._index.read(places)
        except DataError as error:
            self._read_failure = error
            raise
        suffixes = [self._reader.suffixes.get(place.file.folder, b"") for place in places]
        return np.array(list(map(operator.add, records, suffixes)), object)

    def find_fault(self) -> DataError | None:
        return self._read_failure or self._reader.first_fault()


_EXTENSION = re.compile(r"(\.(tfrecords?|gz|gzip|z|zz|zlib))+$", re.IGNORECASE)

_log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    place: Place
    steps_by_key: Mapping[str, int] | None
    has_last_step: bool
    original: str  # The place of the first record that has the same content.


class TaskDataset:
    """Groups records or episodes into named tasks. First use reads the files once, to index them.

    Args:
      file_patterns: Files, folders or globs, or an RLDS folder.
      task_key: The record key whose text or numbers name the task; if it has steps, the first
        step's. In RLDS data, "task" stands for the instruction. None: each file is one task, named
        by its path below the files' common folder, without the extension.
    """

    def __init__(self, file_patterns: Patterns, task_key: str | None = TASK) -> None:
        self._file_patterns, self._task_key = file_patterns, task_key
        self._index = RecordIndex()

    @property
    def names(self) -> list[str]:
        """The tasks, sorted."""
        return sorted(self._tasks)

    @property
    def is_episodic(self) -> bool:
        """Whether each record is an episode."""
        return self._schema.is_episodic

    def count(self, name: str) -> int:
        """Returns the number of a task's records."""
        return len(self._entries(name))

    def read(
        self,
        name: str,
        feature_spec: Any,
        label_spec: Any = None,
        episode_window: EpisodeWindow | None = None,
        description: Description | None = None,
    ) -> Iterator[tuple[TensorSpecStruct, TensorSpecStruct]]:
        """Yields each record of a task, in file order, as (features, labels) of NumPy arrays.

        An episode gives [steps, ...] arrays, and any other record [1, ...] arrays.

        Args:
          name: The task.
          feature_spec: The specs of one sample.
          label_spec: The specs of its labels.
          episode_window: The history and the action chunk of each step.
          description: What the streams must mean, such as a model's. Columns come in its order.

        Raises:
          DataError: If there is no such task, or a record does not match the specs.
        """
        specs = join_samples(flat_specs(feature_spec), flat_specs(label_spec))
        pool = self._pool([name_of(name)], specs, episode_window, description)
        lengths = pool.layout.lengths
        try:
            for chunk in pool.chunks(1 if lengths is None else lengths.max()).as_numpy_iterator():
                yield under(chunk, "features"), under(chunk, "labels")
        except tf.errors.OpError as error:
            raise pool.find_fault() or DataError(error.message) from error

    def _describe(self, expected: Description, specs: TensorSpecStruct | None) -> Description:
        return self._schema.describe(expected, specs and _name_specs(specs))[0]

    def _pool(
        self,
        names: Sequence[str],
        specs: TensorSpecStruct,
        window: EpisodeWindow | None,
        expected: Description | None,
    ) -> Pool:
        """The named tasks, for specs under `features/` and `labels/`."""
        entries = [entry for name in names for entry in self._entries(name)]
        joined = present_specs(_name_specs(specs), [self._schema])
        reader = create_reader(self._schema, joined, window, expected)
        reader.check_first_record()  # Indexing has checked every record's frame.
        is_by_step = isinstance(reader, StepReader)
        lengths = np.array([_length(entry, reader) for entry in entries]) if is_by_step else None
        layout = Layout(names, np.array([self.count(name) for name in names]), lengths)
        places = [entry.place for entry in entries]
        return RecordPool(layout, self._index, places, reader)

    def _entries(self, name: str) -> list[_Entry]:
        if name_of(name) not in self._tasks:
            check_names([name_of(name)], self.names, str(self._file_patterns))
        return self._tasks[name_of(name)]

    @functools.cached_property
    def _schema(self) -> Schema:
        return Schema(find_record_files(self._file_patterns))

    @functools.cached_property
    def _tasks(self) -> dict[str, list[_Entry]]:
        schema, key, is_episodic = self._schema, self._task_key, self.is_episodic
        if key == TASK:
            key = schema.task_key or TASK
        file_names = _file_names(schema.files) if key is None else {}
        tasks: dict[str, list[_Entry]] = {}
        duplicates, last = Duplicates(schema, key), schema.find_declared(rlds.IS_LAST)
        for place, record in self._index.scan(schema.files):
            message = to_message(record)
            if message is None:
                raise DataError(f"{place}: {NOT_AN_EXAMPLE}")
            name = file_names[place.file] if key is None else _name(message, key, schema, place)
            steps = _steps_by_key(message, schema) if is_episodic else None
            # A sample may well recur, as one of Omniglot's does. An episode that does is a copy.
            original = duplicates.find_first(message, str(place)) if is_episodic else None
            entry = _Entry(place, steps, schema.has_flag(message, last), original or str(place))
            tasks.setdefault(name, []).append(entry)
        unnamed = tasks.pop("", [])
        if not tasks:
            raise DataError(
                f"{self._file_patterns}: expected {key!r} to name each record's task, but it is "
                "always empty. Group by another key, or by file with None."
            )
        if unnamed:
            _log.warning(
                "Leaving out %d records whose %r is empty, such as %s.",
                *(len(unnamed), key, unnamed[0].place),
            )
        return {name: _drop_repeats(name, entries) for name, entries in tasks.items()}

    def _check_apart(self, subsets: Mapping[str, Sequence[str]]) -> None:
        """Raises if a split puts one episode, or two spellings of one task, on two of its sides."""
        if not self.is_episodic:  # Classes may well differ by letter case, or share a picture.
            return
        firsts: dict[str, tuple[str, str]] = {}
        for subset, names in subsets.items():
            for name in names:
                marks = {fold_name(name): "has the same name, but for letter case or spaces,"}
                for entry in self._entries(name):
                    marks[entry.original] = f"has the same episode ({entry.original})"
                for mark, reason in marks.items():
                    other_subset, other = firsts.setdefault(mark, (subset, name))
                    if other_subset != subset:
                        raise DataError(
                            f"{self._file_patterns}: the {subset} task {name!r} {reason} as the "
                            f"{other_subset} task {other!r}, so it would not be held out. Name "
                            "both in one subset of the TaskSplit, or correct the data."
                        )


def _drop_repeats(name: str, entries: list[_Entry]) -> list[_Entry]:
    """Keeps each of a task's episodes once, so that none lands on both of its sides."""
    distinct: dict[str, _Entry] = {}
    for entry in entries:
        distinct.setdefault(entry.original, entry)
    # A deterministic simulator gives one episode again and again, and will at test time too.
    if len(distinct) in (1, len(entries)):
        return entries
    _log.warning(f"Task {name!r}: leaving out {len(entries) - len(distinct)} repeated episodes.")
    return list(distinct.values())


def _name_specs(specs: TensorSpecStruct) -> Specs:
    return join_specs(under(specs, "features"), under(specs, "labels"))


def _file_names(files: Sequence[RecordFile]) -> dict[RecordFile, str]:
    paths = [file.path if fs.is_remote(file.path) else os.path.abspath(file.path) for file in files]
    folder = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071  commonpath mangles URLs.
    names = (_EXTENSION.sub("", path[len(folder) :].lstrip("/\\")) for path in paths)
    return dict(zip(files, names, strict=True))


def _name(message: Any, key: str, schema: Schema, place: Place) -> str:
    if (name := schema.first_value(message, key)) is None:
        keys = sorted([*message.context.feature, *message.feature_lists.feature_list])
        raise DataError(
            f"{place}: expected the key {key!r} to group by, found {keys}."
            f"{did_you_mean(key, keys)} To make each file one group, set the key to None."
        )
    return name


def _steps_by_key(message: Any, schema: Schema) -> dict[str, int]:
    if not schema.flat_steps:
        return {
            key: len(steps.feature) for key, steps in message.feature_lists.feature_list.items()
        }
    context = message.context.feature
    return {
        str(spec.name): len(entries_of(context[spec.name])[1]) // max(1, list_size(spec))
        for spec in schema.declared.values()
        if spec.is_sequence and spec.name in context
    }


def _length(entry: _Entry, reader: RecordReader) -> int:
    """An episode's steps. Streams that the model does not read may have another length."""
    steps = entry.steps_by_key or {}
    read = [steps.get(str(spec.name), 0) for spec in reader.stored.values() if spec.is_sequence]
    length = max(read, default=0) or max(steps.values(), default=0)
    if entry.has_last_step and reader.last_step_flag is not None:
        length -= 1
    if length < 1:
        raise DataError(f"{entry.place}: expected an episode with steps, found none")
    return length
