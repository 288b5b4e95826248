"""Writes an export in any format, so that it appears whole and checked, or not at all."""

import os
import tempfile
from collections.abc import Callable, Mapping

import numpy as np

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ExportError, T2RError
from tensor2robot.export import versions
from tensor2robot.export.arrays import Arrays, made_up_batch
from tensor2robot.export.formats import SAVED_MODEL, Format
from tensor2robot.export.manifest import ACT, ADAPT, SERVING, SYSTEM
from tensor2robot.export.runtime import CannotAdaptError, Export, Runtime, solved, state_of

TOLERANCE = 1e-4
# Kernel regression sums large terms that cancel, so its own rounding can exceed the tolerance.
_TIMES_ROUNDING, _MOST_FOR_ROUNDING = 20, 1e-2


def verify(runtime: Runtime, export: Export) -> None:
    """Raises unless `runtime` predicts, and adapts if it can, as the signatures do."""
    name, manifest, state = ACT if runtime.state else SERVING, export.manifest, runtime.state
    try:
        for size in (1, 2):
            batch = made_up_batch(manifest.graph_inputs(name), size, seed=size)
            if problem := _departure(export, name, batch, state, runtime.run(name, batch | state)):
                hint = " No sample may depend on the others in its batch." if size > 1 else ""
                raise ExportError(f"{name} {problem}.{hint}")
    except T2RError as error:
        raise ExportError(
            f"The converted model is unsound, so none was written: {error}"
        ) from error
    try:
        for size in (1, 5) if manifest.learner else ():
            _verify_adapting(runtime, export, size)
    except T2RError as error:
        raise CannotAdaptError(f"The converted model does not adapt soundly: {error}") from error


def difference(
    expected: Arrays, found: Mapping[str, np.ndarray], rounding: Mapping[str, float] | None = None
) -> str | None:
    """How `found` departs from TensorFlow's outputs, if it does. It reads on from a name."""
    for key, value in expected.items():
        if key not in found:
            return f"has no output {key!r}"
        if problem := _mismatch(value, found[key], (rounding or {}).get(key, 0)):
            return f"gives another {key!r} than TensorFlow does: {problem}"
    return None


def _verify_adapting(runtime: Runtime, export: Export, size: int) -> None:
    samples = made_up_batch(export.manifest.graph_inputs(ADAPT), size, seed=size)
    batch = made_up_batch(export.manifest.graph_inputs(ACT), 2, seed=2)
    expected, found = export.signatures[ADAPT].run(samples), runtime.run(ADAPT, samples)
    # A solve magnifies rounding, so the systems are compared before it, and only one is solved.
    systems = {key: expected[key] for key in found if key.startswith(SYSTEM)}
    acted = runtime.run(ACT, batch | state_of(solved(found | systems)))
    if problem := difference(systems, found) or _departure(
        export, ACT, batch, state_of(expected), acted
    ):
        raise ExportError(f"{ADAPT} {problem}.")


def _departure(
    export: Export, name: str, batch: Arrays, state: Arrays, found: Arrays
) -> str | None:
    """The `difference` from a signature, but for outputs that are random, and for its rounding."""
    run = export.signatures[name].run
    first, again = run(batch | state), run(batch | state)
    steady = {key: value for key, value in first.items() if np.array_equal(value, again[key])}
    if not difference(steady, found):
        return None
    nearby = [run({k: _nudged(v, n) for k, v in batch.items()} | state) for n in range(4)]
    rounding = {
        key: max(np.abs(outputs[key] - value).max(initial=0) for outputs in nearby)
        for key, value in steady.items()
        if value.dtype.kind == "f"
    }
    return difference(steady, found, rounding)


def _nudged(array: np.ndarray, number: int) -> np.ndarray:
    """The least change that makes a model round otherwise: of floats' last bits, or of a pixel."""
    if array.dtype.kind == "f":
        return array * array.dtype.type(1 + (1 + number) * 2**-22)
    array = array.copy()
    if array.dtype.kind == "u" and array.ndim > 3:
        array.flat[array.size * (1 + number) // 5] ^= 1
    return array


def _mismatch(expected: np.ndarray, found: np.ndarray, rounding: float) -> str | None:
    if expected.shape != found.shape:
        return f"expected the shape {expected.shape}, found {found.shape}"
    if expected.dtype.kind != "f":
        return None if np.array_equal(expected, found) else f"expected {expected}, found {found}"
    scale = max(1.0, np.abs(expected).max(initial=0))
    limit = np.clip(_TIMES_ROUNDING * rounding, TOLERANCE * scale, _MOST_FOR_ROUNDING * scale)
    gap = np.abs(expected - found).max(initial=0)
    return None if gap <= limit else f"expected a difference up to {limit:.2g}, found {gap:.2g}"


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
