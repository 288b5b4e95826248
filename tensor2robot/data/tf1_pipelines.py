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


def _with_tf1_methods(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """In a graph, programs call `make_one_shot_iterator`. Zipping one dataset changes no more."""
    return dataset if tf.executing_eagerly() else tf.compat.v1.data.Dataset.zip(dataset)


def infer_data_format(file_patterns: Patterns) -> str:
    """Names the format of a data set, which need not exist if its name says "tfrecord".

    Args:
      file_patterns: Files, folders or globs, in a list or joined by commas.

    Returns:
      "tfrecord".

    Raises:
      DataError: If neither the patterns' text nor their files are of that format.
    """
    if _FORMAT in str(file_patterns).lower():
        return _FORMAT
    return get_data_format_and_filenames(file_patterns)[0]


def get_data_format_and_filenames(file_patterns: Patterns) -> tuple[str, list[str]]:
    """Returns "tfrecord" and the paths that `file_patterns` names."""
    return _FORMAT, [file.path for file in find_record_files(file_patterns)]


def get_data_format_and_filenames_list(file_patterns: Patterns) -> tuple[str, list[list[str]]]:
    """Returns "tfrecord" and a list of paths for each of `file_patterns`."""
    return _FORMAT, [get_data_format_and_filenames(p)[1] for p in split_patterns(file_patterns)]


def parallel_read(
    file_patterns: Patterns,
    num_epochs: int | None = None,
    seed: int = 0,
    *,
    num_shards: int | None = None,
    num_readers: int | None = None,
) -> tf.data.Dataset:
    """Reads several files at once.

    Args:
      file_patterns: Files, folders or globs, in a list or joined by commas.
      num_epochs: The number of passes. None: endless.
      seed: Fixes the files' order in each pass.
      num_shards: Has no effect; the reader tunes itself.
      num_readers: Likewise.

    Returns:
      A dataset of serialised records.

    Raises:
      DataError: If the patterns name no records.
    """
    files = find_record_files(file_patterns)
    epochs = tf.data.Dataset.range(2**62 if num_epochs is None else num_epochs)
    read = streams.plain(lambda epoch: streams.records(files, {}, seed, epoch))
    return _with_tf1_methods(epochs.flat_map(read))


def serialized_to_parsed(
    dataset: tf.data.Dataset,
    feature_tspec: Any,
    label_tspec: Any,
    num_parallel_calls: int = tf.data.AUTOTUNE,
) -> tf.data.Dataset:
    """Parses a dataset of records.

    Args:
      dataset: Batches of serialised records.
      feature_tspec: The features' specs.
      label_tspec: The labels' specs, or None.
      num_parallel_calls: How many batches to parse at once.

    Returns:
      A dataset of (features, labels), or of features if there are no label specs.
    """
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
    """Makes a `DefaultRecordInputGenerator`'s input function.

    Args:
      feature_spec: The features' specs.
      label_spec: The labels' specs, or None.
      file_patterns: Files, folders or globs; or a dict of them by `dataset_key`, to be zipped.
      mode: "train" is shuffled and endless. "eval" and "infer" are one exact pass.
      batch_size: Unless the function's `params` has one.
      preprocess_fn: Maps each batch of features and labels.
      shuffle_buffer_size: In records. None: the generator's choice.

    Returns:
      A function from optional `params` to a dataset of batches.
    """
    source = {"dataset_map" if isinstance(file_patterns, dict) else "file_patterns": file_patterns}
    generator = DefaultRecordInputGenerator(
        **source, batch_size=batch_size, shuffle_buffer_size=shuffle_buffer_size
    )
    generator.set_feature_specifications(feature_spec)
    generator.set_label_specifications(label_spec)
    generator.set_preprocess_fn(preprocess_fn)
    batches = generator.create_dataset_input_fn(mode)

    def input_fn(params: Any = None) -> tf.data.Dataset:
        return _with_tf1_methods(batches(params))

    return input_fn


@gin.configurable
def default_input_fn_tmpl(
    file_patterns: Any,
    batch_size: int,
    feature_spec: Any,
    label_spec: Any,
    num_parallel_calls: int | None = None,
    is_training: bool = False,
    preprocess_fn: Callable[..., Any] | None = None,
    shuffle_buffer_size: int | None = None,
    prefetch_buffer_size: int | None = None,
    parallel_shards: int | None = None,
) -> tf.data.Dataset:
    """Reads, parses and preprocesses records.

    Args:
      file_patterns: As for `get_input_fn`.
      batch_size: Likewise.
      feature_spec: Likewise.
      label_spec: Likewise.
      num_parallel_calls: Has no effect; the reader tunes itself.
      is_training: Whether batches are shuffled and endless, rather than one exact pass.
      preprocess_fn: As for `get_input_fn`.
      shuffle_buffer_size: Likewise.
      prefetch_buffer_size: Has no effect.
      parallel_shards: Has no effect.

    Returns:
      A dataset of batches.
    """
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
