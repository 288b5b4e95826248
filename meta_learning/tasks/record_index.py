"""Where each record of a data set lies, so that any of them can be read without the others."""

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from tqdm import tqdm

from tensor2robot.data.framing import (
    FOOTER,
    HEADER,
    RecordFile,
    checksum,
    open_binary,
    verified_records,
)
from tensor2robot.errors import DataError


class Place(NamedTuple):
    """One record. In a compressed file, `offset` is into the index's uncompressed copy."""

    file: RecordFile
    number: int
    offset: int
    size: int
    checksum: bytes

    def __str__(self) -> str:
        return f"{self.file.path}, record {self.number}"


class RecordIndex:
    """Scans files once, then reads records by `Place`, from any thread.

    A compressed file cannot be entered part-way, so its records are copied to a temporary file.
    """

    def __init__(self) -> None:
        self._copy: IO[bytes] | None = None
        self._lock = threading.Lock()

    def scan(self, files: Sequence[RecordFile]) -> Iterator[tuple[Place, bytes]]:
        """Yields every record with its place. Raises at the first that is damaged."""
        for file in tqdm(files, "Indexing tasks", unit="file", delay=2, disable=None):
            position = 0
            for number, record in enumerate(verified_records(file)):
                offset = self._keep(record) if file.compression else position + HEADER
                position += HEADER + len(record) + FOOTER
                yield Place(file, number, offset, len(record), checksum(record)), record

    def _keep(self, record: bytes) -> int:
        try:
            if self._copy is None:
                self._copy = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._copy.close)
            offset = self._copy.seek(0, 2)
            self._copy.write(record)
        except OSError as error:
            raise DataError(
                f"Cannot unpack compressed records in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a larger disk, or store the records uncompressed."
            ) from error
        return offset

    def read(self, places: Sequence[Place]) -> list[bytes]:
        """Returns the records, in the order asked for."""
        records = []
        for place in places:
            with self._open(place.file) as stream:
                stream.seek(place.offset)
                record = stream.read(place.size)
            if checksum(record) != place.checksum:
                raise DataError(f"{place}: it has changed since it was indexed. Start again.")
            records.append(record)
        return records

    @contextlib.contextmanager
    def _open(self, file: RecordFile) -> Iterator[IO[bytes]]:
        if file.compression and self._copy:
            with self._lock:
                yield self._copy
        else:
            with open_binary(file.path) as stream:
                yield stream
