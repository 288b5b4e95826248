"""Reading TFRecords by specs: as one ordered pass, or as a model's input generator."""

import copy
import functools
import json
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.data import duplicates, pipelines
from tensor2robot.data.framing import RecordFile
from tensor2robot.data.input_generators import (
    AbstractInputGenerator,
    Params,
    Request,
    check_batch_size,
)
from tensor2robot.data.parsing import to_structs
from tensor2robot.data.pipelines import ExplainedDataset, map_batches, plain
from tensor2robot.data.reader import RecordReader, create_reader
from tensor2robot.data.schema import Schema, present_specs
from tensor2robot.data.sources import Patterns, find_record_files, split_patterns
from tensor2robot.data.storage import Specs, join_specs
from tensor2robot.errors import ConfigError, DataError, did_you_mean
from tensor2robot.specs import EpisodeWindow, TensorSpecStruct, specs_from_json
from tensor2robot.specs.description import Description


def infer_specs(path: Patterns) -> TensorSpecStruct:
    """Returns specs for every key of a data set: from its sidecar, or from its first records."""
    specs = Schema(find_record_files(path)).specs
    return specs_from_json({key: spec.to_json() for key, spec in specs.items()})


def read_dataset(
    path: Patterns,
    feature_spec: Any = None,
    label_spec: Any = None,
    batch_size: int = 32,
    *,
    episode_window: EpisodeWindow | None = None,
    skip_bad_records: bool = False,
) -> tf.data.Dataset:
    """Returns one ordered, complete pass: batches of features, or of (features, labels).

    Args:
      path: A file, folder, glob, list or comma list of TFRecords, or `FOLDER:SPLIT`.
      feature_spec: None reads every key, by `infer_specs`. On episodes, sequence specs give one
        row for each episode, and other specs give one for each step.
      label_spec: None gives features alone.
      batch_size: The last batch may be smaller.
      episode_window: The history and the action chunk of each step.
      skip_bad_records: Reads everything once beforehand, logs how many records are bad, and leaves
        them out. Otherwise a bad record raises a `DataError` that names it.

    Raises:
      DataError: If the data is missing or damaged, or does not match the specs.
      SpecError: If no record can hold a spec.
    """
    schema = Schema(find_record_files(path))
    if feature_spec is None:
        specs = join_specs(schema.specs, label_spec)
    else:
        specs = present_specs(join_specs(feature_spec, label_spec), [schema])
    reader = create_reader(schema, specs, episode_window)
    reader.check(skip_bad_records)

    @plain
    def finish(batch: Any) -> Any:
        features, labels = to_structs(reader.finish(batch))
        return features if label_spec is None else (features, labels)

    batches = reader.samples().batch(check_batch_size(batch_size))
    return ExplainedDataset(map_batches(batches, finish), reader.first_fault)


_log = logging.getLogger(__name__)


