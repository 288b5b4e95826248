"""Writes signatures in the format that was asked for."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tensor2robot._files import PathLike
from tensor2robot.errors import ConfigError, did_you_mean
from tensor2robot.export import litert_file, versions
from tensor2robot.export.manifest import Manifest

if TYPE_CHECKING:
    from tensor2robot.export.signatures import Signature

SAVED_MODEL, LITERT = FORMATS = ("savedmodel", "litert")


def default_format(path: PathLike, otherwise: str = SAVED_MODEL) -> str:
    """The format to write when none was asked for."""
    return LITERT if litert_file.names_a_file(path) else otherwise


def check_format(format: str, path: PathLike) -> None:
    """Raises unless `format` is known and suits the name of `path`."""
    if format not in FORMATS:
        hint = did_you_mean(str(format), FORMATS)
        raise ConfigError(f"format: expected one of {FORMATS}, found {format!r}.{hint}")
    if format != LITERT and litert_file.names_a_file(path):
        raise ConfigError(f'{path} names a LiteRT file. Ask for format="litert", or name a folder.')


def write_export(
    path: PathLike,
    format: str,
    signatures: Mapping[str, "Signature"],
    manifest: Manifest,
    warmup_batch_sizes: Sequence[int] = (1,),
) -> str:
    """Writes a new version in the folder `path`, or the file `path`, and returns its path."""
    check_format(format, path)
    if format == LITERT:
        from tensor2robot.export.litert import convert

        return litert_file.write(os.fspath(path), convert(signatures, manifest))
    from tensor2robot.export.saved_model import write_saved_model

    return versions.write_version(
        path, lambda folder: write_saved_model(folder, signatures, manifest, warmup_batch_sizes)
    )
