"""Files and folders, local or in an object store, through fsspec.

Paths stay strings, since TensorFlow's ops take them, and are joined with `os.path.join`. Every
function takes a path as a person types it, and only `glob` gives `*?[]` a meaning. Unless it says
otherwise, a failure raises `OSError`.
"""

import contextlib
import errno
import fnmatch
import functools
import io
import json
import os
import shutil
import tempfile
import urllib.parse
import uuid
from collections.abc import Iterator, Mapping
from typing import IO, Any

from tensor2robot.errors import ConfigError, MissingExtraError, T2RError

PathLike = str | os.PathLike[str]

_WILDCARDS = frozenset("*?[]\\")


def normalize(path: PathLike) -> str:
    """The spelling that TensorFlow and `open` take: no `~`, `file://` or trailing slash."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ConfigError(f"Expected a path, found {path!r}")
    path = os.fspath(path)
    scheme, rest = _split(path)
    if scheme == "file":
        path = urllib.parse.unquote(rest.removeprefix("localhost"), errors="surrogateescape")
    elif scheme:
        return f"{scheme}://{rest.rstrip('/')}"
    path = os.path.expanduser(path)
    return path.rstrip("/" + os.sep) or path


def is_remote(path: PathLike) -> bool:
    """Whether a path is a URL of something other than a local file."""
    return _split(os.fspath(path))[0] not in ("", "file")


def has_suffix(path: PathLike, *suffixes: str) -> bool:
    """Whether a path ends in one of these lower-case suffixes, in any letter case."""
    return normalize(path).lower().endswith(suffixes)


def _split(path: str) -> tuple[str, str]:
    scheme, separator, rest = path.partition("://")
    return (scheme.lower(), rest) if separator and scheme.isalnum() else ("", path)


def _locate(path: PathLike) -> tuple[Any, str]:
    """A path's fsspec file system, and its name there."""
    import fsspec  # Here, so that `t2r --help` does not wait for it.

    path = normalize(path)
    scheme = _split(path)[0]
    if not scheme:
        return fsspec.filesystem("file"), os.path.abspath(path)
    try:
        if scheme in ("gs", "ram"):
            return _tensorflow_file_system(), path
        return fsspec.filesystem(scheme, use_listings_cache=False), path
    except ImportError as error:
        raise MissingExtraError(f"Cannot open {path}: {error}") from error
    except ValueError as error:
        raise ConfigError(f"Cannot open {path}: {error}") from error


@functools.cache
def _tensorflow_file_system() -> Any:
    """`gs://` and `ram://` for fsspec, so that we see the very files that TensorFlow's ops do."""
    import fsspec
    import tensorflow as tf

    gfile = tf.io.gfile

    @contextlib.contextmanager
    def os_errors() -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            is_missing = isinstance(error, tf.errors.NotFoundError)
            raise OSError(errno.ENOENT if is_missing else errno.EIO, error.message) from error

    class File(tf.io.gfile.GFile):
        read = os_errors()(gfile.GFile.read)
        write = os_errors()(gfile.GFile.write)
        close = os_errors()(gfile.GFile.close)

    class FileSystem(fsspec.AbstractFileSystem):
        rm_file = staticmethod(os_errors()(gfile.remove))
        rmdir = staticmethod(os_errors()(gfile.rmtree))

        @os_errors()
        def info(self, path: str) -> dict[str, Any]:
            if gfile.isdir(path):
                return {"name": path, "type": "directory", "size": 0}
            status = gfile.stat(path)
            return {"name": path, "type": "file", "size": status.length, "mtime": status.mtime_nsec}

        @os_errors()
        def ls(self, path: str, detail: bool = False) -> list[str]:
            return [os.path.join(path, name) for name in gfile.listdir(path)]

        @os_errors()
        def makedirs(self, path: str, exist_ok: bool = True) -> None:
            gfile.makedirs(path)

        def open(self, path: str, mode: str = "rb") -> Any:
            file = File(path, mode)
            if mode == "wb":
                file.write(b"")  # It is made only by its first write.
            return file

    return FileSystem()


def split_paths(text: PathLike) -> list[str]:
    """One path if it exists as it is written, and otherwise those between its commas."""
    if exists(text):
        return [os.fspath(text)]
    return [part.strip() for part in os.fspath(text).split(",") if part.strip()]


def exists(path: PathLike) -> bool:
    """Whether there is a file or a folder."""
    system, name = _locate(path)
    return bool(system.exists(name))


def is_dir(path: PathLike) -> bool:
    """Whether there is a folder."""
    system, name = _locate(path)
    return bool(system.isdir(name))


def size(path: PathLike) -> int:
    """A file's length in bytes."""
    system, name = _locate(path)
    return int(system.size(name))


def stamp(path: PathLike) -> str:
    """Text that changes whenever a file is written again, even at the same size."""
    system, name = _locate(path)
    return str(system.ukey(name))


def list_dir(folder: PathLike) -> list[str]:
    """The sorted names in a folder. A folder that is not there has none."""
    if not is_dir(folder):
        return []
    system, name = _locate(folder)
    return sorted(os.path.basename(path.rstrip("/")) for path in system.ls(name, detail=False))


def list_files(folder: PathLike) -> list[str]:
    """The sorted files at every depth of a folder, relative to it."""
    found = []
    for name in list_dir(folder):
        path = os.path.join(folder, name)
        found += [f"{name}/{inner}" for inner in list_files(path)] if is_dir(path) else [name]
    return found


