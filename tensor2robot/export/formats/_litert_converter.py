"""Converts signatures to built-in LiteRT ops."""

import os
import re
import tempfile
import warnings
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tensor2robot.errors import ExportError
from tensor2robot.export.arrays import graph_names
from tensor2robot.export.formats._litert_interpreter import native_stderr_hidden
from tensor2robot.export.manifest import ACT, ADAPT, STATE
from tensor2robot.export.runtime import CannotAdaptError, unknowns
from tensor2robot.export.saved_model import quiet, save_signatures
from tensor2robot.export.signatures import Signature, Tensors


def lower_gradient_ops(folder: str) -> None:
    """Rewrites the SavedModel in `folder`. It still computes the same."""
    path = os.path.join(folder, tf.saved_model.SAVED_MODEL_FILENAME_PB)
    with open(path, "rb") as file:
        model = saved_model_pb2.SavedModel.FromString(file.read())
    library = model.meta_graphs[0].graph_def.library
    nodes = [n for f in library.function for n in f.node_def if n.op == "BroadcastGradientArgs"]
    if not nodes:
        return
    names = {}
    for node in nodes:
        dtype = tf.as_dtype(node.attr["T"].type) if "T" in node.attr else tf.int32
        if dtype not in names:
            library.function.append(_broadcast_axes(dtype))
            names[dtype] = library.function[-1].signature.name
        node.op = names[dtype]
        node.ClearField("attr")
    with open(path, "wb") as file:
        file.write(model.SerializeToString())


def _broadcast_axes(dtype: tf.DType) -> Any:
    """A `FunctionDef` with the inputs and outputs of `BroadcastGradientArgs`."""

    def axes(first: tf.Tensor, second: tf.Tensor) -> list[tf.Tensor]:
        rank = tf.maximum(tf.size(first), tf.size(second))
        shapes = [tf.concat([tf.ones([rank - tf.size(s)], dtype), s], 0) for s in (first, second)]
        return [tf.cast(tf.reshape(tf.where(tf.equal(s, 1)), [-1]), dtype) for s in shapes]

    shape = tf.TensorSpec([None], dtype)
    traced = tf.function(axes, autograph=False).get_concrete_function(shape, shape).function_def
    definition = type(traced).FromString(traced.SerializeToString())
    definition.signature.name = f"broadcast_axes_{dtype.name}"
    for output, name in zip(definition.signature.output_arg, ("r0", "r1"), strict=True):
        definition.ret[name] = definition.ret.pop(output.name)
        output.name = name
    return definition


_REWRITE = (
    'Write that part of the model or its preprocessor with other ops in mode "infer" (for a '
    'recurrent layer, try unroll=True), or serve format="savedmodel".'
)


class _ConversionError(Exception):
    """Reads on from the name of a signature."""


def convert(
    name: str, predict: Signature, adapt: Signature | None, options: Mapping[str, Any]
) -> bytes:
    """Returns the flatbuffer of `predict`, under `name`, and of `adapt` if there is one.

    The option `precision` quantises weights to "float16" or "int8". With `calibration`, a list of
    inputs for one sample each, "int8" quantises activations too.
    """
    alone = {name: _for_one_sample(name, predict)}
    try:
        return _convert(alone | ({ADAPT: _without_solves(adapt)} if adapt else {}), options)
    except _ConversionError as error:
        if adapt is None:
            raise ExportError(f"{name} {error}. {_REWRITE}") from error
        convert(name, predict, None, options)  # If this fails, adapting elsewhere would not help.
        raise CannotAdaptError(f"{ADAPT} {error}.") from error


def _for_one_sample(name: str, signature: Signature) -> Signature:
    """Fixed shapes let LiteRT fold shape arithmetic, and recurrent layers need them."""
    batched = {
        key: tf.TensorSpec([1, *spec.shape[1:]], spec.dtype)
        for key, spec in signature.inputs.items()
        if name != ACT or not key.startswith(STATE)
    }
    return Signature({**signature.inputs, **batched}, signature.function)


def _without_solves(adapt: Signature) -> Signature:
    """Leaves out the state that NumPy can solve for, so that the converter prunes the solve."""

    def function(inputs: Tensors) -> Tensors:
        outputs = adapt.function(inputs)
        return {key: value for key, value in outputs.items() if key not in unknowns(outputs)}

    return Signature(adapt.inputs, function)


def _convert(signatures: Mapping[str, Signature], options: Mapping[str, Any]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        save_signatures(folder, signatures)
        lower_gradient_ops(folder)
        try:
            with native_stderr_hidden(), quiet(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Statistics for quantized inputs")
                warnings.filterwarnings("ignore", "(?s).*tf.lite.Interpreter is deprecated")
                converter = tf.lite.TFLiteConverter.from_saved_model(folder, list(signatures))
                converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
                # A recurrent layer that was traced for any batch size converts only with this.
                converter._experimental_default_to_single_batch_in_tensor_list_ops = True
                _set_precision(converter, options)
                return bytes(converter.convert())
        except Exception as error:  # The converter's own class is not public.
            raise _ConversionError(_reason(str(error))) from error


def _set_precision(converter: Any, options: Mapping[str, Any]) -> None:
    if precision := options.get("precision"):
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if precision == "float16":
        converter.target_spec.supported_types = [tf.float16]
    elif samples := options.get("calibration"):
        names = graph_names(samples[0])
        renamed = [{names[key]: value for key, value in sample.items()} for sample in samples]
        converter.representative_dataset = lambda: iter(renamed)


def _reason(message: str) -> str:
    ops = re.findall(r"'tf\.(\w+)' op|operation '(?:tf\.)(\w+)'", message)
    if names := sorted({name for pair in ops for name in pair if name}):
        dtypes = {"xf64>": ", or not for float64", "xbf16>": ", or not for bfloat16"}
        hint = next((text for mark, text in dtypes.items() if mark in message), "")
        return f"uses {', '.join(names)}, which LiteRT does not have built in{hint}"
    return f"does not convert to LiteRT ({message.strip().partition(chr(10))[0][:300]})"
