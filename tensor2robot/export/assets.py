"""The files in a SavedModel's `assets.extra`: the manifest, specs, a task and warm-up requests."""

import hashlib
import json
import os
import zipfile
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from google.protobuf import text_format

from tensor2robot._internal import fs
from tensor2robot._internal.fs import read_text, write_text
from tensor2robot.errors import ExportError, SpecError
from tensor2robot.export.arrays import Arrays, graph_names, made_up_batch
from tensor2robot.export.bundle import read_arrays, write_arrays
from tensor2robot.export.manifest import FILENAME, SERVING, Manifest
from tensor2robot.specs import TensorSpecStruct, protos, specs_from_json, specs_to_json
from tensor2robot.specs.protos import EXTRA_ASSETS_DIRECTORY, T2R_ASSETS_FILENAME

WARMUP_FILENAME = "tf_serving_warmup_requests"
_TASK_FILE = f"{EXTRA_ASSETS_DIRECTORY}/t2r_task.npz"
_CHECKSUMS = "sha256"

# Old readers skip a comment. Ours take it to mean that the manifest must be there too.
_HEADER = f"# The full description is in {FILENAME}.\n"

# The part of TensorFlow Serving's `PredictionLog` that a warm-up request uses.
PredictionLog = protos.build_messages(
    {
        "ModelSpec": [("name", 1, "string"), ("signature_name", 3, "string")],
        "Input": [("key", 1, "string"), ("tensor_proto", 2, "bytes")],
        "PredictRequest": [("model_spec", 1, "ModelSpec"), ("inputs", 2, "*Input")],
        "PredictLog": [("request", 1, "PredictRequest")],
        "PredictionLog": [("predict_log", 6, "PredictLog")],
    }
)[-1]


def write_assets(
    folder: str,
    manifest: Manifest,
    warmup_batch_sizes: Sequence[int] = (1,),
    arrays: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Fills `folder`/assets.extra. Call it last, since it takes the other files' checksums."""
    extra = os.path.join(folder, EXTRA_ASSETS_DIRECTORY)
    fs.make_dirs(extra)
    if arrays:
        with zipfile.ZipFile(os.path.join(folder, _TASK_FILE), "w") as archive:
            write_arrays(archive, arrays)
    checksums = {name: _checksum(folder, name) for name in fs.list_files(folder)}
    described = {**json.loads(manifest.to_json()), _CHECKSUMS: checksums}
    write_text(os.path.join(extra, FILENAME), json.dumps(described, indent=2) + "\n")
    write_text(os.path.join(extra, T2R_ASSETS_FILENAME), _HEADER + _to_pbtxt(manifest))
    if warmup_batch_sizes:
        try:
            with tf.io.TFRecordWriter(os.path.join(extra, WARMUP_FILENAME)) as writer:
                for size in warmup_batch_sizes:
                    writer.write(_warmup_request(manifest, size))
        except tf.errors.OpError as error:
            raise ExportError(f"Cannot write {WARMUP_FILENAME}: {error.message}") from error


def read_assets(folder: str) -> tuple[Manifest, Arrays]:
    """Checks the files, and reads the manifest and a task's arrays, or the TF1 library's specs."""
    path = os.path.join(folder, EXTRA_ASSETS_DIRECTORY, FILENAME)
    old_path = os.path.join(folder, EXTRA_ASSETS_DIRECTORY, T2R_ASSETS_FILENAME)
    if not fs.exists(path):
        if not fs.exists(old_path):
            raise ExportError(
                f"{folder} has no {EXTRA_ASSETS_DIRECTORY}/{T2R_ASSETS_FILENAME}, so its specs are "
                "unknown. It is incomplete, or export_model did not write it."
            )
        if not (text := read_text(old_path, ExportError)).startswith(_HEADER):
            return _from_pbtxt(text, old_path), {}
    manifest = Manifest.from_json(text := read_text(path, ExportError), path)
    checksums = json.loads(text).get(_CHECKSUMS, {})
    for name, checksum in checksums.items():
        is_there = os.path.isfile(os.path.join(folder, name))
        if not is_there or _checksum(folder, name) != checksum:
            fault = "does not match its checksum" if is_there else "is missing"
            raise ExportError(f"{folder} does not load: {name} {fault}. Copy it again.")
    if _TASK_FILE not in checksums:
        return manifest, {}
    with zipfile.ZipFile(os.path.join(folder, _TASK_FILE)) as archive:
        return manifest, read_arrays(archive)


def _checksum(folder: str, name: str) -> str:
    digest = hashlib.sha256()
    with open(os.path.join(folder, name), "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _to_pbtxt(manifest: Manifest) -> str:
    assets = protos.T2RAssets(
        feature_spec=specs_from_json(manifest.feature_spec).to_proto(),
        label_spec=specs_from_json(manifest.label_spec).to_proto(),
        global_step=min(manifest.global_step, 2**31 - 1),
    )
    return str(text_format.MessageToString(assets))


def _from_pbtxt(text: str, path: str) -> Manifest:
    try:
        assets = text_format.Parse(text, protos.T2RAssets())
        structs = map(TensorSpecStruct.from_proto, (assets.feature_spec, assets.label_spec))
        features, labels = map(specs_to_json, structs)
        manifest = Manifest(features, labels, assets.global_step)
    except (text_format.ParseError, TypeError, SpecError) as error:
        raise ExportError(f"{path} is damaged: {error}") from error
    if not manifest.feature_spec:
        raise ExportError(f"{path} is damaged: expected a feature_spec, found none")
    return manifest


def _warmup_request(manifest: Manifest, batch_size: int) -> bytes:
    log = PredictionLog()
    request = log.predict_log.request
    request.model_spec.name, request.model_spec.signature_name = manifest.model_name, SERVING
    batch = made_up_batch(manifest.graph_inputs(SERVING), batch_size)
    for key, name in graph_names(batch).items():
        tensor = tf.make_tensor_proto(np.asarray(batch[key]))
        request.inputs.add(key=name, tensor_proto=tensor.SerializeToString())
    return bytes(log.SerializeToString())
