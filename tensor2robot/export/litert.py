"""Converts signatures to built-in LiteRT ops, and checks the result against TensorFlow."""

import re
import tempfile
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tensor2robot.errors import ExportError, T2RError
from tensor2robot.export.array_spec import made_up_batch
from tensor2robot.export.litert_file import LiteRTFile
from tensor2robot.export.litert_lowering import lower_gradient_ops
from tensor2robot.export.litert_model import Arrays, LiteRTModel, native_stderr_hidden
from tensor2robot.export.manifest import ACT, ADAPT, SERVING, STATE, SYSTEM, Manifest
from tensor2robot.export.saved_model import save_signatures
from tensor2robot.export.signatures import Signature, Tensors
from tensor2robot.export.systems import solved, unknowns

TOLERANCE = 1e-4

_ADAPT_ELSEWHERE = (
    "Adapt where TensorFlow is installed, and convert that task's policy: `t2r adapt EXPORT DEMOS "
    '--out policy.tflite`, or predictor.adapt(...).save("policy.tflite"). To adapt on the robot, '
    "train with ANILInnerLoop and a linear last layer."
)
_REWRITE = (
    'Write that part of the model or its preprocessor with other ops in mode "infer" (for a '
    'recurrent layer, try unroll=True), or serve format="savedmodel".'
)


def convert(signatures: Mapping[str, Signature], manifest: Manifest) -> LiteRTFile:
    """Converts `serving_default`, or for a model that adapts, `act` and `adapt`."""
    name = ACT if manifest.adapts else SERVING
    chosen = {name: _for_one_sample(signatures[name])}
    if manifest.adapts:
        chosen[ADAPT] = _without_solves(signatures[ADAPT])
        manifest = manifest.for_samples()  # The file has no `serving_default` to take whole tasks.
    try:
        model = _convert(chosen)
    except _ConversionError as error:
        if manifest.adapts:
            _convert_or_refuse(name, chosen[name])  # Adapting elsewhere would not help with this.
            raise ExportError(f"{ADAPT} {error}. {_ADAPT_ELSEWHERE}") from error
        raise ExportError(f"{name} {error}. {_REWRITE}") from error
    empty = _call(signatures[ADAPT], _samples(manifest, ADAPT, 0)) if manifest.adapts else {}
    empty = {key: value for key, value in empty.items() if not key.startswith(SYSTEM)}
    _verify(LiteRTModel(model, name), name, signatures, manifest, _state(empty))
    return LiteRTFile(model, manifest, empty)


class _ConversionError(Exception):
    """Reads on from the name of a signature."""


def _for_one_sample(signature: Signature) -> Signature:
    """Fixed shapes let LiteRT fold shape arithmetic, and recurrent layers need them."""
    inputs = {
        key: spec if key.startswith(STATE) else tf.TensorSpec([1, *spec.shape[1:]], spec.dtype)
        for key, spec in signature.inputs.items()
    }
    return Signature(inputs, signature.function)


def _without_solves(adapt: Signature) -> Signature:
    """Leaves out the state that NumPy can solve for, so that the converter prunes the solve."""

    def function(inputs: Tensors) -> Tensors:
        outputs = adapt.function(inputs)
        return {key: value for key, value in outputs.items() if key not in unknowns(outputs)}

    return Signature(adapt.inputs, function)


def _convert(signatures: Mapping[str, Signature]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        save_signatures(folder, signatures)
        lower_gradient_ops(folder)
        try:
            with native_stderr_hidden():
                converter = tf.lite.TFLiteConverter.from_saved_model(folder, list(signatures))
                converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
                # A recurrent layer that was traced for any batch size converts only with this.
                converter._experimental_default_to_single_batch_in_tensor_list_ops = True
                return bytes(converter.convert())
        except Exception as error:  # The converter's own class is not public.
            raise _ConversionError(_reason(str(error))) from error


def _convert_or_refuse(name: str, signature: Signature) -> None:
    try:
        _convert({name: signature})
    except _ConversionError as error:
        raise ExportError(f"{name} {error}. {_REWRITE}") from error


def _reason(message: str) -> str:
    ops = re.findall(r"'tf\.(\w+)' op|operation '(?:tf\.)(\w+)'", message)
    if names := sorted({name for pair in ops for name in pair if name}):
        dtype = ", or not for float64" if "xf64>" in message else ""
        return f"uses {', '.join(names)}, which LiteRT does not have built in{dtype}"
    return f"does not convert to LiteRT ({message.strip().partition(chr(10))[0][:300]})"


def _verify(
    model: LiteRTModel,
    name: str,
    signatures: Mapping[str, Signature],
    manifest: Manifest,
    state: Arrays,
) -> None:
    batch = _samples(manifest, name, 2)

    def compare(what: str, found: Arrays, state: Arrays, advice: str) -> None:
        expected, again = (_call(signatures[name], batch | state) for _ in range(2))
        steady = {k: v for k, v in expected.items() if np.array_equal(v, again[k])}
        _check(what, steady, found, advice)

    try:
        advice = "LiteRT runs one sample at a time, so none may depend on the others in its batch."
        compare(name, model.run(batch, state), state, advice)
        for size in (1, 5) if manifest.adapts else ():
            samples = _samples(manifest, ADAPT, size)
            expected, found = _call(signatures[ADAPT], samples), model.adapt(samples)
            # A solve magnifies rounding, so systems are compared before it, and one is solved.
            systems = {key: value for key, value in expected.items() if key.startswith(SYSTEM)}
            _check(ADAPT, systems, found, _ADAPT_ELSEWHERE)
            found = model.run(batch, _state(solved(found | systems)))
            compare(ADAPT, found, _state(expected), _ADAPT_ELSEWHERE)
    except ExportError:
        raise
    except T2RError as error:
        raise ExportError(f"The converted model does not run. {error} {_REWRITE}") from error


def _check(what: str, expected: Arrays, found: Arrays, advice: str) -> None:
    for key, value in expected.items():
        if problem := _difference(value, found[key]):
            raise ExportError(
                f"Converted to LiteRT, {what} gives another {key!r} than TensorFlow does: "
                f"{problem}. Nothing was written. {advice}"
            )


def _difference(expected: np.ndarray, found: np.ndarray) -> str | None:
    if expected.shape != found.shape:
        return f"expected the shape {expected.shape}, found {found.shape}"
    if expected.dtype.kind != "f":
        return None if np.array_equal(expected, found) else f"expected {expected}, found {found}"
    limit = TOLERANCE * max(1.0, np.abs(expected).max(initial=0))
    gap = np.abs(expected - found).max(initial=0)
    return None if gap <= limit else f"expected a difference up to {limit:.2g}, found {gap:.2g}"


def _samples(manifest: Manifest, signature: str, size: int) -> Arrays:
    return made_up_batch(manifest.inputs(signature), size, seed=size)


def _state(adapted: Arrays) -> Arrays:
    return {key: value for key, value in adapted.items() if key.startswith(STATE)}


def _call(signature: Signature, inputs: Arrays) -> Arrays:
    outputs = signature.concrete(*(tf.constant(inputs[key]) for key in signature.inputs))
    return {key: np.asarray(value.numpy()) for key, value in outputs.items()}
