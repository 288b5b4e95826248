"""The controls that need no training, as predictions that are scored like the model's."""

from collections.abc import Mapping, Sequence

from tensor2robot.meta_learning.evaluation import lookup_controls as lookups
from tensor2robot.meta_learning.evaluation import motion_controls as motions
from tensor2robot.meta_learning.evaluation.scoring import Record, joined
from tensor2robot.predictors.checks import Arrays

MOTIONS = (motions.STILL, motions.CONSTANT_VELOCITY)
LOOKUPS = (lookups.NEAREST_NEIGHBOR, lookups.PLAIN_KERNEL)

# By control, the outputs for each record.
Predictions = dict[str, list[Arrays]]


class Controls:
    """Predicts the scored labels, under the keys of the model's predictions of them.

    Args:
      pairs: For each scored label, the key of its prediction.
      labels: One record's.
      actions: As in `evaluate_recorded_tasks`.
      has_chunk: Whether the labels have an axis of steps to come.

    Attributes:
      left_out: Why, for each control that the data does not allow.
    """

    def __init__(
        self,
        pairs: Mapping[str, str],
        labels: Arrays,
        actions: motions.ActionKinds,
        has_chunk: bool,
    ) -> None:
        self._pairs, self._has_chunk = pairs, has_chunk
        self._readings = motions.readings(actions, {key: labels[key] for key in pairs})
        self.left_out: dict[str, str] = {}

    def leave_out(self, names: Sequence[str], reason: str) -> None:
        self.left_out = dict.fromkeys(names, reason) | self.left_out

    def is_kept(self, name: str) -> bool:
        return not name.startswith(tuple(self.left_out))

    def from_past_actions(self, records: Sequence[Record]) -> Predictions:
        """Staying still and constant velocity."""
        if any(len(labels[key]) < 2 for _, labels in records for key in self._pairs):
            self.leave_out(MOTIONS, "they need episodes with a sample for each of 2 or more steps")
        return {
            control + ending: [
                {
                    output: motions.extrapolate(control, labels[k], is_absolute[k], self._has_chunk)
                    for k, output in self._pairs.items()
                }
                for _, labels in records
            ]
            for ending, is_absolute in self._readings.items()
            for control in filter(self.is_kept, MOTIONS)
        }

    def from_demonstrations(self, shown: Sequence[Record], asked: Sequence[Record]) -> Predictions:
        """Nearest neighbour and the plain kernel."""
        records = [
            (lookups.comparable(features), {out: labels[k] for k, out in self._pairs.items()})
            for features, labels in [*shown, *asked]
        ]
        shapes = {
            tuple(v.shape[1:] for side in record for v in side.values()) for record in records
        }
        if len(shapes) > 1 or not records[0][0]:
            self.leave_out(LOOKUPS, "they need numeric features, and samples of one shape")
        if not all(map(self.is_kept, LOOKUPS)):
            return {}
        lookup = lookups.Lookup(*joined(records[: len(shown)]))
        found = [lookup.predict(features) for features, _ in records[len(shown) :]]
        return {control: [outputs[control] for outputs in found] for control in LOOKUPS}