def glob(pattern: PathLike) -> list[str]:
    """The sorted matches. A part that exists as it is written, such as `lr[0.1]`, is no pattern."""
    pattern = normalize(pattern)
    if exists(pattern):
        return [pattern]
    if _WILDCARDS.isdisjoint(pattern):
        return []
    parent, part = os.path.split(pattern)
    found = []
    for folder in glob(parent):
        names = list_dir(folder)
        matches = [part] if part in names else fnmatch.filter(names, part)
        found += [os.path.join(folder, name) for name in matches]
    return found


def make_dirs(folder: PathLike) -> None:
    """Makes a folder and its parents, unless they are there."""
    system, name = _locate(folder)
    system.makedirs(name, exist_ok=True)


def remove(path: PathLike) -> None:
    """Deletes a file, or a folder with all that it holds, if it is there."""
    system, name = _locate(path)
    with contextlib.suppress(FileNotFoundError):
        if not system.isdir(name) or os.path.islink(name):
            system.rm_file(name)
            return
        for child in list_dir(path):  # fsspec's own `rm` would take the name for a pattern.
            remove(os.path.join(path, child))
        system.rmdir(name)


def copy(source: PathLike, target: PathLike) -> None:
    """Copies a file, or what a folder holds, within a file system or between two."""
    if is_dir(source):
        make_dirs(target)
        for name in list_dir(source):
            copy(os.path.join(source, name), os.path.join(target, name))
        return
    with open_file(source) as reader, open_file(target, "wb") as writer:
        shutil.copyfileobj(reader, writer)


def rename(source: PathLike, target: PathLike) -> None:
    """Moves a file over any that is there, or a folder to a new name.

    Locally that is one step. An object store shows a folder's files one by one.
    """
    if is_remote(source) or is_remote(target):
        copy(source, target)
        remove(source)
    else:
        os.replace(normalize(source), normalize(target))


def open_file(path: PathLike, mode: str = "rb") -> IO[bytes]:
    """Opens a file to read ("rb") or to write ("wb")."""
    system, name = _locate(path)
    file: IO[bytes] = system.open(name, mode)
    return file


@contextlib.contextmanager
def without_wildcards(folder: PathLike) -> Iterator[str]:
    """Yields a name of a folder for TensorFlow, which takes UTF-8 alone and may see a pattern."""
    folder = normalize(folder)
    is_plain = folder.isprintable() and _WILDCARDS.isdisjoint(folder.replace(os.sep, "/"))
    if is_plain or is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        os.symlink(os.path.abspath(folder), link := os.path.join(temporary, "folder"))
        yield link


def read_bytes(path: PathLike, error: type[T2RError] = ConfigError) -> bytes:
    """Reads a whole file. Failures raise `error`."""
    try:
        with open_file(path) as file:
            return file.read()
    except OSError as cause:
        raise error(f"Cannot read {os.fspath(path)}: {cause.strerror or cause}") from cause


def read_text(path: PathLike, error: type[T2RError] = ConfigError) -> str:
    """Reads UTF-8, with or without a BOM and with any line ending. Failures raise `error`."""
    data = read_bytes(path, error)
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as cause:
        line = data.count(b"\n", 0, cause.start) + 1
        raise error(f"{path}, line {line}: expected UTF-8 text. Save it as UTF-8.") from cause


def read_json(path: PathLike, error: type[T2RError], format_version: int | None = None) -> Any:
    """Reads JSON. With `format_version`, it is a file of ours, of that version or an older one."""
    try:
        data = json.loads(read_text(path, error))
    except json.JSONDecodeError as cause:
        raise error(f"{path}, line {cause.lineno}: not valid JSON ({cause.msg})") from cause
    if format_version is not None:
        found = data.get("format_version") if isinstance(data, dict) else None
        if not isinstance(found, int):
            raise error(f"{path}: expected a format_version, found none. It may be damaged.")
        if found > format_version:
            raise error(
                f"{path}: expected format version {format_version} or older, found {found}. "
                "Upgrade Tensor2Robot to read it."
            )
    return data


def flush(path: PathLike) -> None:
    """Waits until a written file would survive a power cut."""
    if not is_remote(path):
        with open(normalize(path), "r+b") as file:
            os.fsync(file.fileno())


def write_bytes(path: PathLike, data: bytes) -> None:
    """Writes a file, and makes its folder. A reader sees the old file or the new, never a part."""
    folder = os.path.dirname(normalize(path))
    partial = os.path.join(folder, f".{uuid.uuid4().hex[:8]}.tmp")
    make_dirs(folder)
    try:
        with open_file(partial, "wb") as file:
            file.write(data)
        flush(partial)
        rename(partial, path)
    finally:
        remove(partial)


def write_text(path: PathLike, text: str) -> None:
    """Writes UTF-8, as `write_bytes` does."""
    write_bytes(path, text.encode(errors="backslashreplace"))  # A file's name need not be UTF-8.


def write_json(path: PathLike, data: Mapping[str, Any], format_version: int) -> None:
    """Writes `data` with its format version, as `write_text` does."""
    versioned = {"format_version": format_version, **data}
    write_text(path, json.dumps(versioned, indent=2, ensure_ascii=False) + "\n")
