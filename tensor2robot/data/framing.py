"""The TFRecord container, read by hand for two things that TensorFlow's reader cannot give.

Errors: that reader allocates whatever length a header claims, and gives no record's number when a
file is damaged. Speed: it cannot pass over a record or seek to one, as drawing tasks must. This one
also runs on a robot, which has no TensorFlow. Training reads batches with TensorFlow's own.

A record is its length (8 bytes), a checksum of that (4), its data, and a checksum of the data (4).
"""

import collections
import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import google_crc32c

from tensor2robot._internal import fs
from tensor2robot.data.storage import DataLimits
from tensor2robot.errors import DataError

NOT_A_RECORD_FILE = (
    "expected a TFRecord file (plain, GZIP or ZLIB), found another kind of file or a corrupt start"
)
HEADER, FOOTER = 12, 4
WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}

_CHUNK = 2**16
_IGNORED = re.compile(r"^\.|^__MACOSX$|~$|\.(bak|orig|part|partial|crdownload|gstmp|tmp)$", re.I)
_SHARD_NUMBER = re.compile(r"\d+-of-(?P<count>\d+)(?=\.|$)")
_SKIP_ADVICE = "Copy the file again, or set skip_bad_records=True to read what comes before."


class RecordFile(NamedTuple):
    """A TFRecord file.

    Attributes:
      compression: "", "GZIP" or "ZLIB", as `TFRecordDataset` takes it.
      size: In bytes, when it was found.
      folder: Where a sidecar may describe it.
      num_records: How many records the sidecar says that it has, if it says.
    """

    path: str
    compression: str
    size: int
    folder: str
    num_records: int | None = None

    @property
    def is_streamed(self) -> bool:
        """Whether passing over a record means reading it. A local plain file can seek."""
        return bool(self.compression) or fs.is_remote(self.path)


def is_ignored(name: str) -> bool:
    """Whether a file's name says that it is hidden, a backup or unfinished."""
    return bool(_IGNORED.search(name))


def check_shards(where: str, paths: Iterable[str], expected: int = 0) -> None:
    """Raises unless files named like `00003-of-00016` are one whole set, or `expected` are here."""
    sets = collections.Counter[tuple[str, int]]()
    for name in map(os.path.basename, paths):
        if number := _SHARD_NUMBER.search(name):
            sets[name[: number.start()], int(number["count"])] += 1
        elif expected:
            sets["", expected] += 1
    for (start, count), found in sets.items():
        if len(counts := [n for other, n in sets if other == start]) > 1:
            raise DataError(
                f"{where}: expected one set of shards {start}*, found sets of {counts}, which may "
                "repeat each other. Remove those that an earlier run left."
            )
        if found < count:
            raise DataError(
                f"{where} has {found} of its {count} shards. Copy the rest, or name those that are "
                f"there with a glob, such as {start}*."
            )


def checksum(data: bytes) -> bytes:
    """The four bytes that follow a length or a record."""
    crc = google_crc32c.value(data)
    return int((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def framed(record: bytes) -> tuple[bytes, bytes, bytes]:
    """A record between its header and its footer."""
    length = len(record).to_bytes(8, "little")
    return length + checksum(length), record, checksum(record)


def _is_header(header: bytes) -> bool:
    return header[8:HEADER] == checksum(header[:8])


def open_binary(path: str) -> IO[bytes]:
    """Opens a file to read, or raises a `DataError`."""
    try:
        return fs.open_file(path)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}") from error


def find_compression(path: str) -> str | None:
    """Tells a TFRecord file's compression by its content. None: it is no TFRecord file."""
    with open_binary(path) as file:
        start = file.read(4096)
    if not start or _is_header(start):
        return ""
    for compression, window_bits in WINDOW_BITS.items():
        inflater = zlib.decompressobj(window_bits)
        with contextlib.suppress(zlib.error):
            header = inflater.decompress(start, HEADER)
            if _is_header(header) or (inflater.eof and not header):
                return compression
    return None


class _ZlibReader(io.RawIOBase):
    """What `gzip.GzipFile` is to GZIP; the standard library has none for ZLIB."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._inflater = file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data and not self._inflater.eof:
            compressed = self._inflater.unconsumed_tail or self._file.read(_CHUNK)
            data = self._inflater.decompress(compressed, len(buffer))
            if not compressed and not data:
                raise EOFError
        buffer[: len(data)] = data
        return len(data)


def _walk(file: RecordFile, keep_data: bool) -> Iterator[tuple[int, bytes, bytes]]:
    """Yields each record's size, its data if that is kept, and its checksum."""
    limit, index = DataLimits().max_record_bytes, 0

    def damaged(problem: str) -> DataError:
        return DataError(f"{file.path}, record {index}: {problem}. {_SKIP_ADVICE}")

    with open_binary(file.path) as opened:
        stream: Any = opened
        if file.compression == "GZIP":
            stream = gzip.GzipFile(fileobj=opened, mode="rb")
        elif file.compression == "ZLIB":
            stream = io.BufferedReader(_ZlibReader(opened))
        try:
            while header := stream.read(HEADER):
                if len(header) < HEADER:
                    raise EOFError
                if not _is_header(header):
                    problem = "corrupt: its length fails its checksum"
                    raise damaged(problem if index else NOT_A_RECORD_FILE)
                size, data = int.from_bytes(header[:8], "little"), b""
                if size > limit:
                    raise DataError(
                        f"{file.path}, record {index}: expected at most {limit:,} bytes, found a "
                        f"length of {size:,}. If that is right, raise DataLimits.max_record_bytes."
                    )
                if keep_data or file.compression:
                    data = stream.read(size)
                else:
                    stream.seek(size, io.SEEK_CUR)
                if len(footer := stream.read(FOOTER)) < FOOTER:
                    raise EOFError
                if keep_data and footer != checksum(data):
                    raise damaged("corrupt: its data fails its checksum")
                yield size, data, footer
                index += 1
        except EOFError:
            raise damaged("truncated: the file ends inside this record") from None
        except (zlib.error, gzip.BadGzipFile) as error:
            raise damaged(f"corrupt {file.compression} data ({error})") from error
    if file.num_records not in (None, index):
        raise DataError(
            f"{file.path}: expected the {file.num_records} records that its data set's description "
            f"lists, found {index}. {_SKIP_ADVICE}"
        )


def record_marks(file: RecordFile) -> Iterator[tuple[int, bytes]]:
    """Yields each record's size and stored checksum, without reading a plain file's data."""
    return ((size, footer) for size, _, footer in _walk(file, keep_data=False))


def record_sizes(file: RecordFile) -> Iterator[int]:
    """Yields each record's size in bytes. Raises at a damaged frame, or past the limit."""
    return (size for size, _ in record_marks(file))


def verified_records(file: RecordFile) -> Iterator[bytes]:
    """Yields each record that passes its checksums, and raises at the first that does not."""
    return (data for _, data, _ in _walk(file, keep_data=True))
