"""An export folder: numbered versions, as TensorFlow Serving reads them. Needs no TensorFlow."""

import contextlib
import os
import tempfile
import time
import uuid
from collections.abc import Callable

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ConfigError, ExportError
from tensor2robot.export import formats


def version_number(path: str) -> int | None:
    """The number that names a version's folder, or None for any other path."""
    name = os.path.basename(path)
    return int(name) if name.isascii() and name.isdigit() else None


def _numbered(export_dir: str) -> list[tuple[int, str]]:
    paths = [os.path.join(export_dir, name) for name in fs.list_dir(export_dir)]
    return sorted((n, path) for path in paths if (n := version_number(path)) is not None)


def list_versions(export_dir: PathLike) -> list[str]:
    """Returns the versions' folders, oldest first.

    Args:
      export_dir: A folder of versions. One that does not exist has none.
    """
    numbered = _numbered(fs.normalize(export_dir))
    return [path for _, path in numbered if _marker(path)]


def prune_versions(export_dir: PathLike, keep: int | None) -> None:
    """Deletes old versions.

    Args:
      keep: How many of the newest to keep. None keeps all.
    """
    if keep is None:
        return
    if keep < 1:
        raise ConfigError(f"Versions to keep: expected None, or 1 or more, found {keep}")
    for path in list_versions(export_dir)[:-keep]:
        if marker := _marker(path):  # It goes first, so that no reader lists half a version.
            fs.remove(os.path.join(path, marker))
        fs.remove(path)


def write_version(export_dir: PathLike, write: Callable[[str], None]) -> str:
    """Has `write` fill a local folder, then makes that the newest version and returns it."""
    export_dir = fs.normalize(export_dir)
    try:
        if _marker(export_dir):
            raise ExportError(
                f"{export_dir} is itself an export. Name the folder of versions, or a new one."
            )
        return (_upload if fs.is_remote(export_dir) else _rename)(export_dir, write)
    except OSError as error:
        raise ExportError(f"Cannot write an export in {export_dir}: {error}") from error


def _marker(folder: str) -> str | None:
    """The file that makes `folder` an export."""
    try:
        format = formats.in_folder(folder)
    except FileNotFoundError:  # It was pruned just now.
        return None
    return format.module.FILENAME if format else None


def _next_version(export_dir: str) -> str:
    number = max([int(time.time()), *(n + 1 for n, _ in _numbered(export_dir))])
    return os.path.join(export_dir, str(number))


def _rename(export_dir: str, write: Callable[[str], None]) -> str:
    partial = os.path.join(export_dir, f".tmp-{uuid.uuid4().hex[:8]}")
    try:
        fs.make_dirs(partial)
        write(partial)
        for name in fs.list_files(partial):
            fs.flush(os.path.join(partial, name))
        while True:
            try:
                fs.rename(partial, path := _next_version(export_dir))
                return path
            except OSError:
                if not fs.exists(path):  # Otherwise another writer took the number first.
                    raise
    finally:
        with contextlib.suppress(OSError):
            fs.remove(partial)


def _upload(export_dir: str, write: Callable[[str], None]) -> str:
    """An object store cannot rename a folder, so the file that marks a version goes last."""
    with tempfile.TemporaryDirectory() as partial:
        write(partial)
        path, marker = _next_version(export_dir), _marker(partial)
        for name in sorted(fs.list_files(partial), key=lambda name: name == marker):
            fs.make_dirs(os.path.dirname(target := os.path.join(path, name)))
            fs.copy(os.path.join(partial, name), target)
    return path
