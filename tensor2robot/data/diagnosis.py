"""Finding the records that cannot be read. Sound data never comes here, so it pays nothing."""

import concurrent.futures
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf
from tqdm import tqdm

from tensor2robot.data.framing import RecordFile, record_sizes, verified_records
from tensor2robot.data.storage import format_count
from tensor2robot.data.streams import Usable
from tensor2robot.errors import DataError, T2RError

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
