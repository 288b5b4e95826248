"""Runs a SavedModel, from either engine or from the TF1 library."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tensor2robot.errors import ExportError, SpecError
from tensor2robot.export.assets import read_assets
from tensor2robot.export.formats import SAVED_MODEL, write_export
from tensor2robot.export.manifest import ACT, ADAPT, FEATURES, SERVING, SYSTEM, Manifest
from tensor2robot.export.saved_model import read_saved_model
from tensor2robot.export.signatures import frozen_signature
from tensor2robot.predictors.checks import Arrays
from tensor2robot.predictors.runtime import Runner, Runtime


class SavedModelRuntime(Runtime):
    format = SAVED_MODEL

    def __init__(self, folder: str) -> None:
        self.manifest = read_assets(folder)
        self.signatures, step = read_saved_model(folder)
        if step is not None and not self.manifest.model_name:  # The TF1 library often wrote none.
            self.manifest = dataclasses.replace(self.manifest, global_step=step)
        for name in (SERVING, ADAPT, ACT) if self.manifest.adapts else (SERVING,):
            if name not in self.signatures:
                found = sorted(self.signatures)
                raise ExportError(f"{folder}: expected the signature {name!r}, found {found}")
        inputs, known = self.signatures[SERVING].inputs, self.manifest.inputs(SERVING)
        if not set(inputs) <= set(known):
            raise ExportError(
                f"{folder}: expected {SERVING} to take the arrays {list(known)}, found "
                f"{list(inputs)}. Of the TF1 library's exports, load the numpy one."
            )

    def runner(self, signature: str, state: Mapping[str, np.ndarray] | None = None) -> Runner:
        function = self.signatures[signature].function
        constants = {key: tf.constant(value) for key, value in (state or {}).items()}
        prefix = "" if state is None else FEATURES

        def run(batch: Arrays) -> Arrays:
            tensors = {prefix + key: tf.constant(value) for key, value in batch.items()}
            try:
                outputs = function(tensors | constants)
            except tf.errors.OpError as error:
                is_input = isinstance(error, tf.errors.InvalidArgumentError)
                reason = error.message.strip().rpartition("\n\n")[2]
                raise (SpecError if is_input else ExportError)(
                    f"The model's {signature} failed on these inputs: {reason}"
                ) from error
            unused = SYSTEM if signature == ADAPT else ()
            return {
                k: np.asarray(v.numpy()) for k, v in outputs.items() if not k.startswith(unused)
            }

        return run

    def save(self, path: str, format: str, manifest: Manifest, state: Arrays | None) -> str:
        signatures = self.signatures
        if state is not None:
            signatures = {SERVING: frozen_signature(signatures[ACT], state)}
        return write_export(path, format, signatures, manifest)
