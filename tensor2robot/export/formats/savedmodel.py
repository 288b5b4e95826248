"""TensorFlow's SavedModel, in TensorFlow Serving's layout. It also loads the TF1 library's."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from tensor2robot.errors import ExportError, SpecError
from tensor2robot.export.arrays import Arrays
from tensor2robot.export.manifest import ACT, ADAPT, SERVING, SYSTEM
from tensor2robot.export.runtime import Export, Runtime

if TYPE_CHECKING:
    from tensor2robot.export.signatures import Signature

FILENAME = "saved_model.pb"
ADAPTS = True


def write(path: str, export: Export) -> None:
    """Writes the signatures, the variables that they read, and the assets."""
    from tensor2robot.export.assets import write_assets
    from tensor2robot.export.saved_model import save_signatures

    folder = os.path.dirname(path)
    save_signatures(folder, export.signatures)
    batch_sizes = export.options.get("warmup_batch_sizes", (1,))
    write_assets(folder, export.manifest, batch_sizes, export.arrays)


def load(path: str) -> Runtime:
    """Loads the folder that holds `path`, once its files match their checksums."""
    return SavedModelRuntime(os.path.dirname(path))


class SavedModelRuntime(Runtime):
    signatures: Mapping[str, "Signature"]

    def __init__(self, folder: str) -> None:
        try:
            from tensor2robot.export.assets import read_assets
            from tensor2robot.export.saved_model import read_saved_model
        except ModuleNotFoundError as error:
            raise ExportError(
                f"{folder} is a SavedModel, which needs TensorFlow ({error}). Where that is "
                f"installed, run: t2r export --from_export {folder} --out policy.tflite"
            ) from error
        super().__init__(*read_assets(folder))
        self.signatures, step = read_saved_model(folder)
        if step is not None and not self.manifest.model_name:  # The TF1 library often wrote none.
            self.manifest = dataclasses.replace(self.manifest, global_step=step)
        for name in (SERVING, ADAPT, ACT) if self.manifest.learner else (SERVING,):
            if name not in self.signatures:
                found = sorted(self.signatures)
                raise ExportError(f"{folder}: expected the signature {name!r}, found {found}")
        inputs, known = self.signatures[SERVING].inputs, self.manifest.graph_inputs(SERVING)
        if not set(inputs) <= set(known):
            raise ExportError(
                f"{folder}: expected {SERVING} to take the arrays {list(known)}, found "
                f"{list(inputs)}. Of the TF1 library's exports, load the numpy one."
            )

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        return self.bind(signature, {})(inputs)

    def bind(self, signature: str, state: Arrays) -> Callable[[Arrays], Arrays]:
        import tensorflow as tf

        function = self.signatures[signature].function
        constants = {key: tf.constant(value) for key, value in state.items()}
        unused = SYSTEM if signature == ADAPT else ()  # The graph has solved them.

        def run(batch: Arrays) -> Arrays:
            try:
                outputs = function({k: tf.constant(v) for k, v in batch.items()} | constants)
            except tf.errors.OpError as error:
                is_input = isinstance(error, tf.errors.InvalidArgumentError)
                reason = error.message.strip().rpartition("\n\n")[2]
                raise (SpecError if is_input else ExportError)(
                    f"The model's {signature} failed on these inputs: {reason}"
                ) from error
            return {
                k: np.asarray(v.numpy()) for k, v in outputs.items() if not k.startswith(unused)
            }

        return run
