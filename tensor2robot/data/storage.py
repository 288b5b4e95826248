"""How tensors lie in records: the protobuf messages, each spec's kind of list, and size limits."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from tensor2robot._internal.optional import configurable
from tensor2robot._internal.text import shorten_list
from tensor2robot.errors import DataError, SpecError
from tensor2robot.specs import array_spec
from tensor2robot.specs.array_spec import ArraySpec


@configurable
@dataclasses.dataclass(frozen=True)
class DataLimits:
    """Sizes past which data is taken for damaged, and refused. Set them from gin.

    Args:
      max_record_bytes: One record, which may be a whole episode, after decompression.
      max_image_pixels: One image's height times its width.
    """

    max_record_bytes: int = 2**30
    max_image_pixels: int = 2**26


T = TypeVar("T")

# Flat, and each named for its record key. Unlike in a struct, one name may have several meanings.
Specs = dict[str, ArraySpec]

FLOATS, INTEGERS, STRINGS = np.dtype(np.float32), np.dtype(np.int64), np.dtype(object)
# TensorFlow Datasets stores a float32 image as a PNG whose four channels are each value's bytes.
FLOAT_PNG = "float_png"
_GROUPS = ("features/", "labels/")
_MAX_NAMES = 6


def format_of(spec: ArraySpec) -> str:
    """The `data_format` in lower case, or ""."""
    return (spec.data_format or "").lower()


def is_raw(spec: ArraySpec) -> bool:
    """Whether the tensor is one string that holds its little-endian bytes, compressed or not."""
    return format_of(spec) in ("raw", "zlib", FLOAT_PNG)


def list_dtype(spec: ArraySpec) -> np.dtype:
    """The dtype of the record's list: `FLOATS`, `INTEGERS` or `STRINGS`."""
    if spec.data_format or spec.dtype == STRINGS:
        return STRINGS
    return INTEGERS if spec.dtype.kind in "iub" else FLOATS


def list_shape(spec: ArraySpec) -> tuple[int | None, ...]:
    """The shape of the list's entries in one record or step. An image is one entry."""
    return spec.shape[:-3] if spec.is_image else () if is_raw(spec) else spec.shape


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


def format_count(number: int, noun: str) -> str:
    """Returns the likes of "1 step" and "1,000 steps"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def some(names: Collection[Any], show: Callable[[Any], str] = repr) -> str:
    """Returns, for a message, the likes of `'a', 'b' and 7 more`."""
    return shorten_list(map(show, names), _MAX_NAMES)


def _flatten(node: Any, is_branch: Callable[[Any], bool], path: str) -> Iterator[tuple[str, Any]]:
    node = node._asdict() if hasattr(node, "_asdict") else node
    if is_branch(node):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _flatten(child, is_branch, f"{path}/{key}" if path else str(key))
    elif node is not None:
        yield path, node


def flatten_values(values: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested dicts and named tuples by path. A list is a leaf."""
    if not isinstance(values, Mapping | None) and not hasattr(values, "_asdict"):
        raise DataError(f"Expected a dict of values by key, found {type(values).__name__}")
    flat = {}
    for path, value in _flatten(values, lambda node: isinstance(node, Mapping), ""):
        if prefix + path in flat:
            raise DataError(f"Two values have the path {path!r}. Rename one.")
        flat[prefix + path] = value
    return flat


def _holds_specs(node: Any) -> bool:
    if isinstance(node, Mapping):  # One with a shape is a spec's fields.
        return not isinstance(node.get("shape"), list | tuple | int)
    return isinstance(node, list | tuple)


def array_specs(spec_structure: Any, prefix: str = "") -> Specs:
    """Flattens a structure of specs of any class, or of dicts of their fields."""
    specs = {}
    for key, leaf in _flatten(spec_structure, _holds_specs, ""):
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
    if spec.is_image:
        if spec.dtype not in (np.uint8, np.uint16) and not spec.is_floating:
            return f"expected an image of uint8, uint16 or floats, found {describe(spec)}"
        if len(spec.shape) < 3 or spec.shape[-1] not in (1, 3):
            return f"expected a shape that ends in [height, width, 1 or 3], found {describe(spec)}"
    elif spec.data_format and not is_raw(spec):
        return (
            "expected a data_format of 'jpeg', 'png', 'raw', 'zlib' or None, found "
            f"{spec.data_format!r}"
        )
    is_number = spec.is_floating or spec.dtype.kind in "iub"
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


