"""Writes an export in any format, so that it appears whole and checked, or not at all."""

import os
import tempfile
from collections.abc import Callable

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ExportError
from tensor2robot.export import versions
from tensor2robot.export.formats import SAVED_MODEL, Format
from tensor2robot.export.runtime import CannotAdaptError, Export
from tensor2robot.export.verification import verify

_ADAPT_ELSEWHERE = (
    "Adapt where TensorFlow is installed, and convert that task's policy: `t2r adapt EXPORT DEMOS "
    "--out OUT`, or predictor.adapt(...).save(OUT). To adapt on the robot, export LiteRT from "
    "KernelLearner, NearestNeighborLearner, or ANILInnerLoop with a linear last layer."
)


def write_export(path: PathLike, format: Format, export: Export) -> str:
    """Converts signatures, checks the result against them, and publishes it."""

    def write(file: str) -> None:
        format.module.write(file, export)
        if format.name != SAVED_MODEL:  # That one is no conversion.
            verify(format.module.load(file), export)

    try:
        if export.manifest.learner and not format.adapts:
            raise CannotAdaptError(f"The format {format.name} does not hold a model that adapts.")
        return publish(path, format, write)
    except CannotAdaptError as error:
        raise CannotAdaptError(f"{error} {_ADAPT_ELSEWHERE}") from error


def publish(path: PathLike, format: Format, write: Callable[[str], None]) -> str:
    """Has `write` make a local file, then replaces the file `path` or adds a version to it."""
    path, name = fs.normalize(path), format.module.FILENAME
    if not format.names_a_file(path):
        return versions.write_version(path, lambda folder: write(os.path.join(folder, name)))
    try:
        with tempfile.TemporaryDirectory() as folder:
            write(file := os.path.join(folder, name))
            fs.write_bytes(path, fs.read_bytes(file, ExportError))
    except OSError as error:
        raise ExportError(f"Cannot write {path}: {error.strerror or error}") from error
    return path
