"""The default error: which prediction goes with which label, and how far apart they are."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from tensor2robot.errors import ConfigError, SpecError, did_you_mean
from tensor2robot.policies.outputs import DEFAULT_OUTPUT
from tensor2robot.specs.window import CHUNK_MASK

Values = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class SquaredError:
    """The mean squared difference over every number of every label, in the labels' units.

    Attributes:
      output_key: As in `evaluate_recorded_tasks`.
      label_key: Likewise.
      action_labels: The labels that must be scored. None: all of them.
    """

    output_key: str | None
    label_key: str | Sequence[str] | None
    action_labels: Sequence[str] | None = None

    def __call__(self, outputs: Values, labels: Values) -> float:
        errors = self.by_label(outputs, labels)
        return float(np.average(list(errors.values()), weights=[labels[k].size for k in errors]))

    def by_label(self, outputs: Values, labels: Values) -> dict[str, float]:
        """Each scored label's own mean."""
        errors = {}
        for label_key, output_key in self.pairs(outputs, labels).items():
            label, output = labels[label_key], outputs[output_key]
            if label.size != output.size:
                raise SpecError(
                    f"Cannot compare the output {output_key!r} {list(output.shape)} with the label "
                    f"{label_key!r} {list(label.shape)}. Set output_key and label_key, or an "
                    "error_fn."
                )
            squares = np.square(output.reshape(label.shape).astype(np.float64) - label)
            mask = labels.get(CHUNK_MASK, np.ones(len(label)))
            means = squares.reshape(*mask.shape, -1).mean(-1)
            errors[label_key] = float(np.average(means, weights=mask))
        return errors

    def pairs(self, outputs: Values, labels: Values) -> dict[str, str]:
        """The key of the prediction for each label that is scored."""
        known = [key for key in labels if key != CHUNK_MASK]
        if self.label_key:
            wanted = [self.label_key] if isinstance(self.label_key, str) else list(self.label_key)
        elif self.output_key in known:
            wanted = [str(self.output_key)]
        else:
            wanted = list(self.action_labels or known)
        for key in wanted:
            _check("label_key", key, known)
        pairs = {key: key for key in wanted}
        if len(wanted) == 1:
            usual = [wanted[0], DEFAULT_OUTPUT, *(outputs if len(outputs) == 1 else ())]
            key = self.output_key or next((k for k in usual if k in outputs), DEFAULT_OUTPUT)
            pairs = {wanted[0]: _check("output_key", key, list(outputs))}
        elif self.output_key or not pairs.keys() <= outputs.keys():
            raise ConfigError(
                f"Expected a prediction named after each of the labels {wanted}, found "
                f"{[self.output_key] if self.output_key else list(outputs)}. To score only some of "
                "them, set evaluate_recorded_tasks.label_key, or --label_key."
            )
        if self.label_key or self.output_key:
            return pairs
        return pairs | {key: key for key in known if key in outputs}


def _check(argument: str, key: str, known: list[str]) -> str:
    if key not in known:
        raise ConfigError(
            f"{argument}: expected one of {known}, found {key!r}.{did_you_mean(key, known)}"
        )
    return key
