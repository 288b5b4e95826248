"""The files in a SavedModel's `assets.extra`: specs, the manifest and warm-up requests."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from tensor2robot._files import read_text, write_text
from tensor2robot.errors import ExportError
from tensor2robot.export.array_spec import JsonSpecs, made_up_batch
from tensor2robot.export.manifest import FILENAME, SERVING, Manifest

EXTRA_ASSETS_DIRECTORY = "assets.extra"
T2R_ASSETS_FILENAME = "t2r_assets.pbtxt"
WARMUP_FILENAME = "tf_serving_warmup_requests"

# Old readers skip a comment. Ours take it to mean that the manifest must be there too.
_HEADER = f"# The full description is in {FILENAME}.\n"

# Each message's fields as (name, number, type); `*` marks a repeated one. The messages after
# `T2RAssets` are the part of TensorFlow Serving's `PredictionLog` that a warm-up request uses.
_MESSAGES = {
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
    "KeyValue": [("key", 1, "string"), ("value", 2, "ExtendedTensorSpec")],
    "TensorSpecStruct": [("key_value", 1, "*KeyValue")],
    "T2RAssets": [
        ("feature_spec", 1, "TensorSpecStruct"),
        ("label_spec", 2, "TensorSpecStruct"),
        ("global_step", 3, "int32"),
    ],
    "ModelSpec": [("name", 1, "string"), ("signature_name", 3, "string")],
    "Input": [("key", 1, "string"), ("tensor_proto", 2, "bytes")],
    "PredictRequest": [("model_spec", 1, "ModelSpec"), ("inputs", 2, "*Input")],
    "PredictLog": [("request", 1, "PredictRequest")],
    "PredictionLog": [("predict_log", 6, "PredictLog")],
}


@functools.cache
def message_class(name: str) -> Any:
    """Builds a protocol buffer class at run time, so that installing needs no protoc."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="t2r.proto", package="t2r", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for field_name, number, kind in fields:
            label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if (kind := kind.lstrip("*")) in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".t2r.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"t2r.{name}"))


def write_assets(
    folder: str, manifest: Manifest, warmup_batch_sizes: Sequence[int] = (1,)
) -> dict[str, str]:
    """Fills `folder`/assets.extra. Returns the files by name, as an Estimator's `assets_extra`."""
    extra = os.path.join(folder, EXTRA_ASSETS_DIRECTORY)
    tf.io.gfile.makedirs(extra)
    write_text(os.path.join(extra, FILENAME), manifest.to_json() + "\n")
    write_text(os.path.join(extra, T2R_ASSETS_FILENAME), _HEADER + _to_pbtxt(manifest))
    if warmup_batch_sizes:
        with tf.io.TFRecordWriter(os.path.join(extra, WARMUP_FILENAME)) as writer:
            for size in warmup_batch_sizes:
                writer.write(_warmup_request(manifest, size))
    return {name: os.path.join(extra, name) for name in tf.io.gfile.listdir(extra)}


def read_assets(folder: str) -> Manifest:
    """Reads the manifest, or makes one from the specs that the TF1 library wrote."""
    path = os.path.join(folder, EXTRA_ASSETS_DIRECTORY, FILENAME)
    old_path = os.path.join(folder, EXTRA_ASSETS_DIRECTORY, T2R_ASSETS_FILENAME)
    if not tf.io.gfile.exists(path):
        if not tf.io.gfile.exists(old_path):
            raise ExportError(
                f"{folder} has no {EXTRA_ASSETS_DIRECTORY}/{T2R_ASSETS_FILENAME}, so its specs are "
                "unknown. It is incomplete, or export_model did not write it."
            )
        if not (text := read_text(old_path, ExportError)).startswith(_HEADER):
            return _from_pbtxt(text, old_path)
    return Manifest.from_json(read_text(path, ExportError), path)


def _to_pbtxt(manifest: Manifest) -> str:
    assets = message_class("T2RAssets")(global_step=min(manifest.global_step, 2**31 - 1))
    for struct, specs in [
        (assets.feature_spec, manifest.feature_spec),
        (assets.label_spec, manifest.label_spec),
    ]:
        for key, fields in specs.items():
            default = fields.get("varlen_default_value")
            value = {
                "shape": [-1 if size is None else size for size in fields["shape"]],
                "dtype": tf.as_dtype(fields["dtype"]).as_datatype_enum,
                "is_optional": fields.get("is_optional", False),
                "is_extracted": fields.get("is_extracted", False),
                **{k: fields[k] for k in ("name", "data_format", "dataset_key") if k in fields},
                **({"varlen_default_value": default} if isinstance(default, int | float) else {}),
            }
            struct.key_value.add(key=key, value=value)
    return str(text_format.MessageToString(assets))


def _from_pbtxt(text: str, path: str) -> Manifest:
    def specs(struct: Any) -> JsonSpecs:
        return {
            entry.key: {field.name: value for field, value in entry.value.ListFields() if value}
            | {
                "shape": [None if size < 0 else size for size in entry.value.shape],
                "dtype": tf.as_dtype(entry.value.dtype).name,
            }
            for entry in struct.key_value
        }

    try:
        assets = text_format.Parse(text, message_class("T2RAssets")())
        manifest = Manifest(
            specs(assets.feature_spec), specs(assets.label_spec), assets.global_step
        )
    except (text_format.ParseError, TypeError) as error:
        raise ExportError(f"{path} is damaged: {error}") from error
    if not manifest.feature_spec:
        raise ExportError(f"{path} is damaged: expected a feature_spec, found none")
    return manifest


def _warmup_request(manifest: Manifest, batch_size: int) -> bytes:
    log = message_class("PredictionLog")()
    request = log.predict_log.request
    request.model_spec.name, request.model_spec.signature_name = manifest.model_name, SERVING
    for key, value in made_up_batch(manifest.inputs(SERVING), batch_size).items():
        tensor = tf.make_tensor_proto(np.asarray(value))
        request.inputs.add(key=key, tensor_proto=tensor.SerializeToString())
    return bytes(log.SerializeToString())
