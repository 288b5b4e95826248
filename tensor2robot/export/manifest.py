"""What an export says about itself, and the names of its signatures. Needs no TensorFlow."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from tensor2robot.errors import ExportError
from tensor2robot.export.array_spec import ArraySpec, JsonSpecs, input_specs
from tensor2robot.specs.window import EpisodeWindow

FORMAT_VERSION = 1
FILENAME = "t2r_export.json"

SERVING, TF_EXAMPLE, ADAPT, ACT = "serving_default", "tf_example", "adapt", "act"
FEATURES, LABELS, STATE, REPORT = "features/", "labels/", "state/", "report/"
# Beside the state entry `k`, `system/k/matrix` and `system/k/rhs` promise k = solve(matrix, rhs).
SYSTEM = "system/"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The contents of `t2r_export.json`.

    Attributes:
      feature_spec: What `serving_default` takes.
      label_spec: The labels that go with those features.
      sample_feature_spec: What `adapt` and `act` take. None: the model does not adapt.
      sample_label_spec: The labels of one sample.
      adapts_with_labels: Whether `adapt` takes those labels.
      adapted_on: For one task's frozen policy, `num_samples` and the `report` of adapting.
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

    @property
    def adapts(self) -> bool:
        return self.sample_feature_spec is not None

    def inputs(self, signature: str) -> dict[str, ArraySpec]:
        """The batched inputs of `serving_default`, `adapt` or `act`. The state is left out."""
        if signature == SERVING:
            return input_specs(self.feature_spec)
        inputs = input_specs(self.sample_feature_spec or {}, FEATURES)
        if signature == ADAPT and self.adapts_with_labels:
            inputs |= input_specs(self.sample_label_spec or {}, LABELS)
        return inputs

    def for_samples(self) -> "Manifest":
        """The manifest of an export that predicts from plain samples rather than whole tasks."""
        features, labels = self.sample_feature_spec or {}, self.sample_label_spec or {}
        return dataclasses.replace(self, feature_spec=features, label_spec=labels)

    def frozen(self, adapted_on: Mapping[str, Any]) -> "Manifest":
        """The manifest of one task's policy, which adapts no more."""
        return dataclasses.replace(
            self.for_samples(),
            sample_feature_spec=None,
            sample_label_spec=None,
            adapted_on=adapted_on,
        )

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes, where: str) -> "Manifest":
        """The inverse of `to_json`. Errors start with `where`."""
        try:
            data = json.loads(text)
            if (version := data["format_version"]) <= FORMAT_VERSION:
                known = {field.name for field in dataclasses.fields(cls)}
                fields = {name: value for name, value in data.items() if name in known}
                if fields.get("episode_window"):
                    fields["episode_window"] = EpisodeWindow(**fields["episode_window"])
                manifest = cls(**fields)
                for signature in (SERVING, ADAPT):
                    manifest.inputs(signature)
                return manifest
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ExportError(f"{where} is damaged ({error!r}). Export it again.") from error
        raise ExportError(
            f"{where}: expected format version {FORMAT_VERSION} or older, found {version}. "
            "Upgrade Tensor2Robot to read it."
        )
