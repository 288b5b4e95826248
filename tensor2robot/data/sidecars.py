"""What folders declare about their files, specs and meaning, and how several folders agree."""

import dataclasses
import itertools
import operator
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot._internal import fs
from tensor2robot.data.storage import Specs, describe, format_of, is_raw, known_size, list_dtype
from tensor2robot.errors import ConfigError, DataError, SpecError
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import QUATERNIONS, Description, Part, slice_parts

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


# By record key, the indices that put a vector's columns in the expected order.
Orders = dict[str, list[int]]


def to_description(given: Description | Mapping[str, Any] | None) -> Description:
    """Takes a `Description`, a dict of its fields, or None for one that knows nothing."""
    if isinstance(given, Description):
        return given
    try:
        return Description(**(given or {}))
    except TypeError as error:
        raise ConfigError(
            f"description: expected a Description, or a dict of its fields: {error}"
        ) from error


def merge_descriptions(
    descriptions: Mapping[str, Description],
    expected: Description | None = None,
    keys: Collection[str | None] | None = None,
) -> tuple[Description, dict[str, Orders]]:
    """Merges descriptions, given by where each is from, in `expected`'s or the first's order.

    If `keys` are given, only those streams have to agree.

    Returns:
      The merged description, and for each place how to reorder its columns to that.

    Raises:
      DataError: If they disagree in a way that reordering does not mend.
    """
    merged, orders = expected or Description(), {}
    for where, description in descriptions.items():
        if keys is not None:
            kept = sorted(_stream_keys(description) - (_stream_keys(merged) - set(keys)))
            description = description.select({key: key for key in kept})
        orders[where] = description.column_orders(merged, where)
        parts = {
            key: _reorder_parts(given, key, orders[where], where)
            for key, given in description.parts.items()
        }
        merged = merged.fill(dataclasses.replace(description, parts=parts))
    return merged, orders


def _stream_keys(description: Description) -> set[str]:
    observations = [part.observation for parts in description.parts.values() for part in parts]
    keys = [*description.columns, *description.parts, *description.cameras, *observations]
    return {key for key in keys if key}


def _reorder_parts(parts: Sequence[Part], key: str, orders: Orders, where: str) -> list[Part]:
    """The parts of a vector once it, and the observations that they point at, are reordered."""
    columns = [(n, offset) for n, part in enumerate(parts) for offset in range(part.size)]
    runs: list[tuple[int, int, list[int]]] = []  # A part, its start, and offsets within it.
    for index in orders.get(key, range(len(columns))):
        number, offset = columns[index]
        start = parts[number].start + offset
        if parts[number].observation in orders:
            start = orders[str(parts[number].observation)].index(start)
        if runs and runs[-1][0] == number and runs[-1][1] + len(runs[-1][2]) == start:
            runs[-1][2].append(offset)
        else:
            runs.append((number, start, [offset]))
    reordered = []
    for number, start, offsets in runs:
        part = parts[number]
        if part.kind in ("rotation_vector", *QUATERNIONS) and offsets != list(range(part.size)):
            raise DataError(
                f"{where}: expected the columns of the rotation in {key!r} to stay together and in "
                "order, found that the other data orders them differently. Convert one."
            )
        start = start if part.observation else 0
        reordered.append(dataclasses.replace(part, size=len(offsets), start=start))
    return reordered


def check_reorderable(spec: ArraySpec, order: Sequence[int], where: str) -> None:
    """Raises unless a spec reads all of a vector's columns, so that they can be reordered."""
    if spec.varlen_default_value is not None or known_size(spec.shape) % len(order):
        raise DataError(
            f"{where}: the {len(order)} columns of {spec.name!r} are in another order, so expected "
            f"a spec that reads them all, found {describe(spec)}. Declare the stored shape."
        )


def reorder_columns(values: np.ndarray, order: Sequence[int]) -> np.ndarray:
    """Returns `values[..., order]`, even if a spec has split the columns over several axes."""
    return values.reshape(-1, len(order))[:, order].reshape(values.shape)


def check_sizes(description: Description, specs: Specs, where: str) -> None:
    """Raises unless a description fits steps that have these specs, by record key."""

    def count_columns(key: str) -> int:
        if key not in specs:
            raise DataError(
                f"{where}: expected the description to name keys of the steps, {list(specs)}; "
                f"found {key!r}"
            )
        return (specs[key].shape or (1,))[-1] or 0

    sizes = [(key, "names", len(names)) for key, names in description.columns.items()]
    for key, parts in description.parts.items():
        sizes.append((key, "parts", sum(part.size for part in parts)))
        for part, columns in slice_parts(parts):
            if part.observation and part.start + part.size > count_columns(part.observation):
                raise DataError(
                    f"{where}: the description points columns {columns.start} to "
                    f"{columns.stop - 1} of {key!r} at {part.observation!r} from column "
                    f"{part.start} on, but that has only {count_columns(part.observation)}"
                )
    for key, what, size in sizes:
        if size != count_columns(key):
            raise DataError(
                f"{where}: expected the description's {what} of {key!r} to cover "
                f"{count_columns(key)} columns, as the steps have; found {size}"
            )
    for key in description.cameras:
        count_columns(key)


def format_description(description: Description) -> list[str]:
    """Returns a line for each thing that a description knows."""
    lines = [f"{description.fps:g} steps a second"] if description.fps else []
    lines += [f"{key}: {', '.join(names)}" for key, names in description.columns.items()]
    for key, parts in description.parts.items():
        for part, columns in slice_parts(parts):
            words = [part.kind.replace("_", " ")]
            if part.unit:
                words.append(f"in {part.unit}")
            if part.control:
                words.append(f"as a {part.control}")
            if part.observation:
                words.append(f"of {part.observation}[{part.start}:{part.start + part.size}]")
            lines.append(f"{key}[{columns.start}:{columns.stop}]: {' '.join(words)}")
    for key, camera in description.cameras.items():
        turn = f", turned by {camera.turn} degrees" if camera.turn else ""
        height, width = camera.size
        lines.append(f"{key}: frames of {height}×{width}{turn}; any resizing: {camera.resize}")
    return lines
