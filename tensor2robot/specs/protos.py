"""The protocol buffers in which the TF1 library stored specs. They need no TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

EXTRA_ASSETS_DIRECTORY = "assets.extra"
T2R_ASSETS_FILENAME = "t2r_assets.pbtxt"

Field = tuple[str, int, str]


def build_messages(messages: Mapping[str, Sequence[Field]]) -> list[Any]:
    """Builds protocol buffer classes at run time, so that installing needs no protoc.

    Args:
      messages: Each message's fields as (name, number, type). A type is a scalar's or another of
        these messages. `*type` is repeated, and `{type` is a map from strings.
    """
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="t2r.proto", package="t2r", syntax="proto2")

    def add(message: Any, name: str, number: int, kind: str) -> None:
        label = kinds.LABEL_REPEATED if kind[0] in "*{" else kinds.LABEL_OPTIONAL
        field = message.field.add(name=name, number=number, label=label)
        if kind[0] == "{":
            entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
            entry.options.map_entry = True
            add(entry, "key", 1, "string")
            add(entry, "value", 2, kind[1:])
            field.type, field.type_name = kinds.TYPE_MESSAGE, entry.name
        elif (kind := kind.lstrip("*")) in messages:
            field.type, field.type_name = kinds.TYPE_MESSAGE, kind
        else:
            field.type = getattr(kinds, f"TYPE_{kind.upper()}")

    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field in fields:
            add(message, *field)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [
        message_factory.GetMessageClass(pool.FindMessageTypeByName(f"t2r.{n}")) for n in messages
    ]


ExtendedTensorSpec, TensorSpecStruct, T2RAssets = build_messages(
    {
        "ExtendedTensorSpec": [
            ("shape", 1, "*int32"),
            ("dtype", 2, "int32"),
            ("name", 3, "string"),
            ("is_optional", 4, "bool"),
            ("is_extracted", 5, "bool"),
            ("data_format", 6, "string"),
            ("dataset_key", 7, "string"),
            ("varlen_default_value", 8, "float"),
        ],
        "TensorSpecStruct": [("key_value", 1, "{ExtendedTensorSpec")],
        "T2RAssets": [
            ("feature_spec", 1, "TensorSpecStruct"),
            ("label_spec", 2, "TensorSpecStruct"),
            ("global_step", 3, "int32"),
        ],
    }
)
