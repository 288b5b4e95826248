"""TensorFlow's Example and SequenceExample, as protobuf messages that need no TensorFlow."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from tensor2robot.data.storage import FLOATS, INTEGERS, STRINGS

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