@gin.configurable
class DefaultRecordInputGenerator(AbstractInputGenerator):
    """Reads records by a model's specs. An episode gives a sample a step, or one as a sequence.

    Args:
      file_patterns: A file, folder, glob, list or comma list of TFRecords, or an RLDS folder.
      dataset_map: In place of `file_patterns`, patterns by `dataset_key`. Record n of each data set
        goes into sample n. In training a shorter one starts over; a single pass ends with it.
      label: A name for the data, for the user's own use.
      shuffle_buffer_size: In encoded samples. None: what 256 MB holds, and at most 20,000.
      skip_bad_records: Reads everything once beforehand, logs how many records are bad, and leaves
        them out. Otherwise a bad record stops the run.
      allow_training_records: Whether an evaluation scores records that the run trains on. Otherwise
        it leaves them out, unless it reads the very same files as training.
      **kwargs: `batch_size`.

    Raises:
      ConfigError: If the arguments contradict each other, or the buffer has no room.
    """

    def __init__(
        self,
        file_patterns: Patterns | None = None,
        dataset_map: Mapping[str, Patterns] | None = None,
        label: str = "",
        shuffle_buffer_size: int | None = None,
        skip_bad_records: bool = False,
        allow_training_records: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if file_patterns and dataset_map:
            raise ConfigError("Expected one of file_patterns and dataset_map, found both")
        if dataset_map and skip_bad_records:
            raise ConfigError(
                "skip_bad_records would put the data sets of a dataset_map out of step"
            )
        if shuffle_buffer_size is not None and shuffle_buffer_size < 1:
            raise ConfigError(
                f"shuffle_buffer_size: expected 1 or more, found {shuffle_buffer_size}"
            )
        self._file_patterns, self._dataset_map, self.label = file_patterns, dataset_map, label
        self._shuffle_buffer_size, self._skip_bad_records = shuffle_buffer_size, skip_bad_records
        self._allow_training_records = allow_training_records
        self._left_out: dict[RecordFile, list[int]] = {}
        self._readers: list[RecordReader] = []
        self._opened_for: Any = None

    @property
    def num_skipped_records(self) -> int:
        """How many records `skip_bad_records` left out of the latest dataset."""
        return sum(reader.num_skipped for reader in self._readers)

    def create_dataset(self, mode: str, params: Params = None) -> tf.data.Dataset:
        request = self.resolve_params(mode, params)
        readers = self._open()
        samples = self._zip(request) if self._dataset_map else self._samples(request)
        if request.start_step:
            samples = samples.skip(request.start_step * request.batch_size)

        @pipelines.plain
        def finish(*batches: Any) -> Any:
            parts = [reader.finish(batch) for reader, batch in zip(readers, batches, strict=False)]
            return to_structs({key: value for part in parts for key, value in part.items()})

        batches = samples.batch(request.batch_size, request.drop_remainder)
        return pipelines.map_batches(batches, finish)

    def describe(self) -> Description:
        if self._feature_spec is not None:
            return self._open()[-1].description
        patterns: list[Any] = [patterns for patterns, _ in self._sources({})]
        patterns += (self._dataset_map or {}).values()
        return Schema(find_record_files(patterns)).describe()[0]

    def fit_batches(self) -> tf.data.Dataset:
        return ExplainedDataset(self.create_dataset("eval"), self._first_fault)

    def explain_failure(self, error: tf.errors.OpError) -> DataError | None:
        return self._first_fault()

    def _hold_out_from(self, training_files: list[RecordFile]) -> None:
        if self._allow_training_records:
            return
        files = [file for reader in self._open() for file in reader.files]
        shared, total = duplicates.find_shared_records(training_files, files)
        count = sum(map(len, shared.values()))
        found = f"{count:,} of {total:,} records for evaluation are in the training data too"
        if count and count == total:
            raise DataError(
                f"{files[0].folder}: {found}, so scores on them say nothing about new data. Hold "
                "some out, or give the evaluation's generator allow_training_records=True."
            )
        if count and not self._dataset_map:  # One of zipped sets may well repeat, as labels do.
            _log.warning(f"{files[0].folder}: {found}, and are not scored.")
            self._left_out, self._opened_for = shared, None

    def _first_fault(self) -> DataError | None:
        return next(filter(None, (reader.first_fault() for reader in self._readers)), None)

    def _find_files(self, patterns: Patterns) -> list[RecordFile]:
        return find_record_files(patterns)

    def _sources(self, specs: Specs) -> list[tuple[Patterns, Specs]]:
        """Each data set's patterns, and the specs that it holds."""
        if not self._dataset_map:
            if not self._file_patterns:
                raise ConfigError(f"{type(self).__name__} needs file_patterns, found none")
            return [(self._file_patterns, specs)]
        keys = sorted({spec.dataset_key for spec in specs.values()})
        for key in keys:
            if key not in self._dataset_map:
                raise ConfigError(
                    f"A spec has the dataset_key {key!r}, but dataset_map has only "
                    f"{list(self._dataset_map)}.{did_you_mean(key, self._dataset_map)}"
                )
        return [
            (self._dataset_map[key], {k: s for k, s in specs.items() if s.dataset_key == key})
            for key in keys
        ]

    def _open(self) -> list[RecordReader]:
        specs = join_specs(self._feature_spec, self._label_spec)
        sources = [(self._find_files(patterns), part) for patterns, part in self._sources(specs)]
        expected = self._expected_description
        # Each evaluation opens its data anew, and need not check unchanged files again.
        if (purpose := repr((sources, self.episode_window, expected))) != self._opened_for:
            schemas = [Schema(files) for files, _ in sources]
            readers = []
            for schema, (_, part) in zip(schemas, sources, strict=True):
                part = present_specs(part, [schema] if self._dataset_map else schemas)
                readers.append(create_reader(schema, part, self.episode_window, expected))
                expected = readers[-1].description
                readers[-1].check(self._skip_bad_records)
                readers[-1].leave_out(self._left_out)
            self._readers, self._opened_for = readers, purpose
        return self._readers

    def _samples(self, request: Request) -> tf.data.Dataset:
        (reader,) = self._readers
        if request.is_training:
            return reader.shuffled(request.seed, self._shuffle_buffer_size)
        return reader.samples()

    def _zip(self, request: Request) -> tf.data.Dataset:
        if not request.is_training:
            return tf.data.Dataset.zip(tuple(reader.samples() for reader in self._readers))
        zipped = tf.data.Dataset.zip(tuple(reader.samples().repeat() for reader in self._readers))
        size = min(reader.default_buffer_size() for reader in self._readers)
        return pipelines.shuffle(zipped, self._shuffle_buffer_size or size, request.seed, 0)


def hold_out_training_records(train: object, evaluation: object) -> None:
    """Makes an evaluation pass over the records that training has too. Both have their specs set.

    Raises:
      DataError: If that leaves none.
    """
    if isinstance(train, DefaultRecordInputGenerator) and isinstance(
        evaluation, DefaultRecordInputGenerator
    ):
        evaluation._hold_out_from([file for reader in train._open() for file in reader.files])


@gin.configurable
class FractionalRecordInputGenerator(DefaultRecordInputGenerator):
    """Reads the first `file_fraction` of the files, rounded down.

    Args:
      file_fraction: Above 0, and up to 1.
      **kwargs: For `DefaultRecordInputGenerator`.

    Raises:
      ConfigError: If `file_fraction` is out of range.
    """

    def __init__(self, file_fraction: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 < file_fraction <= 1:
            raise ConfigError(f"file_fraction: expected above 0 and up to 1, found {file_fraction}")
        self._file_fraction = file_fraction

    def _find_files(self, patterns: Patterns) -> list[RecordFile]:
        files = find_record_files(patterns)
        count = math.floor(self._file_fraction * len(files) + 1e-9)  # 0.29 * 100 is below 29.
        if not count:
            raise ConfigError(
                f"file_fraction={self._file_fraction} leaves none of the {len(files)} files of "
                f"{patterns}. Raise it, or write more shards."
            )
        return files[:count]


@gin.configurable
class WeightedRecordInputGenerator(DefaultRecordInputGenerator):
    """Draws each training sample from one of several data sets. A single pass reads each in turn.

    Args:
      file_patterns: A list or comma list with one entry for each data set.
      weights: Each data set's share of the samples, on any scale. None: equal shares.
      seed: In place of the run's seed.
      **kwargs: For `DefaultRecordInputGenerator`.

    Raises:
      ConfigError: If `weights` do not fit the data sets.
    """

    def __init__(
        self,
        file_patterns: Patterns,
        weights: Sequence[float] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(file_patterns, **kwargs)
        is_list = isinstance(file_patterns, list | tuple)
        groups = list(file_patterns) if is_list else split_patterns(file_patterns)  # type: ignore[arg-type]
        weights = [1.0] * len(groups) if weights is None else weights
        is_sound = all(0 <= weight < math.inf for weight in weights) and sum(weights) > 0
        if len(weights) != len(groups) or not is_sound:
            raise ConfigError(
                f"weights: expected one for each of {groups}, none negative and not all zero; "
                f"found {list(weights)}"
            )
        self._groups = [group for group, weight in zip(groups, weights, strict=True) if weight]
        self._weights, self._seed = [weight for weight in weights if weight], seed

    def _sources(self, specs: Specs) -> list[tuple[Patterns, Specs]]:
        return [(group, specs) for group in self._groups]

    def _samples(self, request: Request) -> tf.data.Dataset:
        readers = self._readers
        layouts = {(type(r), type(r) is RecordReader and repr(r.stored)) for r in readers}
        if len(layouts) > 1:
            raise ConfigError(
                f"Cannot mix {self._groups}: expected all to be episodes that are read by step, or "
                "all to be records of one format"
            )
        if type(readers[0]) is RecordReader:  # It parses the others' records too.
            for reader in readers[1:]:
                readers[0].reordered |= reader.reordered
        if not request.is_training:
            return functools.reduce(tf.data.Dataset.concatenate, [r.samples() for r in readers])
        seed = request.seed if self._seed is None else self._seed
        parts = []
        for index, reader in enumerate(readers):
            size = self._shuffle_buffer_size or max(2, reader.default_buffer_size() // len(readers))
            parts.append(reader.shuffled(seed + index * 2**32, size))
        return pipelines.mix(parts, self._weights, seed)


@gin.configurable
class MultiEvalRecordInputGenerator(DefaultRecordInputGenerator):
    """Holds several evaluation sets by name.

    Args:
      eval_map: Patterns by name.
      eval_name: The set to read. None: `multi_eval_name` in the variable `TF_CONFIG`, if any.
      **kwargs: For `DefaultRecordInputGenerator`.

    Raises:
      ConfigError: If `eval_name` is not in `eval_map`.
    """

    def __init__(
        self, eval_map: Mapping[str, Patterns], eval_name: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._eval_map = dict(eval_map)
        tf_config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        self.eval_name = eval_name or tf_config.get("multi_eval_name")
        if self.eval_name is not None and self.eval_name not in eval_map:
            raise ConfigError(
                f"Expected one of the evaluation sets {list(eval_map)}, found {self.eval_name!r}."
                + did_you_mean(self.eval_name, eval_map)
            )

    def by_name(self) -> dict[str, DefaultRecordInputGenerator]:
        """Returns a generator for the chosen set, or for every set if none is chosen."""
        generators: dict[str, DefaultRecordInputGenerator] = {}
        for name in [self.eval_name] if self.eval_name else self._eval_map:
            generators[name] = generator = copy.copy(self)
            generator.eval_name = name
        return generators

    def _sources(self, specs: Specs) -> list[tuple[Patterns, Specs]]:
        if self.eval_name is None:
            raise ConfigError(
                f"Expected one of the evaluation sets {list(self._eval_map)} to be chosen. Set "
                "eval_name, or multi_eval_name in TF_CONFIG, or read each of by_name()."
            )
        return [(self._eval_map[self.eval_name], specs)]
