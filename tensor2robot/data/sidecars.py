"""The specs that folders declare for their files, and how several folders' specs agree."""

import itertools
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot._internal import fs
from tensor2robot.data.storage import Specs, describe, format_of, is_raw, list_dtype
from tensor2robot.errors import ConfigError, DataError, SpecError
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Description

SIDECAR = "t2r_dataset.json"
_FORMAT_VERSION = 1


def write_sidecar(folder: str, shard_prefix: str, specs: Mapping[str, Any], **details: Any) -> None:
    """Declares the shapes and dtypes of the folder's files whose names start with the prefix."""
    fields = {key: ArraySpec.of(spec).to_json() for key, spec in specs.items()}
    content = {"shard_prefix": shard_prefix, "specs": fields, **details}
    fs.write_json(os.path.join(folder, SIDECAR), content, _FORMAT_VERSION)


def update_sidecar(folder: str, **details: Any) -> None:
    """Replaces some of what a folder's sidecar says."""
    fs.write_json(os.path.join(folder, SIDECAR), read_details(folder) | details, _FORMAT_VERSION)


def read_details(folder: str) -> dict[str, Any]:
    """All that a folder's sidecar says. Nothing if it has none."""
    path = os.path.join(folder, SIDECAR)
    return fs.read_json(path, DataError, _FORMAT_VERSION) if fs.exists(path) else {}


def read_splits(folder: str) -> dict[str, list[str]] | None:
    """The files of each split that a folder's sidecar lists. None: it has no sidecar."""
    path = os.path.join(folder, SIDECAR)
    if not (content := read_details(folder)):
        return None
    splits = content.get("splits", {})
    try:
        return {split: [os.path.join(folder, n) for n in names] for split, names in splits.items()}
    except (AttributeError, TypeError) as error:
        raise DataError(f"{path}: expected each split to list files; {error!r}") from error


def read_sidecar(folder: str) -> tuple[str, Specs] | None:
    """Returns the prefix and the specs of a folder's sidecar, if it has one."""
    path = os.path.join(folder, SIDECAR)
    if not (content := read_details(folder)):
        return None
    try:
        return str(content["shard_prefix"]), {
            key: ArraySpec.of({**fields, "dtype": fields["dtype"], "name": key})
            for key, fields in content["specs"].items()
        }
    except (AttributeError, KeyError, TypeError, SpecError) as error:
        raise DataError(f"{path}: expected a shard_prefix and whole specs; {error!r}") from error


def merged(variants: Sequence[ArraySpec], is_everywhere: bool) -> ArraySpec:
    """One spec for a key that several folders declare, as far as one can do for them all."""
    spec = variants[0].replace(
        is_optional=not is_everywhere or any(v.is_optional for v in variants)
    )
    if all(_storage(v) == _storage(spec) and not v.data_format for v in variants):
        return spec.replace(dtype=np.result_type(*(variant.dtype for variant in variants)))
    return spec


def check_agree(key: str, variants: Mapping[str, ArraySpec], wanted: ArraySpec | None) -> None:
    """Raises unless `wanted` reads a key rightly in each folder. None: as the first declares it."""
    first_folder, first = next(iter(variants.items()))
    for folder, spec in variants.items():
        if _storage(spec) != _storage(first) or (wanted is None and spec.shape != first.shape):
            raise DataError(
                f"Expected {key!r} to be stored alike in all the data, found {_words(first)} in "
                f"{first_folder} and {_words(spec)} in {folder}. Read them apart, mix them with "
                "WeightedRecordInputGenerator, or leave that key out of the specs."
            )
        if wanted and not spec.is_image and not _is_regrouping(spec.shape, wanted.shape):
            raise DataError(
                f"{folder}: expected {key!r} to be {describe(wanted)}, found {describe(spec)}. "
                "Reading it so would scramble its axes: declare the stored shape, and transpose it "
                "in a preprocessor."
            )


def _storage(spec: ArraySpec) -> tuple[Any, ...]:
    raw = (format_of(spec), spec.dtype.name) if is_raw(spec) else None
    return spec.is_sequence, list_dtype(spec).name, spec.is_image, raw


def _words(spec: ArraySpec) -> str:
    return describe(spec) + (f" as {spec.data_format}" if spec.data_format else "")


def _is_regrouping(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    """Whether one shape only splits the other's axes, or they differ in size, as records show."""
    a, b = (
        {1, *itertools.accumulate((n for n in reversed(shape) if n), operator.mul)}
        for shape in (first, second)
    )
    is_loose = None in first or None in second
    return a <= b or b <= a or (max(a) != max(b) and not is_loose)


def read_description(folder: str) -> Description:
    """What a folder's sidecar says that its streams mean."""
    try:
        return Description.from_json(read_details(folder))
    except ConfigError as error:
        raise DataError(f"{os.path.join(folder, SIDECAR)}: {error}") from error
