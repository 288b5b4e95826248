"""Converts signatures to built-in LiteRT ops."""

import re
import tempfile
import warnings
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tensor2robot.errors import ExportError
from tensor2robot.export.formats._litert_interpreter import native_stderr_hidden
from tensor2robot.export.formats._litert_lowering import lower_gradient_ops
from tensor2robot.export.manifest import ACT, ADAPT, STATE
from tensor2robot.export.names import graph_names
from tensor2robot.export.runtime import CannotAdaptError
from tensor2robot.export.saved_model import quiet, save_signatures
from tensor2robot.export.signatures import Signature, Tensors
from tensor2robot.export.systems import unknowns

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
