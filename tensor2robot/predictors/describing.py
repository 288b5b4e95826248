"""What `t2r inspect` says of an export."""

import dataclasses
import os
from typing import Any

from tensor2robot._files import PathLike
from tensor2robot.export import litert_file
from tensor2robot.export.formats import LITERT, SAVED_MODEL
from tensor2robot.export.manifest import ACT, ADAPT, SERVING
from tensor2robot.predictors.sources import ExportSource


def describe_export(path: PathLike) -> dict[str, Any] | None:
    """Describes the newest version as JSON data. None if `path` holds no export."""
    versions = ExportSource(os.fspath(path)).candidates()
    if not versions:
        return None
    if file := litert_file.find(versions[-1]):
        contents = litert_file.read(file)
        manifest = contents.manifest
        signatures = [ACT, ADAPT] if contents.signature == ACT else [SERVING]
    else:
        from tensor2robot.predictors.saved_model_runtime import SavedModelRuntime

        runtime = SavedModelRuntime(versions[-1])
        manifest, signatures = runtime.manifest, sorted(runtime.signatures)
    return {
        "path": versions[-1],
        "format": LITERT if file else SAVED_MODEL,
        "versions": len(versions),
        "signatures": signatures,
        **dataclasses.asdict(manifest),
    }
