"""The functions of the TF1 library's `utils.tfdata`, on today's readers."""

from collections.abc import Callable
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.data import streams
from tensor2robot.data.abstract_input_generator import Params
from tensor2robot.data.parsing import create_parse_tf_example_fn
from tensor2robot.data.record_input_generators import DefaultRecordInputGenerator
from tensor2robot.data.sources import Patterns, find_record_files, split_patterns

_FORMAT = "tfrecord"


def infer_data_format(file_patterns: Patterns) -> str:
    """Returns "tfrecord", or raises if the patterns name no such files."""
    return get_data_format_and_filenames(file_patterns)[0]


def get_data_format_and_filenames(file_patterns: Patterns) -> tuple[str, list[str]]:
    """Returns "tfrecord" and the paths that the patterns name."""
    return _FORMAT, [file.path for file in find_record_files(file_patterns)]


def get_data_format_and_filenames_list(file_patterns: Patterns) -> tuple[str, list[list[str]]]:
    """Returns "tfrecord" and a list of paths for each pattern."""
    return _FORMAT, [get_data_format_and_filenames(p)[1] for p in split_patterns(file_patterns)]


def parallel_read(
    file_patterns: Patterns, num_epochs: int | None = None, seed: int = 0
) -> tf.data.Dataset:
    """Returns serialised records from several files at once. `num_epochs` None is endless."""
    files = find_record_files(file_patterns)
    epochs = tf.data.Dataset.range(2**62 if num_epochs is None else num_epochs)
    return epochs.flat_map(streams.plain(lambda epoch: streams.records(files, {}, seed, epoch)))


def serialized_to_parsed(
    dataset: tf.data.Dataset,
    feature_tspec: Any,
    label_tspec: Any,
    num_parallel_calls: int = tf.data.AUTOTUNE,
) -> tf.data.Dataset:
    """Parses a dataset of batches of records."""
    return dataset.map(create_parse_tf_example_fn(feature_tspec, label_tspec), num_parallel_calls)


def get_input_fn(
    feature_spec: Any,
    label_spec: Any,
    file_patterns: Any,
    mode: str,
    batch_size: int,
    preprocess_fn: Callable[..., Any] | None = None,
    shuffle_buffer_size: int | None = None,
) -> Callable[[Params], tf.data.Dataset]:
    """Returns a `DefaultRecordInputGenerator`'s input function. A dict of patterns is zipped."""
    source = {"dataset_map" if isinstance(file_patterns, dict) else "file_patterns": file_patterns}
    generator = DefaultRecordInputGenerator(
        **source, batch_size=batch_size, shuffle_buffer_size=shuffle_buffer_size
    )
    generator.set_feature_specifications(feature_spec)
    generator.set_label_specifications(label_spec)
    generator.set_preprocess_fn(preprocess_fn)
    return generator.create_dataset_input_fn(mode)


@gin.configurable
def default_input_fn_tmpl(
    file_patterns: Any,
    batch_size: int,
    feature_spec: Any,
    label_spec: Any,
    *,
    is_training: bool = False,
    preprocess_fn: Callable[..., Any] | None = None,
    shuffle_buffer_size: int | None = None,
) -> tf.data.Dataset:
    """Returns batches: shuffled and endless in training, and otherwise one exact pass."""
    mode = "train" if is_training else "eval"
    return get_input_fn(
        feature_spec,
        label_spec,
        file_patterns,
        mode,
        batch_size,
        preprocess_fn,
        shuffle_buffer_size,
    )(None)
