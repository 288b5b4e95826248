"""One ordered pass over a data set, by batch or by episode."""

from typing import Any

import tensorflow as tf

from tensor2robot.data.abstract_input_generator import check_batch_size
from tensor2robot.data.diagnosis import ExplainedDataset
from tensor2robot.data.parsing import to_structs
from tensor2robot.data.reader import create_reader
from tensor2robot.data.schema import Schema, present_specs
from tensor2robot.data.sources import Patterns, find_record_files
from tensor2robot.data.storage import join_specs
from tensor2robot.data.streams import map_batches, plain
from tensor2robot.specs import EpisodeWindow, TensorSpecStruct, specs_from_json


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
