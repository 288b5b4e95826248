"""How a spec's tensor lies in a record: in which kind of list, and as how many entries."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tensor2robot.errors import SpecError
from tensor2robot.specs import array_spec
from tensor2robot.specs.array_spec import ArraySpec

T = TypeVar("T")

# Flat, and each named for its record key. Unlike in a struct, one name may have several meanings.
Specs = dict[str, ArraySpec]

FLOATS, INTEGERS, STRINGS = np.dtype(np.float32), np.dtype(np.int64), np.dtype(object)
# TensorFlow Datasets stores a float32 image as a PNG whose four channels are each value's bytes.
FLOAT_PNG = "float_png"
_GROUPS = ("features/", "labels/")


def format_of(spec: ArraySpec) -> str:
    """The `data_format` in lower case, or ""."""
    return (spec.data_format or "").lower()


def is_image(spec: ArraySpec) -> bool:
    """Whether the tensor is stored as JPEG or PNG pictures."""
    return spec.is_image


def is_raw(spec: ArraySpec) -> bool:
    """Whether the tensor is one string that holds its little-endian bytes, compressed or not."""
    return format_of(spec) in ("raw", "zlib", FLOAT_PNG)


def is_floating(spec: ArraySpec) -> bool:
    """Whether the dtype is a float, which to NumPy bfloat16 is not."""
    return spec.is_floating


def list_dtype(spec: ArraySpec) -> np.dtype:
    """The dtype of the record's list: `FLOATS`, `INTEGERS` or `STRINGS`."""
    if spec.data_format or spec.dtype == STRINGS:
        return STRINGS
    return FLOATS if is_floating(spec) else INTEGERS


def list_shape(spec: ArraySpec) -> tuple[int | None, ...]:
    """The shape of the list's entries in one record or step. An image is one entry."""
    return spec.shape[:-3] if is_image(spec) else () if is_raw(spec) else spec.shape


def known_size(shape: Sequence[int | None]) -> int:
    """The product of the sizes that are known."""
    return math.prod(size for size in shape if size is not None)


def list_size(spec: ArraySpec) -> int:
    """The number of entries in one record or step; in one row, if the rows may vary."""
    return known_size(list_shape(spec))


def raw_size(spec: ArraySpec) -> int:
    """The number of bytes in the tensor."""
    return known_size(spec.shape) * spec.dtype.itemsize


def describe(spec: ArraySpec) -> str:
    """Returns the likes of `float32[7]`, without a time axis."""
    return array_spec.describe(spec.dtype, spec.shape)


def _leaves(structure: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    structure = structure._asdict() if hasattr(structure, "_asdict") else structure
    structure = dict(enumerate(structure)) if isinstance(structure, list | tuple) else structure
    if isinstance(structure, Mapping) and not isinstance(
        structure.get("shape"), list | tuple | int
    ):
        for key, child in structure.items():
            yield from _leaves(child, f"{path}/{key}" if path else str(key))
    elif structure is not None:
        yield path, structure


def array_specs(spec_structure: Any, prefix: str = "") -> Specs:
    """Flattens a structure of specs of any class, or of dicts of their fields."""
    specs = {}
    for key, leaf in _leaves(spec_structure):
        try:
            specs[prefix + key] = ArraySpec.of(leaf)
        except SpecError as error:
            raise SpecError(f"Spec {key!r}: {error}") from error
    return specs


def named_specs(spec_structure: Any) -> Specs:
    """Flattens specs, gives unnamed ones their path as a name, and refuses what no record holds."""
    specs: Specs = {}
    first_keys: dict[tuple[str, str], str] = {}
    for key, spec in array_specs(spec_structure).items():
        if problem := _why_not_storable(spec):
            raise SpecError(f"Spec {key!r}: {problem}")
        specs[key] = spec.replace(name=spec.name or key)
        first = first_keys.setdefault((spec.dataset_key, spec.name), key) if spec.name else key
        if describe(specs[first]) != describe(spec):
            raise SpecError(
                f"{first} and {key} are both named {spec.name!r}, so they must agree; found "
                f"{describe(specs[first])} and {describe(spec)}"
            )
    # A record need not hold a sequence's length, since the parser counts it.
    return {k: s.replace(is_optional=True) if is_length(k, specs) else s for k, s in specs.items()}


def is_length(key: str, specs: Specs) -> bool:
    """Whether this is a sequence's `<key>_length`, as `add_sequence_length_specs` declares it."""
    spec, measured = specs[key], specs.get(key.removesuffix("_length"))
    is_count = not spec.is_sequence and not spec.shape and spec.dtype == INTEGERS
    return is_count and measured is not None and measured.is_sequence


def counted_lengths(specs: Specs) -> dict[str, str]:
    """Maps `<key>_length` to each sequence's key, unless other data has that name."""
    pairs = [(f"{key}_length", key) for key, spec in specs.items() if spec.is_sequence]
    return {name: key for name, key in pairs if name not in specs or is_length(name, specs)}


def _why_not_storable(spec: ArraySpec) -> str | None:
    if is_image(spec):
        if spec.dtype not in (np.uint8, np.uint16) and not is_floating(spec):
            return f"expected an image of uint8, uint16 or floats, found {describe(spec)}"
        if len(spec.shape) < 3 or spec.shape[-1] not in (1, 3):
            return f"expected a shape that ends in [height, width, 1 or 3], found {describe(spec)}"
    elif spec.data_format and not is_raw(spec):
        return (
            "expected a data_format of 'jpeg', 'png', 'raw', 'zlib' or None, found "
            f"{spec.data_format!r}"
        )
    is_number = is_floating(spec) or spec.dtype.kind in "iub"
    if not is_number and (spec.dtype != STRINGS or is_raw(spec)):
        return f"records cannot hold {describe(spec)} in this format"
    if None in list_shape(spec)[1:] or (is_raw(spec) and None in spec.shape):
        return (
            "in a record only the first axis may be unknown (none, for raw bytes), found "
            + describe(spec)
        )
    if not known_size(spec.shape) and (spec.data_format or None in spec.shape):
        return f"{describe(spec)} is empty, so it can have no data_format and no unknown axis"
    return None


def join_specs(feature_spec: Any, label_spec: Any) -> Specs:
    """Puts features under `features/` and labels under `labels/`, to be parsed in one pass."""
    groups = zip(_GROUPS, (feature_spec, label_spec), strict=True)
    return {group + k: spec for group, specs in groups for k, spec in named_specs(specs).items()}


def split_groups(joined: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """Undoes `join_specs`, on specs or tensors: features and labels, each sorted."""
    features, labels = (
        {k.removeprefix(group): joined[k] for k in sorted(joined) if k.startswith(group)}
        for group in _GROUPS
    )
    return features, labels


def user_key(key: str) -> str:
    """A joined key as the user wrote it."""
    return key.split("/", 1)[1] if key.startswith(_GROUPS) else key
