"""Reading a ROS 1 bag or an MCAP file from front to back, where `rosbags` cannot read it.

That library needs the index which a recorder writes last, and reads only ROS 2 from MCAP.
"""

import bz2
import contextlib
import io
import struct
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from tensor2robot.data.importers import files
from tensor2robot.errors import import_extra

_MCAP_MAGIC, _BAG_MAGIC = b"\x89MCAP0\r\n", b"#ROSBAG V2.0\n"
_MCAP_SCHEMA, _MCAP_CHANNEL, _MCAP_MESSAGE, _MCAP_CHUNK = 3, 4, 5, 6
_BAG_MESSAGE, _BAG_CHUNK, _BAG_CONNECTION = b"\2", b"\5", b"\7"


class Connection(NamedTuple):
    """A topic, with the fields that `rosbags` gives its own."""

    topic: str
    msgtype: str
    msgdef: str


_Messages = Iterator[tuple[Connection, int, bytes]]


class ScannedBag:
    """The messages of a file, or of a folder's files, as far as each is whole."""

    def __init__(self, path: Path) -> None:
        self._paths = [file for file in files.walk(path) if file.is_file()]
        self._known: dict[Connection, Connection] = {}
        self.is_ros1 = self.is_cut = False
        self.start_time = self.end_time = 0
        for _, time, _ in self.messages():
            self.start_time, self.end_time = self.start_time or time, time
        self.connections = list(self._known) if self.end_time else []

    def messages(self, connections: Collection[Connection] | None = None) -> _Messages:
        for path in self._paths:
            # Damage ends a file, and each decompressor has an error of its own for it.
            with path.open("rb") as file, contextlib.suppress(Exception):
                for connection, time, data in self._read_file(file):
                    connection = self._known.setdefault(connection, connection)
                    if connections is None or connection in connections:
                        yield connection, time, data

    def _read_file(self, file: IO[bytes]) -> _Messages:
        start = file.read(len(_BAG_MAGIC))
        if start == _BAG_MAGIC:
            self.is_ros1 = self.is_cut = True
            yield from _read_bag(file, {})
        elif start.startswith(_MCAP_MAGIC):
            file.seek(-len(_MCAP_MAGIC), io.SEEK_END)
            self.is_cut |= file.read() != _MCAP_MAGIC
            file.seek(len(_MCAP_MAGIC) + 9)  # The header's record begins with the profile.
            self.is_ros1 = _read_sized(file) == b"ros1"
            file.seek(len(_MCAP_MAGIC))
            yield from _read_mcap(file, {}, {})


def _read_sized(file: IO[bytes], width: int = 4) -> bytes:
    """Reads a length, and then that many bytes."""
    size = int.from_bytes(file.read(width), "little")
    if len(data := file.read(size)) < size:
        raise EOFError
    return data


def _decompress(data: bytes, method: bytes) -> IO[bytes]:
    storage = import_extra("rosbags.rosbag2.storage_mcap", "rosbag", "Reading ROS bags")
    if method == b"bz2":
        return io.BytesIO(bz2.decompress(data))
    return io.BytesIO(storage.DECOMPRESSORS[method.decode()](data, 0))


def _connect(topic: bytes, kind: bytes, definition: bytes) -> Connection:
    parts = kind.decode().split("/")
    return Connection(topic.decode(), f"{parts[0]}/msg/{parts[-1]}", definition.decode())


def _read_mcap(
    file: IO[bytes], schemas: dict[bytes, tuple[bytes, bytes]], channels: dict[bytes, Connection]
) -> _Messages:
    while code := file.read(1):
        if code[0] == _MCAP_CHUNK:
            checksum, method = file.read(36)[-4:], _read_sized(file)
            if not method:  # Its records follow, and those before a cut can be read.
                file.read(8)
                continue
            chunk = _decompress(_read_sized(file, 8), method)
            if any(checksum) and zlib.crc32(chunk.read()).to_bytes(4, "little") != checksum:
                raise EOFError
            chunk.seek(0)
            yield from _read_mcap(chunk, schemas, channels)
            continue
        record = io.BytesIO(_read_sized(file, 8))
        number = record.read(2)
        if code[0] == _MCAP_SCHEMA:
            name, _, definition = (_read_sized(record) for _ in range(3))
            schemas[number] = name, definition
        elif code[0] == _MCAP_CHANNEL:
            name, definition = schemas.get(record.read(2), (b"", b""))
            channels[number] = _connect(_read_sized(record), name, definition)
        elif code[0] == _MCAP_MESSAGE:
            _, time, _ = struct.unpack("<IQQ", record.read(20))
            yield channels[number], time, record.read()


def _parse_header(data: bytes) -> dict[bytes, bytes]:
    header, fields = io.BytesIO(data), {}
    while field := _read_sized(header):
        name, _, fields[name] = field.partition(b"=")
    return fields


def _read_bag(file: IO[bytes], connections: dict[bytes, Connection]) -> _Messages:
    while header := _parse_header(_read_sized(file)):
        if header[b"op"] == _BAG_CHUNK and header[b"compression"] == b"none":
            file.read(4)  # Its records follow, and those before a cut can be read.
            continue
        data = _read_sized(file)
        if header[b"op"] == _BAG_CHUNK:
            yield from _read_bag(_decompress(data, header[b"compression"]), connections)
        elif header[b"op"] == _BAG_CONNECTION:
            fields = _parse_header(data)
            kind, definition = fields[b"type"], fields[b"message_definition"]
            connections[header[b"conn"]] = _connect(header[b"topic"], kind, definition)
        elif header[b"op"] == _BAG_MESSAGE:
            seconds, nanoseconds = struct.unpack("<II", header[b"time"])
            yield connections[header[b"conn"]], seconds * 10**9 + nanoseconds, data
