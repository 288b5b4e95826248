"""What `t2r inspect` says of an export."""

import dataclasses
from typing import Any

from tensor2robot._internal.fs import PathLike
from tensor2robot.export.reading import read_export
from tensor2robot.predictors.demonstrations import unpack
from tensor2robot.predictors.sources import ExportSource


def describe_export(path: PathLike) -> dict[str, Any] | None:
    """Describes an export's newest version.

    Args:
      path: A folder of versions, one version, or one file.

    Returns:
      Its format, signatures, manifest and kept demonstrations as JSON data, or None if `path`
      holds no export.

    Raises:
      ExportError: If that version does not load.
    """
    versions = ExportSource(path).candidates()
    if not versions:
        return None
    format, runtime = read_export(versions[-1])
    kept = [str(shown) for shown in unpack(runtime.arrays)]
    return {
        "path": versions[-1],
        "format": format.name,
        "versions": len(versions),
        "signatures": runtime.signature_names,
        **dataclasses.asdict(runtime.manifest),
        "demonstrations": kept or None,
    }
