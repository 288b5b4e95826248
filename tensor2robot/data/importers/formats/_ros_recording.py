"""One recording's messages, from bags of ROS 1 or 2, with no ROS installed."""

import bz2
import contextlib
import functools
import io
import re
import struct
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from tensor2robot.data.importers import files
from tensor2robot.data.importers.episode import note
from tensor2robot.data.importers.formats._ros_messages import Field, read_fields
from tensor2robot.errors import DataError, import_extra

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
    """The messages of a file, or of a folder's files, as far as each is whole.

    `rosbags` needs the index that a recorder writes last, and reads only ROS 2 from MCAP.
    """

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


_MAX_SPLIT_GAP = 250_000_000  # Nanoseconds. Starting a new recorder takes longer.
_SPLIT_NAME = re.compile(r"(.*?)_?(?:\d{4}(?:-\d\d){5})?_(\d+)")


def _rosbags(module: str) -> Any:
    return import_extra(f"rosbags.{module}", "rosbag", "Reading ROS bags")


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    """Opens a bag by its index. One that has none, or is ROS 1's in MCAP, is read in order."""
    reader_class = _rosbags("rosbag1" if is_ros1_file(path) else "rosbag2").Reader
    with contextlib.ExitStack() as stack:
        try:
            reader = stack.enter_context(reader_class(path))
        except Exception as error:  # The readers, SQLite and each decompressor have their own.
            reader = ScannedBag(path)
            if not reader.connections:
                raise DataError(f"expected a whole bag, found an error: {error}") from error
        yield reader


def group_splits(bags: Mapping[Path, str], join_splits: bool) -> list[list[Path]]:
    """Joins NAME_0, NAME_1, ... where each begins as the one before it ends."""
    groups: list[list[Path]] = []
    expected, end = None, 0
    for path in bags:
        match = _SPLIT_NAME.fullmatch(path.stem) if join_splits and path.is_file() else None
        place = match and (path.parent, match[1], int(match[2]))
        follows = False
        if place and (place == expected or not place[2]):
            with contextlib.suppress(DataError), _open(path) as reader:
                follows = place == expected and abs(reader.start_time - end) < _MAX_SPLIT_GAP
                end = reader.end_time
        if follows:
            groups[-1].append(path)
            note(
                "joined to the bags that go on from it (--no-join_splits keeps them apart)",
                bags[groups[-1][0]],
            )
        else:
            groups.append([path])
        expected = (*place[:2], place[2] + 1) if place and (follows or not place[2]) else None
    return groups


@functools.lru_cache(256)
def _types(kind: str, definition: str, is_idl: bool) -> Any:
    """The types of one definition. Each topic has its own, so a bad one spoils no other."""
    typesys = _rosbags("typesys")
    store = typesys.get_typestore(typesys.Stores.EMPTY)
    if not is_idl:
        store.register(typesys.get_types_from_msg(definition, kind))
    for text in re.split(r"^=+\nIDL: .*\n", definition, flags=re.MULTILINE) if is_idl else ():
        store.register(typesys.get_types_from_idl(text) if text.strip() else {})
    return store


@functools.cache
def _standard_types() -> Any:
    """Those of Humble, the last release whose bags hold no definitions."""
    typesys = _rosbags("typesys")
    return typesys.get_typestore(typesys.Stores.ROS2_HUMBLE)


def _connections(reader: Any, path: Path, name: str) -> list[Any]:
    """A bag's connections, as the files that hold its messages describe them.

    Given those of metadata.yaml, `rosbags` passes over each topic whose quality of service is
    written otherwise there.
    """
    if isinstance(reader, ScannedBag) and reader.is_cut:
        note("it has no end, as when a recorder is killed; read as far as it is whole", name)
    if isinstance(reader, ScannedBag) or not path.is_dir():
        return list(reader.connections)
    storages = reader.storage.storages
    connections = [connection for storage in storages for connection in storage.connections]
    if (count := sum(connection.msgcount for connection in connections)) < reader.message_count:
        note(f"{count:,} messages, where metadata.yaml says {reader.message_count:,}", name)
    if sum(map(is_ros2_file, files.walk(path))) > len(storages):
        note("left out files that its metadata.yaml does not list; remove it to read them", name)
    return connections


def is_ros1_file(path: Path) -> bool:
    return path.name.lower().removesuffix(".active").endswith(".bag")


def is_ros2_file(path: Path) -> bool:
    return path.name.lower().removesuffix(".zstd").endswith((".db3", ".mcap"))


class Recording:
    """The bags of one recording, in order."""

    def __init__(self, paths: Sequence[Path], name: str, stack: contextlib.ExitStack) -> None:
        readers = {path: stack.enter_context(_open(path)) for path in paths}
        self._bags = [(bag, _connections(bag, path, name)) for path, bag in readers.items()]
        self._is_ros1 = is_ros1_file(paths[0]) or getattr(readers[paths[0]], "is_ros1", False)
        self._stores: dict[int, Any] = {}
        self.types = {c.topic: c.msgtype for _, connections in self._bags for c in connections}

    def messages(self, topics: Collection[str]) -> Iterator[tuple[str, int, list[Field]]]:
        """Yields each message's topic, the nanosecond at which it was received, and its fields."""
        for reader, known in self._bags:
            connections = [c for c in known if c.topic in topics]
            if not connections:
                continue
            try:
                for connection, time, data in reader.messages(connections):
                    yield connection.topic, time, self._read_fields(connection, data)
            except Exception as error:
                raise DataError(f"expected a whole bag, found an error: {error}") from error

    def _read_fields(self, connection: Any, data: bytes) -> list[Field]:
        kind = connection.msgtype
        if id(connection) not in self._stores:
            self._stores[id(connection)] = self._store(connection, data)
        if (store := self._stores[id(connection)]) is None:
            return [Field("", DataError(f"the bag has no usable definition of {kind}"))]
        try:
            return list(read_fields(self._decode(store, data, kind), store.fielddefs))
        except Exception:
            return [Field("", DataError(f"a message is not a whole {kind}"))]

    def _store(self, connection: Any, data: bytes) -> Any:
        """The types that read a topic: the bag's own, or else the standard ones."""
        kind, definition = connection.msgtype, connection.msgdef
        text = getattr(definition, "data", definition)
        is_idl = "\nIDL: " in text or text.lstrip().startswith(("module ", "//", "#include"))
        makers: list[Any] = [functools.partial(_types, kind, text, is_idl)] if text else []
        if not self._is_ros1:
            makers.append(_standard_types)
        for make in makers:
            with contextlib.suppress(Exception):
                self._decode(make(), data, kind)
                return make()
        return None

    def _decode(self, store: Any, data: bytes, kind: str) -> Any:
        return (store.deserialize_ros1 if self._is_ros1 else store.deserialize_cdr)(data, kind)
