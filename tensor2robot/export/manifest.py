"""What an export says about itself, and the names of its signatures. Needs no TensorFlow."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tensor2robot.errors import ExportError
from tensor2robot.export.arrays import Arrays, JsonSpecs, input_specs, made_up_batch
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Camera, Description
from tensor2robot.specs.keys import NOISE
from tensor2robot.specs.motion import find_vectors, normalize_quaternions
from tensor2robot.specs.window import EpisodeWindow

FORMAT_VERSION = 3
FILENAME = "t2r_export.json"

SERVING, TF_EXAMPLE, ADAPT, ACT = "serving_default", "tf_example", "adapt", "act"
FEATURES, LABELS, STATE, REPORT = "features/", "labels/", "state/", "report/"
# Beside the state entry `k`, `system/k/matrix` and `system/k/rhs` promise k = solve(matrix, rhs).
SYSTEM = "system/"

T = TypeVar("T")


def under(prefix: str, named: Mapping[str, T]) -> dict[str, T]:
    """The entries whose keys start with `prefix`, without it."""
    return {k.removeprefix(prefix): v for k, v in named.items() if k.startswith(prefix)}


def add_prefix(prefix: str, named: Mapping[str, T]) -> dict[str, T]:
    """The inverse of `under`."""
    return {prefix + key: value for key, value in named.items()}


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What an export says about itself: the contents of `t2r_export.json`.

    Args:
      feature_spec: What a predictor takes.
      label_spec: The labels that go with those features.
      global_step: The training step of the weights.
      model_name: The model's class.
      episode_window: How episodes become samples.
      sample_feature_spec: What `adapt` and `act` take. None: the model does not adapt, or this
        is one task's policy.
      sample_label_spec: The labels of one sample.
      adapts_with_labels: Whether `adapt` takes those labels.
      adapted_on: For one task's policy, the `report` of adapting, `num_samples`, a `digest` of
        the demonstrations, their `description`, the `unit` of novelty, the steps of the `longest`,
        and their cameras' usual `views`.
      teachable: Whether that task's export still has `adapt` and `act`.
      noise_shape: The shape of the standard normal noise that the model takes with each sample.
      sentences: For each string feature that predictors encode, its `data_format` and `size`.
      max_samples: The most samples that `adapt` uses.
      description: What the training data's streams mean, and their ranges.
      binary_values: For a label with columns that the model only opens or closes: each such
        column, with the two values that the model gives.
      max_doubt: The default limit on a policy's `doubt`, if there is one. It is a distance between
        embeddings, and not in the task's `unit`, so that no correction can raise it.
      graph_version: The format version that the signatures were written in. Before 3, they also
        report `diverged` for a loss that rose a little after its best step.
    """

    feature_spec: JsonSpecs
    label_spec: JsonSpecs
    global_step: int = 0
    model_name: str = ""
    episode_window: EpisodeWindow | None = None
    sample_feature_spec: JsonSpecs | None = None
    sample_label_spec: JsonSpecs | None = None
    adapts_with_labels: bool = True
    adapted_on: Mapping[str, Any] | None = None
    teachable: bool = False
    noise_shape: Sequence[int] | None = None
    sentences: JsonSpecs = dataclasses.field(default_factory=dict)
    max_samples: int | None = None
    description: Description = dataclasses.field(default_factory=Description)
    binary_values: Mapping[str, Sequence[Sequence[float]]] = dataclasses.field(default_factory=dict)
    max_doubt: float | None = None
    graph_version: int = FORMAT_VERSION

    @functools.cached_property
    def task_description(self) -> Description:
        """What the task's demonstrations say of the streams, and else the training data."""
        own = Description.from_json((self.adapted_on or {}).get("description"))
        return own.fill(self.description)

    @property
    def task_digest(self) -> str | None:
        """Tells one task from another. None: this is no task. "": its file is too old to say."""
        return None if self.adapted_on is None else str(self.adapted_on.get("digest", ""))

    @property
    def report(self) -> dict[str, Any]:
        """How adapting went. Empty before adapting."""
        return dict((self.adapted_on or {}).get("report", {}))

    @property
    def has_diverged(self) -> bool:
        """Whether adapting failed."""
        is_wobble = self.graph_version < 3 and self.report.get("best_step")
        return bool(self.report.get("diverged")) and not is_wobble

    @property
    def max_novelty(self) -> float:
        """Before version 3, the unit was so tight that ordinary episodes went above 1."""
        return 1.0 if self.graph_version >= 3 else 5.0

    @property
    def lacks_task(self) -> bool:
        """Whether this is a learner that has been given no demonstrations."""
        return self.adapts or (self.adapted_on or {}).get("num_samples") == 0

    @property
    def takes_tasks(self) -> bool:
        """Whether `predict` takes a task's demonstrations with every call."""
        return self.adapts and self.feature_spec != self.sample_feature_spec

    @property
    def interface(self) -> dict[str, Any]:
        """What a caller relies on. One version can stand in for another only if these agree."""
        inputs = {key: str(spec) for key, spec in self.inputs(SERVING).items()}
        return {"inputs": inputs, "episode windows": self.episode_window}

    @functools.cached_property
    def vectors(self) -> tuple[dict[str, ArraySpec], dict[str, ArraySpec]]:
        """The `find_vectors` of one sample's features, and of its labels."""
        window, samples = self.episode_window or EpisodeWindow(), self
        if self.adapts:
            samples = self.for_samples()
        return (
            find_vectors(input_specs(samples.feature_spec), window.history),
            find_vectors(input_specs(samples.label_spec), window.chunk),
        )

    def find_cameras(self, signature: str, description: Description) -> dict[str, Camera]:
        """The camera of each input that `description` has one for."""
        found = {}
        for key, spec in self.inputs(signature).items():
            name = spec.name or (key if signature == SERVING else key.partition("/")[2])
            is_sized = len(spec.shape) >= 3 and None not in spec.shape[-3:]
            if is_sized and name in description.cameras:
                found[key] = description.cameras[name]
        return found

    def make_up(self, signature: str, size: int) -> Arrays:
        """A batch that the input checks accept."""
        batch = made_up_batch(self.inputs(signature), size)
        for prefix, vectors in zip((FEATURES, LABELS), self.vectors, strict=True):
            for path, spec in vectors.items():
                key = path if signature == SERVING else prefix + path
                if key in batch:
                    parts = self.task_description.parts.get(str(spec.name), ())
                    normalize_quaternions(batch[key], parts)
        return batch

    @property
    def adapts(self) -> bool:
        """Whether this is a model that adapts, rather than a plain one or one task's policy."""
        return self.sample_feature_spec is not None

    @property
    def learner(self) -> "Manifest | None":
        """The manifest of the model before adapting. None if the export has no `adapt`."""
        if not self.teachable:
            return self if self.adapts else None
        return dataclasses.replace(
            self,
            sample_feature_spec=self.feature_spec,
            sample_label_spec=self.label_spec,
            adapted_on=None,
            teachable=False,
        )

    def inputs(self, signature: str) -> dict[str, ArraySpec]:
        """Returns the specs of what a caller gives for each sample.

        Args:
          signature: "serving_default", "adapt" or "act". The state is left out.
        """
        if signature == SERVING:
            return input_specs(self.feature_spec)
        features, labels = self.sample_feature_spec, self.sample_label_spec or {}
        if features is None:
            features, labels = self.feature_spec, self.label_spec
        inputs = input_specs(features, FEATURES)
        if signature == ADAPT and self.adapts_with_labels:
            inputs |= input_specs(labels, LABELS)
        return inputs

    def graph_inputs(self, signature: str) -> dict[str, ArraySpec]:
        """Returns `inputs` as the signature takes them: with noise, and with sentences encoded."""
        inputs, prefix = self.inputs(signature), "" if signature == SERVING else FEATURES
        float32 = np.dtype(np.float32)
        for key, fields in self.sentences.items():
            if spec := inputs.get(prefix + key):
                shape = (*spec.shape, fields["size"])
                inputs[prefix + key] = spec.replace(shape=shape, dtype=float32)
        if self.noise_shape and (signature == ACT or (signature == SERVING and not self.adapts)):
            inputs[prefix + NOISE] = ArraySpec(tuple(self.noise_shape), float32)
        return inputs

    def for_samples(self) -> "Manifest":
        """Returns the manifest of an export that predicts from plain samples, not whole tasks."""
        features, labels = self.sample_feature_spec or {}, self.sample_label_spec or {}
        return dataclasses.replace(self, feature_spec=features, label_spec=labels)

    def frozen(self, adapted_on: Mapping[str, Any]) -> "Manifest":
        """Returns the manifest of one task's policy."""
        return dataclasses.replace(
            self.for_samples(),
            sample_feature_spec=None,
            sample_label_spec=None,
            adapted_on=adapted_on,
        )

    def to_json(self) -> str:
        """Returns the manifest as text."""
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes, where: str) -> "Manifest":
        """Returns the manifest that `to_json` wrote.

        Raises:
          ExportError: If the text is damaged, or of a newer format version.
        """
        try:
            data = json.loads(text)
            if (version := data["format_version"]) <= FORMAT_VERSION:
                known = {field.name for field in dataclasses.fields(cls)}
                fields = {name: value for name, value in data.items() if name in known}
                if fields.get("episode_window"):
                    fields["episode_window"] = EpisodeWindow(**fields["episode_window"])
                fields["description"] = Description.from_json(fields.get("description"))
                manifest = cls(**{"graph_version": version, **fields})
                _ = manifest.task_description
                for signature in (SERVING, ADAPT):
                    manifest.graph_inputs(signature)
                return manifest
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ExportError(f"{where} is damaged ({error!r}). Export it again.") from error
        raise ExportError(
            f"{where}: expected format version {FORMAT_VERSION} or older, found {version}. "
            "Upgrade Tensor2Robot to read it."
        )


def check_interface(expected: Manifest, found: Manifest, who: str) -> None:
    """Raises unless `found`'s model takes the calls that `expected`'s takes, in the same sense."""
    for what, value in expected.interface.items():
        if found.interface[what] != value:
            raise ExportError(
                f"{who} has other {what}: expected {value}, found {found.interface[what]}"
            )
    if orders := found.task_description.column_orders(expected.task_description, who):
        raise ExportError(f"{who} has the columns of {list(orders)} in another order")
