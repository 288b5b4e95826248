"""One version of a model, adapted or not: the way from features to outputs, and to a file."""

import dataclasses
import functools
import hashlib
import logging
import timeit
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import DataError, ExportError, SpecError, T2RError
from tensor2robot.export import formats
from tensor2robot.export.arrays import Arrays, batch_size
from tensor2robot.export.demonstrations import Demonstration, pack, unpack
from tensor2robot.export.manifest import (
    ACT,
    ADAPT,
    FEATURES,
    REPORT,
    SERVING,
    STATE,
    Manifest,
    add_prefix,
    under,
)
from tensor2robot.export.reading import read_export
from tensor2robot.export.runtime import CannotAdaptError, Export, Runtime, solved, state_of
from tensor2robot.export.versions import version_number
from tensor2robot.export.writing import publish, write_export
from tensor2robot.predictors import novelty, views
from tensor2robot.predictors.checks import FeatureReader, check_finite, one_sample
from tensor2robot.predictors.samples import (
    THINNED,
    pair_binary_values,
    prepare_samples,
)
from tensor2robot.specs import motion
from tensor2robot.specs.keys import DEFAULT_OUTPUT, KNOWN_POINTS, NOVELTY, NOVELTY_UNIT

_log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Snapshot:
    """Never changes once it is warm, so replacing a reference to it is an atomic swap.

    Attributes:
      manifest: Describes `predict`. The runtime's own describes `adapt`.
      state: What `act` takes. Empty where `serving_default` predicts.
      problem: What went wrong on made-up inputs while warming, if anything did.
      output_shapes: The shapes of one sample's outputs, as warming found them.
    """

    format: formats.Format
    runtime: Runtime
    path: str
    version: int
    manifest: Manifest
    state: Arrays
    demonstrations: tuple[Demonstration, ...]

    def __post_init__(self) -> None:
        self.problem: str | None = None
        self.output_shapes: dict[str, tuple[int, ...]] = {}
        manifest, description = self.manifest, self.manifest.task_description
        self.read = FeatureReader(manifest, manifest.find_cameras(SERVING, description))
        self._run = self.runtime.bind(ACT if self.state else SERVING, self.state)
        self._poses, self._pose_labels = (
            {
                path: spec
                for path, spec in vectors.items()
                if motion.has_rotations(description.parts.get(str(spec.name), ()))
                and not manifest.takes_tasks
            }
            for vectors in manifest.vectors
        )
        self._views = (manifest.adapted_on or {}).get("views", {})
        self._binary = pair_binary_values(manifest, description) if manifest.adapted_on else []

    @classmethod
    def load(cls, path: str) -> "Snapshot":
        """Loads and warms one export."""
        format, runtime = read_export(path)
        manifest, version = runtime.manifest, version_number(path)
        version = manifest.global_step if version is None else version
        snapshot = cls(
            format, runtime, path, version, manifest, runtime.state, unpack(runtime.arrays)
        )
        snapshot._warm(adapt=True)
        return snapshot

    def predict(self, features: object, random: np.random.Generator) -> Arrays:
        """The outputs for a caller's features. `random` draws the noise of a model that samples."""
        if self.manifest.adapts and not self.manifest.takes_tasks:
            raise SpecError(
                f"{self.path} holds a model that adapts, and has no task yet. Call "
                "predictor.adapt(...) first."
            )
        batch, is_single = self.read(features, random)
        if not is_single and not batch_size(batch):  # Kernels vary on empty tensors.
            outputs = self._run_made_up(random)
            return {k: v[:0] if v.shape[:1] == (1,) else v for k, v in outputs.items()}
        outputs = self._run(self.to_graph_inputs(batch))
        check_finite(outputs, "Output", " No prediction was returned.")
        if self._binary or self._pose_labels:
            outputs = self._to_robot_terms(outputs, batch)
        if self._views and NOVELTY in outputs:
            outputs = outputs | views.score_views(self._views, batch, outputs[NOVELTY])
        return one_sample(outputs) if is_single else outputs

    def to_graph_inputs(self, batch: Arrays) -> Arrays:
        """A checked batch as the signature that predicts takes it, but for the state."""
        if self._poses:
            description = self.manifest.task_description
            for path, spec in self._poses.items():
                motion.check_rotations(path, batch[path], description.parts[str(spec.name)])
            batch = motion.align_batch(batch, self._poses, description)
        batch = self._encode_sentences(batch, "")
        return add_prefix(FEATURES, batch) if self.state else batch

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

    def adapt(self, demonstrations: Sequence[Demonstration]) -> "Snapshot":
        """This version after adapting on these demonstrations alone."""
        samples, description, owners, _ = prepare_samples(demonstrations, self.adaptable_manifest)
        digests = "".join(demonstration.digest for demonstration in demonstrations)
        facts = {
            "num_samples": sum(demonstration.num_steps for demonstration in demonstrations),
            "digest": hashlib.sha256(digests.encode()).hexdigest(),
            "description": description.to_json(),
            "views": views.measure_views(under(FEATURES, samples), owners),
        }
        if lengths := [own.num_steps for own in demonstrations if own.is_episode]:
            facts["longest"] = max(lengths)
        adapted = self._adapt(samples, owners, tuple(demonstrations), facts)
        if adapted.manifest.has_diverged:
            raise DataError(
                f"Adapting diverged ({adapted.manifest.report}), so there is no policy for this "
                "task. Check that the demonstrations have the training data's units."
            )
        used = adapted.manifest.report.get("samples_used", batch_size(samples))
        if used < batch_size(samples):
            _log.warning(THINNED, batch_size(samples), used)
        adapted._warm(adapt=False)
        return adapted

    def save(self, path: PathLike, name: str | None, keep_demonstrations: bool) -> str:
        """Writes a whole model, one task's policy, or a task to teach further."""
        format, runtime = formats.choose(name, path, self.format.name), self.runtime
        keeps = keep_demonstrations and self.manifest.adapted_on is not None
        if keeps and not self.demonstrations:
            raise ExportError(
                f"{self.path} was saved without its demonstrations, so has none to keep"
            )
        kept = pack(self.demonstrations) if keeps else {}
        teachable = keeps and runtime.manifest.learner is not None
        manifest = dataclasses.replace(self.manifest, teachable=teachable)
        if runtime.signatures is None:
            if format.module is not self.format.module:
                raise ExportError(
                    f"{self.path} cannot be converted to {format.name}. Save it as "
                    f'format="{self.format.name}", or start from the SavedModel.'
                )
            arrays = self.state | kept
            return publish(path, format, lambda file: runtime.rewrite(file, manifest, arrays))
        policy = self.to_export(kept)
        if not teachable:
            return write_export(path, format, policy)
        signatures = {SERVING: policy.signatures[SERVING]}
        signatures |= {name: runtime.signatures[name] for name in (ADAPT, ACT)}
        try:
            return write_export(path, format, Export(signatures, manifest, self.state | kept))
        except CannotAdaptError as error:
            saved = write_export(path, format, policy)
            _log.warning(
                "%s keeps the demonstrations, but cannot adapt by itself: %s To teach it further, "
                "run `t2r adapt EXPORT DEMOS --add_to %s`, or save it as a SavedModel.",
                *(saved, error.__cause__, saved),
            )
            return saved

    def to_export(self, arrays: Arrays) -> Export:
        """A SavedModel's signatures, or after adapting, `act` with the task's state built in."""
        from tensor2robot.export.signatures import frozen_signature

        signatures = self.runtime.signatures or {}
        if self.state:
            signatures = {SERVING: frozen_signature(signatures[ACT], self.state)}
        return Export(signatures, dataclasses.replace(self.manifest, teachable=False), arrays)

    def _adapt(
        self,
        samples: Arrays,
        owners: np.ndarray,
        demonstrations: tuple[Demonstration, ...],
        facts: dict[str, Any],
    ) -> "Snapshot":
        outputs = solved(self.runtime.run(ADAPT, self._encode_sentences(samples, FEATURES)))
        state = state_of(outputs)
        check_finite(state, "Adapting diverged, in", " Check the demonstrations and their units.")
        points, unit = state.get(STATE + KNOWN_POINTS, ()), STATE + NOVELTY_UNIT
        if len(points) == len(owners) > 0 and self.runtime.manifest.graph_version >= 3:
            measured, _ = novelty.measure_unit(np.asarray(points), owners)
            if measured > 0.01 * state[unit]:  # Else most of the samples are one point.
                state[unit] = np.array(measured, state[unit].dtype)
            facts = facts | {"unit": float(state[unit])}
        report = {key: value.tolist() for key, value in sorted(under(REPORT, outputs).items())}
        manifest = self.adaptable_manifest.frozen({**facts, "report": report})
        return dataclasses.replace(
            self, manifest=manifest, state=state, demonstrations=demonstrations
        )

    def _to_robot_terms(self, outputs: Arrays, batch: Arrays) -> Arrays:
        """Gives a gripper the task's own values, and spells each target near the present pose."""
        outputs, (features, labels) = dict(outputs), self.manifest.vectors
        rows = {}
        for label, spec in labels.items():
            keys = find_predictions(outputs, label, len(labels))
            if keys and outputs[keys[0]].shape[1:][-1:] in ((), spec.shape):
                first = np.array(outputs[keys[0]])
                outputs |= dict.fromkeys(keys, first)
                rows[label] = first.reshape(len(first), -1, spec.shape[0] or 1)
        for label, column, trained, own in self._binary:
            if label in rows:
                is_high = rows[label][..., column] > np.mean(trained)
                rows[label][..., column] = np.where(is_high, own[1], own[0])
        present = {key: value[:, -1:] for key, value in motion.to_rows(batch, features).items()}
        for label in self._pose_labels.keys() & rows.keys():
            parts = self.manifest.task_description.parts[str(labels[label].name)]
            pose = motion.find_pose(parts, present)
            pose = np.where(np.isnan(pose), rows[label], pose)
            rows[label][...] = motion.align(rows[label], pose, parts)
        return outputs

    def _warm(self, adapt: bool) -> None:
        """Runs each signature, since a first call optimises the graph and allocates its buffers."""
        random = np.random.default_rng(0)
        try:
            if adapt and self.manifest.learner:
                self._adapt(self.manifest.make_up(ADAPT, 2), np.arange(2), (), {})._run_made_up(
                    random
                )
            for _ in range(2):
                outputs = self._run_made_up(random)
            check_finite(outputs, "Output")
            has_pictures = any(
                len(spec.shape) >= 3 for spec in self.manifest.inputs(SERVING).values()
            )
            if self.runtime.signatures and has_pictures:
                self._avoid_slow_single_pictures(random)
            self.output_shapes = {key: value.shape[1:] for key, value in outputs.items()}
        except T2RError as error:
            self.problem = f"on made-up inputs: {error}"

    def _avoid_slow_single_pictures(self, random: np.random.Generator) -> None:
        """Without AVX-512, oneDNN has no fast convolution for a batch of one. Then two are run."""
        run = self._run
        one, two = (
            min(
                timeit.repeat(
                    functools.partial(self._run_made_up, random, size), number=1, repeat=2
                )
            )
            for size in (1, 2)
        )

        def run_twice(batch: Arrays) -> Arrays:
            if batch_size(batch) != 1:
                return run(batch)
            outputs = run({key: np.concatenate([value, value]) for key, value in batch.items()})
            return {k: v[:1] if v.shape[:1] == (2,) else v for k, v in outputs.items()}

        if one > 2 * two:
            self._run = run_twice

    def _run_made_up(self, random: np.random.Generator, size: int = 1) -> Arrays:
        batch = self.read.add_noise(self.manifest.make_up(SERVING, size), random)
        return self._run(self.to_graph_inputs(batch))

    def _encode_sentences(self, batch: Arrays, prefix: str) -> Arrays:
        """No graph can encode a sentence, so signatures take its vector."""
        for path, fields in self.manifest.sentences.items():
            if prefix + path in batch:
                from tensor2robot.preprocessors.sentences import encode

                batch = batch | {prefix + path: encode(fields["data_format"], batch[prefix + path])}
        return batch


def find_predictions(outputs: Arrays, label: str, num_labels: int) -> list[str]:
    """The outputs that predict a label: its own, and `inference_output` if that does."""
    if label not in outputs:
        return [DEFAULT_OUTPUT] if DEFAULT_OUTPUT in outputs and num_labels == 1 else []
    is_default = np.array_equal(outputs.get(DEFAULT_OUTPUT, ()), outputs[label])
    return [label, DEFAULT_OUTPUT] if is_default else [label]
