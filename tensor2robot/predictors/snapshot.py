"""One version of a model, adapted or not, warm and ready to call."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tensor2robot.errors import ExportError, T2RError
from tensor2robot.export.array_spec import Arrays, batch_size, made_up_batch
from tensor2robot.export.formats import Format
from tensor2robot.export.manifest import ACT, ADAPT, FEATURES, REPORT, SERVING, Manifest, under
from tensor2robot.export.reading import read_export
from tensor2robot.export.runtime import Runtime, state_of
from tensor2robot.export.systems import solved
from tensor2robot.export.versions import version_number
from tensor2robot.predictors.checks import InputChecker, TaskChecker, check_finite, one_sample
from tensor2robot.predictors.demonstrations import (
    Demonstration,
    count_samples,
    prefixed,
    to_samples,
    unpack,
)
from tensor2robot.specs.keys import NOISE


@dataclasses.dataclass(eq=False)
class Snapshot:
    """Never changes once it is warm, so replacing a reference to it is an atomic swap.

    Attributes:
      manifest: Describes `predict`. The runtime's own describes `adapt`.
      state: What `act` takes. Empty where `serving_default` predicts.
      problem: What went wrong on made-up inputs while warming, if anything did.
      output_shapes: The shapes of one sample's outputs, as warming found them.
    """

    format: Format
    runtime: Runtime
    path: str
    version: int
    manifest: Manifest
    state: Arrays
    demonstrations: tuple[Demonstration, ...]

    def __post_init__(self) -> None:
        self.problem: str | None = None
        self.output_shapes: dict[str, tuple[int, ...]] = {}
        self._signature = ACT if self.state else SERVING
        self._prefix = FEATURES if self.state else ""
        checker = TaskChecker if self.manifest.adapts and not self.state else InputChecker
        self._check = checker(self.manifest.inputs(SERVING), "The features")
        self._noise = self.manifest.graph_inputs(self._signature).get(self._prefix + NOISE)
        self._run = self.runtime.bind(self._signature, self.state)

    @classmethod
    def load(cls, path: str) -> "Snapshot":
        """Loads and warms one export."""
        format, runtime = read_export(path)
        manifest, version = runtime.manifest, version_number(path)
        version = manifest.global_step if version is None else version
        kept = unpack(runtime.arrays)
        return cls(format, runtime, path, version, manifest, runtime.state, kept)._warmed(
            adapt=True
        )

    def predict(self, features: object, random: np.random.Generator) -> Arrays:
        """The outputs for a caller's features. `random` draws the noise of a model that samples."""
        has_noise = self._noise and isinstance(features, Mapping) and NOISE in features
        batch, is_single = (self._check_with_noise if has_noise else self._check)(features)
        if not is_single and not batch_size(batch):  # Kernels vary on empty tensors.
            outputs = self._run(self.graph_inputs(made_up_batch(self._check.specs, 1), random))
            return {k: v[:0] if v.shape[:1] == (1,) else v for k, v in outputs.items()}
        outputs = self._run(self.graph_inputs(batch, random))
        check_finite(outputs, "Output", " No prediction was returned.")
        return one_sample(outputs) if is_single else outputs

    def graph_inputs(self, batch: Arrays, random: np.random.Generator) -> Arrays:
        """A checked batch as the signature that predicts takes it, but for the state."""
        if self._noise and NOISE not in batch:
            shape = (batch_size(batch), *(self.manifest.noise_shape or ()))
            batch = batch | {NOISE: random.standard_normal(shape, np.float32)}
        if self.manifest.sentences:
            batch = self._encoded(batch, "")
        return prefixed(self._prefix, batch) if self._prefix else batch

    @property
    def adaptable_manifest(self) -> Manifest:
        """Describes `adapt`, or raises with the reason why there is none."""
        if learner := self.runtime.manifest.learner:
            return learner
        if self.manifest.adapted_on is None:
            raise ExportError(
                f"{self.path} holds a model that does not adapt. Wrap it in TaskModel and train it."
            )
        advice = (
            "Give its demonstrations to the export that it came from: "
            "load_predictor(EXPORT).adapt_to_demonstrations(task.demonstrations), or "
            f"t2r adapt EXPORT --add_to {self.path}"
            if self.demonstrations
            else "Adapt the export that it came from, and to teach the task further another day, "
            "save it with keep_demonstrations=True."
        )
        raise ExportError(f"{self.path} is one task's frozen policy. {advice}")

    def adapted(self, demonstrations: Sequence[Demonstration]) -> "Snapshot":
        """This version after adapting on these demonstrations alone."""
        samples = to_samples(demonstrations, self.adaptable_manifest)
        return self._adapted(samples, tuple(demonstrations))._warmed(adapt=False)

    def _adapted(self, samples: Arrays, demonstrations: tuple[Demonstration, ...]) -> "Snapshot":
        outputs = solved(self.runtime.run(ADAPT, self._encoded(samples, FEATURES)))
        state = state_of(outputs)
        check_finite(state, "Adapting diverged, in", " Check the demonstrations and their units.")
        report = {key: value.tolist() for key, value in sorted(under(REPORT, outputs).items())}
        facts = {"num_samples": count_samples(demonstrations), "report": report}
        manifest = self.adaptable_manifest.frozen(facts)
        return dataclasses.replace(
            self, manifest=manifest, state=state, demonstrations=demonstrations
        )

    def _warmed(self, adapt: bool) -> "Snapshot":
        """Runs each signature, since a first call optimises the graph and allocates its buffers."""
        random = np.random.default_rng(0)
        try:
            if adapt and self.manifest.learner:
                adapted = self._adapted(made_up_batch(self.manifest.inputs(ADAPT), 2), ())
                adapted._run(adapted.graph_inputs(made_up_batch(adapted._check.specs, 1), random))
            for _ in range(2):
                outputs = self.predict(made_up_batch(self._check.specs, 1), random)
            self.output_shapes = {key: value.shape[1:] for key, value in outputs.items()}
        except T2RError as error:
            self.problem = f"on made-up inputs: {error}"
        return self

    @functools.cached_property
    def _check_with_noise(self) -> Callable[[object], tuple[Arrays, bool]]:
        noise = {NOISE: self._noise} if self._noise else {}
        return InputChecker({**self._check.specs, **noise}, "The features")

    def _encoded(self, batch: Arrays, prefix: str) -> Arrays:
        """No graph can encode a sentence, so signatures take its vector."""
        for key, fields in self.manifest.sentences.items():
            if (key := prefix + key) in batch:
                from tensor2robot.preprocessors.sentences import encode

                batch = batch | {key: encode(fields["data_format"], batch[key])}
        return batch
