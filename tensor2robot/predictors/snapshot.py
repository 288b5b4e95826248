"""One version of a model, adapted or not, warm and ready to call."""

import functools
import os

import numpy as np

from tensor2robot.errors import ExportError, T2RError
from tensor2robot.export import litert_file, versions
from tensor2robot.export.array_spec import made_up_batch
from tensor2robot.export.manifest import ACT, ADAPT, REPORT, SERVING, STATE, Manifest
from tensor2robot.predictors.checks import Arrays, InputChecker, TaskChecker, check_finite
from tensor2robot.predictors.runtime import Runtime


class Snapshot:
    """Never changes once it is warm, so replacing a reference to it is an atomic swap.

    Attributes:
      manifest: Describes `predict`. The runtime's own describes `adapt`.
      problem: What went wrong on made-up inputs while warming, if anything did.
      output_shapes: The shapes of one sample's outputs, as warming found them.
    """

    def __init__(
        self,
        runtime: Runtime,
        path: str,
        version: int,
        manifest: Manifest | None = None,
        state: Arrays | None = None,
    ) -> None:
        self.runtime, self.path, self.version = runtime, path, version
        self.manifest = manifest or runtime.manifest
        self.problem: str | None = None
        self.output_shapes: dict[str, tuple[int, ...]] = {}
        self._state = state
        state = runtime.initial_state if state is None else state
        checker = TaskChecker if self.manifest.adapts and state is None else InputChecker
        self._check = checker(self.manifest.inputs(SERVING), "The features")
        self._run = runtime.runner(SERVING if state is None else ACT, state)

    @classmethod
    def load(cls, path: str) -> "Snapshot":
        """Loads and warms one SavedModel or LiteRT file."""
        runtime: Runtime
        if file := litert_file.find(path):
            from tensor2robot.predictors.litert_runtime import LiteRTRuntime

            runtime = LiteRTRuntime(file)
        else:
            try:
                from tensor2robot.predictors.saved_model_runtime import SavedModelRuntime
            except ModuleNotFoundError as error:
                raise ExportError(
                    f"{path} is a SavedModel, which needs TensorFlow ({error}). Where that is "
                    f"installed, run: t2r export --from_export {path} --out policy.tflite"
                ) from error
            runtime = SavedModelRuntime(path)
        version = versions.version_number(path)
        step = runtime.manifest.global_step
        return cls(runtime, path, step if version is None else version).warmed()

    def warmed(self) -> "Snapshot":
        """Runs each signature, since a first call optimises the graph and allocates its buffers."""
        try:
            if self.manifest.adapts:
                adapted = self._adapted(made_up_batch(self.manifest.inputs(ADAPT), 2))
                adapted._run(made_up_batch(adapted._check.specs, 1))
            batch = made_up_batch(self._check.specs, 1)
            for _ in range(2):
                self.output_shapes = {k: v.shape[1:] for k, v in self.predict(batch).items()}
        except T2RError as error:
            self.problem = f"on made-up inputs: {error}"
        return self

    def predict(self, features: object) -> Arrays:
        batch, is_single = self._check(features)
        outputs = self._run(batch)
        check_finite(outputs, "Output", " No prediction was returned.")
        if is_single:
            return {k: v[0, ...] if v.shape[:1] == (1,) else v for k, v in outputs.items()}
        return outputs

    @property
    def adaptable_manifest(self) -> Manifest:
        manifest = self.runtime.manifest
        if manifest.adapts:
            return manifest
        if manifest.adapted_on is not None:
            raise ExportError(
                f"{self.path} is one task's frozen policy. Adapt the export that it came from."
            )
        raise ExportError(
            f"{self.path} holds a model that does not adapt. Wrap it in MAMLModel and train that."
        )

    def checked_samples(self, samples: dict[str, object]) -> Arrays:
        """A copy of `features/...` and `labels/...` as `adapt` takes them. {} is no samples."""
        if not samples:
            return made_up_batch(self._check_samples.specs, 0)
        return {key: np.array(value) for key, value in self._check_samples(samples)[0].items()}

    def adapted(self, samples: Arrays) -> "Snapshot":
        """This version after adapting on checked samples."""
        return self._adapted(samples).warmed()

    def save(self, path: str, format: str) -> str:
        return self.runtime.save(os.fspath(path), format, self.manifest, self._state)

    @functools.cached_property
    def _check_samples(self) -> InputChecker:
        return InputChecker(self.adaptable_manifest.inputs(ADAPT), "The demonstrations")

    def _adapted(self, samples: Arrays) -> "Snapshot":
        outputs = self.runtime.runner(ADAPT)(samples)
        state = {key: value for key, value in outputs.items() if key.startswith(STATE)}
        check_finite(state, "Adapting diverged, in", " Check the demonstrations and their units.")
        report = {
            key.removeprefix(REPORT): outputs[key].tolist()
            for key in sorted(outputs)
            if key.startswith(REPORT)
        }
        size = len(next(iter(samples.values())))
        manifest = self.adaptable_manifest.frozen({"num_samples": size, "report": report})
        return Snapshot(self.runtime, self.path, self.version, manifest, state)
