"""Pipelines of serialised records, and finding the record at which one failed."""

import concurrent.futures
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf
from tqdm import tqdm

from tensor2robot.data.framing import RecordFile, record_sizes, verified_records
from tensor2robot.data.storage import format_count
from tensor2robot.errors import DataError, T2RError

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


T = TypeVar("T")

_log = logging.getLogger(__name__)

# TensorFlow quotes a malformed record in its message, and then fails to decode that message.
READ_ERRORS = (tf.errors.OpError, UnicodeDecodeError)

_CHUNK_RECORDS, _CHUNK_BYTES = 64, 2**21
_EARLY_RECORDS, _EARLY_BYTES = 500_000, 2**26


class Fault(NamedTuple):
    """A record that cannot be used. If `ends_file`, nor can those after it."""

    number: int
    error: DataError
    ends_file: bool = False


def eagerly(function: Callable[[], T]) -> T:
    """Calls `function` in eager mode, even while an Estimator builds its graph."""
    if tf.executing_eagerly():
        return function()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # The mode belongs to the thread.
        return pool.submit(function).result()


def check_framing(files: Sequence[RecordFile]) -> None:
    """Finds truncation and oversized records before reading starts, as far as that is quick."""
    records = cost = 0
    for file in files:
        for size in record_sizes(file):
            records += 1
            if file.is_streamed:
                cost += size
            if records > _EARLY_RECORDS or cost > _EARLY_BYTES:
                return


def find_faults(
    file: RecordFile,
    read: Callable[[list[bytes]], Any],
    explain: Callable[[RecordFile, int, bytes, Any], DataError],
) -> Iterator[Fault]:
    """Yields a file's faults in order. `read` fails on a batch as the pipeline would."""

    def failure(records: list[bytes]) -> Any:
        try:
            read(records)
        except READ_ERRORS as error:
            return error
        return None

    def faults(start: int, records: list[bytes]) -> Iterator[Fault]:
        if not records or not failure(records):
            return
        for number, record in enumerate(records, start):
            if error := failure([record]):
                yield Fault(number, explain(file, number, record, error))

    start, chunk, damage = 0, [], None
    try:
        for record in verified_records(file):
            chunk.append(record)
            if len(chunk) == _CHUNK_RECORDS or sum(map(len, chunk)) > _CHUNK_BYTES:
                yield from faults(start, chunk)
                start, chunk = start + len(chunk), []
    except DataError as error:
        damage = error
    yield from faults(start, chunk)
    if damage:
        yield Fault(start + len(chunk), damage, ends_file=True)


def find_usable(
    files: Sequence[RecordFile], faults_of: Callable[[RecordFile], Iterator[Fault]]
) -> tuple[dict[RecordFile, Usable], int]:
    """Reads everything once. Returns what is usable of each faulty file, and the number lost."""
    usable, errors, total, lost = {}, [], 0, 0
    for file in tqdm(files, "Looking for bad records", unit="file", delay=2, disable=None):
        faults, count = list(faults_of(file)), _count(file)
        total += count
        if faults:
            bad = tuple(fault.number for fault in faults if not fault.ends_file)
            readable = faults[-1].number if faults[-1].ends_file else count
            usable[file] = Usable(readable, bad)
            lost += len(bad) + count - readable
            errors.append(faults[0].error)
    if errors and lost == total:
        raise DataError(f"Every record is bad, so none is left to read. The first: {errors[0]}")
    if errors:
        _log.warning(
            f"Skipping {format_count(lost, 'bad record')} of {total}, in {len(usable)} of "
            f"{len(files)} files. The first: {errors[0]}"
        )
    return usable, lost


def _count(file: RecordFile) -> int:
    """How many records a file has, counting a damaged end as one."""
    count = 0
    try:
        for _ in record_sizes(file):
            count += 1
    except DataError:
        return count + 1
    return count


class ExplainedDataset(tf.data.Dataset):
    """A dataset whose failures, in a Python loop, are errors that name the file and the record."""

    def __init__(self, dataset: tf.data.Dataset, explain: Callable[[], T2RError | None]) -> None:
        self._dataset, self._explain = dataset, explain
        super().__init__(tf.data.experimental.to_variant(dataset))

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._dataset]

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec

    def __iter__(self) -> Any:
        return self._elements() if tf.executing_eagerly() else iter(self._dataset)

    def _elements(self) -> Iterator[Any]:
        try:
            yield from self._dataset
        except READ_ERRORS as error:
            raise self._explain() or error from None
