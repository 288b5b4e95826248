"""Loads one export, in whichever format it is and wherever it lies. Needs no TensorFlow."""

import os
import tempfile
import weakref
from collections.abc import Collection

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ExportError, T2RError
from tensor2robot.export import formats, versions
from tensor2robot.export.demonstrations import Demonstration, unpack
from tensor2robot.export.runtime import Runtime


def read_export(path: str) -> tuple[formats.Format, Runtime]:
    """Loads a file or a version's folder."""
    try:
        if (format := formats.find(path)) is None:
            raise ExportError(f"{path}: expected an export, found none")
        if not fs.is_remote(path):
            return format, _load(format, path)
        copy = tempfile.TemporaryDirectory()
        fs.copy(path, local := os.path.join(copy.name, os.path.basename(path)))
    except OSError as error:
        raise ExportError(f"Cannot read {path}: {error}") from error
    try:
        runtime = _load(format, local)
    except ExportError as error:
        copy.cleanup()
        raise ExportError(str(error).replace(local, path)) from error
    weakref.finalize(runtime, copy.cleanup)  # A model may open its assets later.
    return format, runtime


def list_exports(path: PathLike) -> list[str]:
    """The file or the version at `path`, or else its versions, oldest first."""
    path = fs.normalize(path)
    return [path] if formats.find(path) else versions.list_versions(path)


def read_demonstrations(path: PathLike) -> tuple[Demonstration, ...]:
    """Those of the task at `path`. None if nothing that loads is there."""
    try:
        found = list_exports(path)
        return unpack(read_export(found[-1])[1].arrays) if found else ()
    except T2RError:
        return ()


def check_nothing_is_lost(path: PathLike, kept: Collection[str] = ()) -> None:
    """Raises if `path` is a file with demonstrations whose digests are not among `kept`."""
    file = fs.normalize(path)
    if not fs.exists(file) or fs.is_dir(file) or not fs.size(file):  # A folder keeps its versions.
        return
    try:
        lost = [str(d) for d in unpack(read_export(file)[1].arrays) if d.digest not in kept]
    except T2RError as error:
        raise ExportError(
            f"{file} may hold demonstrations, and does not load ({error}). Nothing was written. "
            "Save to another file, or with overwrite=True or --overwrite."
        ) from error
    if lost:
        raise ExportError(
            f"{os.fspath(path)} holds {len(lost)} demonstration(s) that writing over it would "
            f"discard, such as {lost[0]}. Nothing was written. Save to another file; or add to "
            "that task, with add_episodes or --add_to, and keep its demonstrations; or to discard "
            "them, save with overwrite=True or --overwrite."
        )


def _load(format: formats.Format, path: str) -> Runtime:
    file = os.path.join(path, format.module.FILENAME) if os.path.isdir(path) else path
    runtime: Runtime = format.module.load(file)
    return runtime
