"""Reading whole episodes, ours or RLDS's."""

from typing import Any

import tensorflow as tf

from tensor2robot.data import parsing
from tensor2robot.data.diagnosis import ExplainedDataset
from tensor2robot.data.reader import EpisodeReader, present_specs
from tensor2robot.data.schema import TASK, Schema
from tensor2robot.data.sources import Patterns, find_record_files
from tensor2robot.data.storage import named_specs
from tensor2robot.data.streams import plain
from tensor2robot.errors import DataError
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct


def is_episodic(path: Patterns) -> bool:
    """Whether each record is an episode: a SequenceExample with feature lists, or RLDS."""
    return Schema(find_record_files(path)).is_episodic


def task_key(schema: Schema) -> str | None:
    """The record key that names an episode's task: `task`, or RLDS's instruction."""
    if schema.flat_steps:
        spec = schema.find_declared(TASK)
        return spec.name if spec and spec.dtype == tf.string else None
    context = schema.first[3].context.feature
    return TASK if TASK in context and context[TASK].HasField("bytes_list") else None


def read_episodes(
    path: Patterns,
    step_spec: Any = None,
    decode_images: bool = True,
    *,
    skip_bad_records: bool = False,
) -> tf.data.Dataset:
    """Returns each episode in order, as a flat struct of [T, ...] tensors.

    If the data names its tasks, the struct also has the scalar `task`. For RLDS that is the first
    step's instruction.

    Args:
      path: As for `read_dataset`.
      step_spec: The specs of one step. None reads every key. A key that has one value for the
        whole episode is repeated for each step.
      decode_images: False leaves images as encoded strings.
      skip_bad_records: As for `read_dataset`.
    """
    schema = Schema(find_record_files(path))
    if not schema.is_episodic:
        raise DataError(
            f"{schema.first[0].path}: expected episodes (SequenceExamples or RLDS), found single "
            "Examples. Read them with read_dataset."
        )
    if step_spec is None:
        specs = {key: spec for key, spec in schema.specs.items() if key != TASK or spec.is_sequence}
    else:
        specs = present_specs(named_specs(step_spec), [schema])
    reader = EpisodeReader(schema, specs)
    reader.check(skip_bad_records)
    name = None if TASK in specs else task_key(schema)

    @plain
    def read(record: tf.Tensor) -> TensorSpecStruct:
        episode = reader.parse_episode(record)
        if name:
            first = ExtendedTensorSpec([1], tf.string, name, varlen_default_value="")
            episode[TASK] = parsing.parse_records(record[None], {TASK: first})[TASK][0, 0]
        episode = parsing.decode(episode, specs) if decode_images else episode
        return TensorSpecStruct((key, episode[key]) for key in sorted(episode))

    return ExplainedDataset(reader.records().map(read), reader.first_fault)
