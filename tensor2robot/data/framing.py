"""The TFRecord container, read in Python: to tell its compression and to place its damage.

A record is its length (8 bytes), a checksum of that (4), its data, and a checksum of the data (4).
TensorFlow reads the bulk of the data and checks the second checksum; nothing here does.
"""

import contextlib
import gzip
import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tensor2robot.data.limits import DataLimits
from tensor2robot.errors import DataError

NOT_A_RECORD_FILE = (
    "expected a TFRecord file (plain, GZIP or ZLIB), found another kind of file or a corrupt start"
)

_HEADER, _FOOTER = 12, 4
_CHUNK = 2**16
_SKIP_ADVICE = "Copy the file again, or set skip_bad_records=True to read what comes before."


class RecordFile(NamedTuple):
    """A TFRecord file. `compression` is "", "GZIP" or "ZLIB", as `TFRecordDataset` takes it."""

    path: str
    compression: str


def damaged(file: RecordFile, index: int, problem: str) -> DataError:
    """The error for a file that cannot be read past a record."""
    return DataError(f"{file.path}, record {index}: {problem}. {_SKIP_ADVICE}")


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _is_header(header: bytes) -> bool:
    crc = 0xFFFFFFFF
    for byte in header[:8]:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    masked = (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
    return header[8:_HEADER] == struct.pack("<I", masked)


def open_binary(path: str) -> Any:
    """Opens any path that `tf.io.gfile` does."""
    try:
        return tf.io.gfile.GFile(path, "rb") if "://" in path else open(path, "rb")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}") from error


def find_compression(path: str) -> str | None:
    """Tells a TFRecord file's compression by its content. None: it is no TFRecord file."""
    with open_binary(path) as file:
        start = file.read(4096)
    if not start or _is_header(start):
        return ""
    for compression, window_bits in (("GZIP", 31), ("ZLIB", 15)):
        inflater = zlib.decompressobj(window_bits)
        with contextlib.suppress(zlib.error):
            header = inflater.decompress(start, _HEADER)
            if _is_header(header) or (inflater.eof and not header):
                return compression
    return None


class _ZlibReader(io.RawIOBase):
    """What `gzip.GzipFile` is to GZIP; the standard library has none for ZLIB."""

    def __init__(self, file: Any) -> None:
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


def _pass_over(stream: Any, size: int) -> int:
    """Reads `size` bytes without holding them, and returns how many there were."""
    passed = 0
    while passed < size and (chunk := stream.read(min(_CHUNK, size - passed))):
        passed += len(chunk)
    return passed


def _walk(file: RecordFile, keep_data: bool) -> Iterator[tuple[int, bytes]]:
    limit, index, offset = DataLimits().max_record_bytes, 0, 0
    file_size = tf.io.gfile.stat(file.path).length
    sound_headers = set()  # Lengths repeat, and a checksum in Python is slow.
    with open_binary(file.path) as stream:
        if file.compression == "GZIP":
            stream = gzip.GzipFile(fileobj=stream, mode="rb")
        elif file.compression == "ZLIB":
            stream = io.BufferedReader(_ZlibReader(stream))
        try:
            while header := stream.read(_HEADER):
                if len(header) < _HEADER:
                    raise EOFError
                if header not in sound_headers and not _is_header(header):
                    problem = "corrupt: its length fails its checksum"
                    raise damaged(file, index, problem if index else NOT_A_RECORD_FILE)
                sound_headers.add(header)
                size = int.from_bytes(header[:8], "little")
                if size > limit:
                    raise DataError(
                        f"{file.path}, record {index}: expected at most {limit:,} bytes, found a "
                        f"length of {size:,}. If that is right, raise DataLimits.max_record_bytes."
                    )
                offset += _HEADER + size + _FOOTER
                if not file.compression and offset > file_size:
                    raise EOFError
                data = stream.read(size) if keep_data else b""
                rest = size - len(data) + _FOOTER
                if not file.compression:
                    stream.seek(offset)
                elif _pass_over(stream, rest) < rest:
                    raise EOFError
                yield size, data
                index += 1
        except EOFError:
            raise damaged(file, index, "truncated: the file ends inside this record") from None
        except (zlib.error, gzip.BadGzipFile) as error:
            raise damaged(file, index, f"corrupt {file.compression} data ({error})") from error


def record_sizes(file: RecordFile) -> Iterator[int]:
    """Yields each record's size in bytes, holding none. Raises at damage or past the limit."""
    return (size for size, _ in _walk(file, keep_data=False))


def peek_records(file: RecordFile) -> Iterator[bytes]:
    """Yields each record, unverified. It runs no TensorFlow op, so it works in graph mode."""
    return (data for _, data in _walk(file, keep_data=True))


def verified_records(file: RecordFile) -> Iterator[bytes]:
    """Yields each record that passes its checksums, and raises at the first that does not."""
    reader = tf.data.TFRecordDataset(file.path, file.compression).as_numpy_iterator()
    for index, _ in enumerate(record_sizes(file)):
        try:
            record = next(reader)
        except (tf.errors.OpError, StopIteration) as error:
            raise damaged(file, index, "corrupt: its data fails its checksum") from error
        yield record
