"""Streams of serialised records, in order or shuffled by a seed alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tensor2robot.data.framing import RecordFile

# Our functions have no Python control flow on tensors, and AutoGraph is slow to find that out.
plain = tf.autograph.experimental.do_not_convert

_OPEN_FILES = 10
_READ_BUFFER_BYTES = 2**18


class Usable(NamedTuple):
    """Of a file's first `readable` records, all but those numbered in `bad`."""

    readable: int
    bad: tuple[int, ...] = ()


def shuffle(dataset: tf.data.Dataset, buffer_size: int, seed: Any, epoch: Any) -> tf.data.Dataset:
    """Like `Dataset.shuffle`, whose order also depends on the global seed and on earlier passes."""
    specs = tf.nest.flatten(dataset.element_spec)
    variant = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=buffer_size,
        seed=seed,
        seed2=epoch + 1,  # Two zeros would ask for a random seed.
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
        reshuffle_each_iteration=False,
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def epochs(one_epoch: Callable[[tf.Tensor], tf.data.Dataset]) -> tf.data.Dataset:
    """Chains `one_epoch(0)`, `one_epoch(1)` and so on, without end."""
    return tf.data.Dataset.range(2**62).flat_map(plain(one_epoch))


def records(
    files: Sequence[RecordFile],
    usable: Mapping[RecordFile, Usable],
    suffixes: Mapping[str, bytes],
    seed: int | None = None,
    epoch: Any = 0,
) -> tf.data.Dataset:
    """One pass: in order, or with a `seed` from several files at once, in a shuffled order.

    Each record ends with its folder's entry in `suffixes`, if there is one.
    """
    parts = [usable.get(file, Usable(-1)) for file in files]
    bad_offsets = tf.cumsum([0] + [len(part.bad) for part in parts])
    bad = tf.constant([index for part in parts for index in part.bad], tf.int64)
    rows = tf.data.Dataset.from_tensor_slices(
        (
            [file.path for file in files],
            [file.compression for file in files],
            [suffixes.get(file.folder, b"") for file in files],
            tf.constant([part.readable for part in parts], tf.int64),
            bad_offsets[:-1],
            bad_offsets[1:],
        )
    )

    @plain
    def read(
        path: Any, compression: Any, suffix: Any, readable: Any, start: Any, end: Any
    ) -> tf.data.Dataset:
        variant = tf.raw_ops.TFRecordDataset(
            filenames=path, compression_type=compression, buffer_size=_READ_BUFFER_BYTES
        )  # `tf.data.TFRecordDataset` wraps this in a `flat_map`, which every record pays for.
        dataset = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        if suffixes:
            dataset = dataset.map(plain(lambda record: record + suffix))
        if not usable:
            return dataset
        numbered = dataset.take(readable).enumerate()
        good = numbered.filter(plain(lambda i, _: tf.reduce_all(tf.not_equal(i, bad[start:end]))))
        return good.map(plain(lambda _, record: record))

    if seed is None or len(files) == 1:
        return rows.flat_map(read)
    return shuffle(rows, len(files), seed, epoch).interleave(read, min(_OPEN_FILES, len(files)))


def map_batches(batches: tf.data.Dataset, finish: Callable[..., Any]) -> tf.data.Dataset:
    """Parses and decodes in order. Batches and images fill the cores, so no op splits up."""
    options = tf.data.Options()
    options.threading.max_intra_op_parallelism = 1
    return batches.map(finish, tf.data.AUTOTUNE, deterministic=True).with_options(options)


def mix(
    datasets: Sequence[tf.data.Dataset], weights: Sequence[float], seed: int
) -> tf.data.Dataset:
    """Draws each element from one of several endless datasets, in proportion to `weights`."""
    logits = tf.math.log(tf.constant([weights], tf.float64))

    @plain
    def draw(block: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_categorical(logits, 1024, tf.stack([seed, block]))[0]

    choices = tf.data.Dataset.range(2**62).map(draw).unbatch()
    return tf.data.Dataset.choose_from_datasets(datasets, choices)
