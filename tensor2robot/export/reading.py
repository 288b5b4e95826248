"""Loads one export, in whichever format it is and wherever it lies. Needs no TensorFlow."""

import os
import tempfile
import weakref

from tensor2robot._internal import fs
from tensor2robot.errors import ExportError
from tensor2robot.export import formats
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


def _load(format: formats.Format, path: str) -> Runtime:
    file = os.path.join(path, format.module.FILENAME) if os.path.isdir(path) else path
    runtime: Runtime = format.module.load(file)
    return runtime