def pad_and_stack(
    arrays: Sequence[np.ndarray], shape: Sequence[int | None], dtype: np.dtype, padding: Any = None
) -> np.ndarray:
    """Stacks arrays, each clipped or padded to `shape`. An unknown size becomes the largest."""
    sizes = [
        max((array.shape[axis] for array in arrays), default=0) if size is None else size
        for axis, size in enumerate(shape)
    ]
    stacked = make_padding((len(arrays), *sizes), dtype, padding)
    for row, array in enumerate(arrays):
        corner = tuple(slice(min(pair)) for pair in zip(array.shape, sizes, strict=True))
        stacked[row, ...][corner] = array[corner]
    return stacked


def make_padding(shape: Sequence[int], dtype: np.dtype, value: Any = None) -> np.ndarray:
    """Returns an array that is full of `value`, or else of zeros or empty strings."""
    if dtype != STRINGS:
        return np.full(shape, value or 0, dtype)
    padding = np.empty(shape, dtype)
    padding.fill(value.encode() if isinstance(value, str) else value or b"")
    return padding


NOT_AN_EXAMPLE = "expected an Example or a SequenceExample, found other bytes"

_LIST_NAMES: dict[np.dtype, str] = {
    FLOATS: "float_list",
    INTEGERS: "int64_list",
    STRINGS: "bytes_list",
}
_LIST_DTYPES = {name: dtype for dtype, name in _LIST_NAMES.items()}

_DEFINITION = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: ".Bytes" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: ".Floats" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: ".Integers" oneof_index: 0 } }
message_type { name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: ".Features.FeatureEntry" }
  nested_type { name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: ".Feature" } } }
message_type { name: "FeatureList"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: ".Feature" } }
message_type { name: "FeatureLists"
  field { name: "feature_list" number: 1 label: LABEL_REPEATED
    type_name: ".FeatureLists.FeatureListEntry" }
  nested_type { name: "FeatureListEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: ".FeatureList" } } }
message_type { name: "SequenceExample"
  field { name: "context" number: 1 type_name: ".Features" }
  field { name: "feature_lists" number: 2 type_name: ".FeatureLists" } }
"""

_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_DEFINITION, descriptor_pb2.FileDescriptorProto()))

# An Example has the bytes of a SequenceExample with only a context, so this class does for both.
SequenceExample = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("SequenceExample"))
FeatureList = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("FeatureList"))
_Bytes = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Bytes"))


def to_message(record: bytes) -> Any:
    """Parses either kind of record as a `SequenceExample`. None: it is neither."""
    try:
        return SequenceExample.FromString(record)
    except DecodeError:
        return None


def entries_of(feature: Any) -> tuple[np.dtype | None, Sequence[Any]]:
    """The dtype and the values of a feature."""
    kind = feature.WhichOneof("kind")
    return (_LIST_DTYPES[kind], getattr(feature, kind).value) if kind else (None, ())


def fill(feature: Any, dtype: np.dtype, entries: Any) -> None:
    """Puts entries into an empty feature, as a list of that dtype."""
    values = getattr(feature, _LIST_NAMES[dtype])
    values.SetInParent()
    if dtype == FLOATS and len(entries):
        # A list of floats lies as one string of their bytes does, and a depth map has many.
        packed = _Bytes(value=[np.asarray(entries, "<f4").tobytes()])
        values.MergeFromString(packed.SerializeToString())
    else:
        values.value.extend(entries.tolist() if isinstance(entries, np.ndarray) else entries)


def features_of(message: Any) -> Iterator[tuple[str, bool, Sequence[Any]]]:
    """Yields each key, whether it is a feature list, and its features."""
    for key, feature in message.context.feature.items():
        yield key, False, [feature]
    for key, steps in message.feature_lists.feature_list.items():
        yield key, True, steps.feature
