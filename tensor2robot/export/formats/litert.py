"""A LiteRT file of built-in ops. Loading, adapting and saving it again need no TensorFlow."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from tensor2robot.errors import ExportError
from tensor2robot.export.arrays import Arrays, batch_size, made_up_batch
from tensor2robot.export.bundle import Bundle
from tensor2robot.export.formats._litert_interpreter import LiteRTModel
from tensor2robot.export.manifest import ACT, ADAPT, SERVING, SYSTEM, Manifest, under
from tensor2robot.export.runtime import Export, Runtime, state_of

FILENAME, SUFFIX = "model.tflite", ".tflite"
ADAPTS = True

# LiteRT's kernels vary on empty tensors, so a file holds what `adapt` returns for no samples: as
# its own arrays if it is no task's, and otherwise under this prefix.
_UNADAPTED = "unadapted/"


def write(path: str, export: Export) -> None:
    """Converts `act` and `adapt` if there is a state to act from, else `serving_default`."""
    from tensor2robot.export.formats._litert_converter import convert

    manifest, signatures, unadapted = export.manifest, export.signatures, {}
    name = ACT if manifest.adapts or state_of(export.arrays) else SERVING
    adapt = signatures[ADAPT] if manifest.learner else None
    model = convert(name, signatures[name], adapt, export.options)
    if adapt:
        outputs = adapt.run(made_up_batch(manifest.graph_inputs(ADAPT), 0))
        unadapted = {key: value for key, value in outputs.items() if not key.startswith(SYSTEM)}
    if manifest.adapts:
        manifest = manifest.for_samples()  # The file has no `serving_default` to take whole tasks.
    _write(path, Bundle(model, manifest, export.arrays), unadapted)


def load(path: str) -> Runtime:
    """Loads a file once it matches its checksum. LiteRT would run damaged weights, or crash."""
    bundle = Bundle.read(path)
    try:
        return LiteRTRuntime(bundle)
    except ExportError as error:
        raise ExportError(f"{path}: {error}") from error


def _write(path: str, bundle: Bundle, unadapted: Mapping[str, np.ndarray]) -> None:
    arrays = dict(unadapted if bundle.manifest.adapts else bundle.arrays)
    if bundle.manifest.teachable:
        arrays |= {_UNADAPTED + key: value for key, value in unadapted.items()}
    dataclasses.replace(bundle, arrays=arrays).write(path)


class LiteRTRuntime(Runtime):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle.manifest, bundle.arrays)
        self._flatbuffer = bundle.model
        self._unadapted = self.arrays if self.manifest.adapts else under(_UNADAPTED, self.arrays)
        self._model = LiteRTModel(bundle.model, ACT if self.state else SERVING)

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        if signature == ADAPT:
            return self._model.adapt(inputs) if batch_size(inputs) else dict(self._unadapted)
        state = state_of(inputs) if signature == ACT else {}
        return self._model.run({k: v for k, v in inputs.items() if k not in state}, state)

    def bind(self, signature: str, state: Arrays) -> Callable[[Arrays], Arrays]:
        return lambda batch: self._model.run(batch, state)

    def rewrite(self, path: str, manifest: Manifest, arrays: Arrays) -> None:
        _write(path, Bundle(self._flatbuffer, manifest, arrays), self._unadapted)
