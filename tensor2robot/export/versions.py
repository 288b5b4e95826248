"""An export folder: numbered versions, as TensorFlow Serving reads them. Needs no TensorFlow."""

import contextlib
import os
import shutil
import time
import types
import uuid
from collections.abc import Callable
from typing import Any

from tensor2robot._files import PathLike
from tensor2robot.errors import ConfigError, ExportError

SAVED_MODEL_FILENAME = "saved_model.pb"
LITERT_FILENAME = "model.tflite"

_LOCAL = types.SimpleNamespace(
    exists=os.path.exists,
    isdir=os.path.isdir,
    listdir=os.listdir,
    makedirs=lambda path: os.makedirs(path, exist_ok=True),
    rename=os.rename,
    rmtree=shutil.rmtree,
)


def file_system(path: str) -> Any:
    """`tf.io.gfile` for a remote path, and its likeness for a local one."""
    if "://" not in path:
        return _LOCAL
    import tensorflow as tf

    return tf.io.gfile


def version_number(path: str) -> int | None:
    """The number that names a version's folder, or None for any other path."""
    name = os.path.basename(path.rstrip("/"))
    return int(name) if name.isascii() and name.isdigit() else None


def holds_model(folder: str) -> bool:
    """Whether `folder` is itself one export."""
    names = (SAVED_MODEL_FILENAME, LITERT_FILENAME)
    return any(file_system(folder).exists(os.path.join(folder, name)) for name in names)


def _numbered(export_dir: str) -> list[tuple[int, str]]:
    files = file_system(export_dir)
    names = files.listdir(export_dir) if files.isdir(export_dir) else []
    paths = [os.path.join(export_dir, name.rstrip("/")) for name in names]
    return sorted((n, path) for path in paths if (n := version_number(path)) is not None)


def list_versions(export_dir: PathLike) -> list[str]:
    """Returns the versions' folders, oldest first. A folder that does not exist has none."""
    return [path for _, path in _numbered(os.path.expanduser(export_dir)) if holds_model(path)]


def prune_versions(export_dir: PathLike, keep: int | None) -> None:
    """Deletes all but the newest `keep` versions. None keeps all."""
    if keep is None:
        return
    if keep < 1:
        raise ConfigError(f"Versions to keep: expected None, or 1 or more, found {keep}")
    for path in list_versions(export_dir)[:-keep]:
        doomed = _hidden(os.path.dirname(path))  # A reader must never meet half a version.
        file_system(path).rename(path, doomed)
        file_system(path).rmtree(doomed)


def write_version(export_dir: PathLike, write: Callable[[str], None]) -> str:
    """Has `write` fill a hidden folder, then makes that the newest version and returns it."""
    export_dir = os.path.expanduser(export_dir)
    files, partial = file_system(export_dir), _hidden(export_dir)
    if holds_model(export_dir):
        raise ExportError(
            f"{export_dir} is itself an export. Name the folder of versions, or a new one."
        )
    try:
        files.makedirs(partial)
        write(partial)
        return _publish(partial, export_dir)
    except OSError as error:
        raise ExportError(f"Cannot write an export in {export_dir}: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            if files.exists(partial):
                files.rmtree(partial)


def _publish(partial: str, export_dir: str) -> str:
    files = file_system(export_dir)
    while True:
        number = max([int(time.time()), *(n + 1 for n, _ in _numbered(export_dir))])
        path = os.path.join(export_dir, str(number))
        try:
            files.rename(partial, path)
            return path
        except OSError:
            if not files.exists(path):  # Otherwise another writer took the number first.
                raise


def _hidden(export_dir: str) -> str:
    return os.path.join(export_dir, f".tmp-{uuid.uuid4().hex[:8]}")
