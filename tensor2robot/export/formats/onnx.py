"""An ONNX file of a plain model or of one task's policy. Loading it needs only ONNX Runtime."""

import logging
from typing import TYPE_CHECKING, Any

import numpy as np

from tensor2robot.errors import ExportError, SpecError, import_extra
from tensor2robot.export.arrays import Arrays
from tensor2robot.export.bundle import Bundle
from tensor2robot.export.manifest import SERVING, Manifest
from tensor2robot.export.runtime import Export, Runtime

if TYPE_CHECKING:
    from tensor2robot.export.signatures import Signature

FILENAME, SUFFIX = "model.onnx", ".onnx"

_OPSET = 17
_OUTPUT = "output/"  # Before an output that has an input's name, which ONNX does not allow.
_ADVICE = 'Write that part with other ops in mode "infer", or choose another format.'


def write(path: str, export: Export) -> None:
    """Converts `serving_default`, for batches of any size."""
    model = _convert(export.signatures[SERVING]).SerializeToString()
    Bundle(model, export.manifest, export.arrays).write(path, _as_unknown_field)


def load(path: str) -> Runtime:
    """Loads a file once it matches its checksum."""
    return OnnxRuntime(Bundle.read(path), path)


class OnnxRuntime(Runtime):
    def __init__(self, bundle: Bundle, path: str) -> None:
        super().__init__(bundle.manifest, bundle.arrays)
        onnxruntime = import_extra("onnxruntime", "onnx", "An ONNX file")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Failures raise.
        # Its threads would otherwise keep every core busy between a control loop's steps.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            session = onnxruntime.InferenceSession(bundle.model, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its classes have no other base.
            raise ExportError(f"ONNX Runtime cannot run {path}: {error}") from error
        self._model, self._session = bundle.model, session
        renamed = {_OUTPUT + node.name: node.name for node in session.get_inputs()}
        self._outputs = [renamed.get(node.name, node.name) for node in session.get_outputs()]

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        try:
            return dict(zip(self._outputs, self._session.run(None, inputs), strict=True))
        except Exception as error:
            raise SpecError(f"The ONNX model rejected its inputs: {error}") from error

    def rewrite(self, path: str, manifest: Manifest, arrays: Arrays) -> None:
        Bundle(self._model, manifest, arrays).write(path, _as_unknown_field)


def _as_unknown_field(size: int) -> bytes:
    """The head of field 2047 of a protocol buffer, so that ONNX's readers skip the archive."""
    head = [0xFA, 0x7F]
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size])


def _convert(signature: "Signature") -> Any:
    import tensorflow as tf

    from tensor2robot.export.saved_model import check_portable, quiet

    onnx, tf2onnx = (import_extra(name, "onnx", "Writing ONNX") for name in ("onnx", "tf2onnx"))
    check_portable({SERVING: signature.concrete})
    if strings := [key for key, spec in signature.inputs.items() if spec.dtype == tf.string]:
        raise ExportError(f"{SERVING} takes the strings {strings}, which ONNX cannot. {_ADVICE}")

    # The converter rewrites names that it does not like, so it is given ones that it does.
    inputs = {f"input{n}": key for n, key in enumerate(signature.inputs)}
    outputs = {f"output{n}": key for n, key in enumerate(signature.concrete.structured_outputs)}
    specs = [tf.TensorSpec.from_spec(signature.inputs[key], name) for name, key in inputs.items()]

    def function(*tensors: Any) -> dict[str, Any]:
        results = signature.concrete(*tensors)
        return {name: tf.identity(results[key]) for name, key in outputs.items()}

    try:
        with quiet(logging.getLogger("tf2onnx.tfonnx"), below=logging.CRITICAL):
            model, _ = tf2onnx.convert.from_function(
                tf.function(function, autograph=False),
                specs,
                opset=_OPSET,
                custom_op_handlers={"Erfc": (_erfc, [])},
            )
    except Exception as error:  # The converter raises nearly any kind.
        reason = str(error).strip().partition("\n")[0][:300]
        raise ExportError(f"{SERVING} does not convert to ONNX ({reason}). {_ADVICE}") from error
    graph = model.graph
    if ops := sorted({n.op_type for n in graph.node if not onnx.defs.has(n.op_type, n.domain)}):
        raise ExportError(f"{SERVING} uses {', '.join(ops)}, which ONNX does not have. {_ADVICE}")
    for value in graph.input:
        old, value.name = value.name, inputs[value.name]
        if old != value.name:
            graph.node.insert(0, onnx.helper.make_node("Identity", [value.name], [old]))
    for value in graph.output:
        old, key = value.name, outputs[value.name]
        value.name = _OUTPUT + key if key in signature.inputs else key
        if old != value.name:
            graph.node.append(onnx.helper.make_node("Identity", [old], [value.name]))
    return model


def _erfc(graph: Any, node: Any, *_: object) -> None:
    """Rewrites the op behind Keras's GELU, which the converter lacks, as 1 - erf."""
    one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", list(node.input))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])
