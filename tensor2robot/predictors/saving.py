"""Writes what a predictor serves: a whole model, one task's policy, or a task to teach further."""

import dataclasses
import logging

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ExportError
from tensor2robot.export import formats
from tensor2robot.export.array_spec import Arrays
from tensor2robot.export.manifest import ACT, ADAPT, SERVING
from tensor2robot.export.runtime import CannotAdaptError, Export
from tensor2robot.export.writing import publish, write_export
from tensor2robot.predictors.demonstrations import pack, unpack
from tensor2robot.predictors.snapshot import Snapshot

_log = logging.getLogger("tensor2robot")


def save(snapshot: Snapshot, path: PathLike, name: str | None, keep_demonstrations: bool) -> str:
    """Does what `AbstractPredictor.save` describes."""
    format, runtime = formats.choose(name, path, snapshot.format.name), snapshot.runtime
    is_task = snapshot.manifest.adapted_on is not None
    kept = pack(snapshot.demonstrations) if keep_demonstrations else {}
    teachable = keep_demonstrations and is_task and runtime.manifest.learner is not None
    if keep_demonstrations and is_task and not (kept or teachable):
        raise ExportError(
            f"{snapshot.path} was saved without its demonstrations, so has none to keep"
        )
    manifest = dataclasses.replace(snapshot.manifest, teachable=teachable)
    if not kept and fs.normalize(path) == snapshot.path and unpack(runtime.arrays):
        _log.warning("%s loses its demonstrations, without keep_demonstrations=True.", path)

    if runtime.signatures is None:
        if format.module is not snapshot.format.module:
            raise ExportError(
                f"{snapshot.path} cannot be converted to {format.name}. Save it as "
                f'format="{snapshot.format.name}", or start from the SavedModel.'
            )
        arrays = snapshot.state | kept
        return publish(path, format, lambda file: runtime.rewrite(file, manifest, arrays))
    policy = as_export(snapshot, kept)
    if not teachable:
        return write_export(path, format, policy)
    signatures = {**runtime.signatures, SERVING: policy.signatures[SERVING]}
    signatures = {name: signatures[name] for name in (SERVING, ADAPT, ACT)}
    try:
        return write_export(path, format, Export(signatures, manifest, snapshot.state | kept))
    except CannotAdaptError as error:
        saved = write_export(path, format, policy)
        _log.warning(
            "%s keeps the demonstrations, but cannot adapt by itself: %s To teach it further, run "
            "`t2r adapt EXPORT DEMOS --add_to %s`, or save it as a SavedModel.",
            saved,
            error.__cause__,
            saved,
        )
        return saved


def as_export(snapshot: Snapshot, arrays: Arrays) -> Export:
    """A SavedModel's signatures, or after adapting, `act` with the task's state built in."""
    from tensor2robot.export.signatures import frozen_signature

    signatures = snapshot.runtime.signatures or {}
    if snapshot.state:
        signatures = {SERVING: frozen_signature(signatures[ACT], snapshot.state)}
    return Export(signatures, dataclasses.replace(snapshot.manifest, teachable=False), arrays)
