"""Runs a LiteRT file, with NumPy and LiteRT alone."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from tensor2robot.errors import ExportError
from tensor2robot.export import litert_file
from tensor2robot.export.formats import LITERT
from tensor2robot.export.litert_model import LiteRTModel
from tensor2robot.export.manifest import ACT, ADAPT, FEATURES, SERVING, STATE, Manifest
from tensor2robot.export.systems import solved
from tensor2robot.predictors.checks import Arrays
from tensor2robot.predictors.runtime import Runner, Runtime


class LiteRTRuntime(Runtime):
    format = LITERT

    def __init__(self, path: str) -> None:
        self._file = file = litert_file.read(path)
        self.manifest = file.manifest
        if file.signature == ACT:
            self.initial_state = {k: v for k, v in file.arrays.items() if k.startswith(STATE)}
        try:
            self._model = LiteRTModel(file.model, file.signature)
        except ExportError as error:
            raise ExportError(f"{path}: {error}") from error

    def runner(self, signature: str, state: Mapping[str, np.ndarray] | None = None) -> Runner:
        run, constants = self._model.run, state or {}
        if signature == ADAPT:
            return self._adapt
        if signature == SERVING:
            return lambda batch: run(batch, constants)
        return lambda batch: run({FEATURES + key: v for key, v in batch.items()}, constants)

    def save(self, path: str, format: str, manifest: Manifest, state: Arrays | None) -> str:
        if format != LITERT:
            raise ExportError(
                f'A LiteRT file cannot become a {format}. Save it as format="litert", or start '
                "from the SavedModel."
            )
        file = self._file
        if state is not None:
            file = dataclasses.replace(file, manifest=manifest, arrays=state)
        return litert_file.write(path, file)

    def _adapt(self, samples: Arrays) -> Arrays:
        is_empty = not len(next(iter(samples.values())))  # LiteRT's kernels vary on empty tensors.
        return dict(self._file.arrays) if is_empty else solved(self._model.adapt(samples))
