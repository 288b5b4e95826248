"""Putting the descriptions of several folders, and then their columns, in one order."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.data.storage import Specs, describe, known_size
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import QUATERNIONS, Description, Part, slice_parts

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
