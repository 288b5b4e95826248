"""The inference samples of one task, whose tensors have the meta specs' keys."""

from typing import Any

import tensorflow as tf

from tensor2robot.meta_learning.samples import Samples
from tensor2robot.meta_learning.survey import OUTER_LOSS, Survey
from tensor2robot.meta_learning.task_map import Tensors
from tensor2robot.meta_learning.tasks.meta_specs import under
from tensor2robot.models import Outputs, PureModel
from tensor2robot.models.forward import Forward
from tensor2robot.models.results import add_losses
from tensor2robot.specs.keys import INFERENCE_FEATURES, INFERENCE_MASK

LABELS = "labels"
# Outputs outside mode "infer", for the loss, the moving averages and the summaries.
EXTRA_LOSS = "training/extra_loss"
LOSS_WEIGHT = "training/loss_weight"
INNER_LOSSES = "training/inner_losses"
TRAINING_STATISTICS = "training/statistics"
DIVERGED = "training/diverged"


def prefixed(tensors: Tensors | None, prefix: str) -> dict[str, tf.Tensor]:
    """The inverse of `under`."""
    return {f"{prefix}/{key}": value for key, value in (tensors or {}).items()}


class InferenceSide:
    """A task's inference samples, without their padding and checked for the base model."""

    def __init__(self, base: PureModel, survey: Survey, task: Tensors, mode: str) -> None:
        self._base, self._survey, self._mode = base, survey, mode
        features, labels = under(task, INFERENCE_FEATURES), under(task, LABELS)
        mask = task.get(INFERENCE_MASK)
        self._samples = None if mask is None else Samples(features, mask)
        take: Any = self._samples.take if self._samples else dict
        shown = take(labels) if labels or mode != "infer" else None
        self.batch = base.check(take(features), shown, mode)

    def padded(self, outputs: Outputs) -> Outputs:
        """A pass's outputs, flat and for every sample of the task. Predicting adds the exported."""
        flat = self._survey.flat(outputs)
        if self._mode == "infer":
            flat |= self._survey.flat(self._base.export_outputs(self.batch[0], outputs))
        return flat | (
            self._samples.restore(self._survey.per_sample(flat)) if self._samples else {}
        )

    def unpadded(self, outputs: Tensors) -> Outputs:
        """The inverse of `padded`."""
        taken = self._samples.take(self._survey.per_sample(outputs)) if self._samples else {}
        return self._survey.nested({**outputs, **taken})

    def score(self, outputs: Outputs) -> Forward:
        """The base model's loss for its own outputs. It is zero if the task has no real sample."""
        scored = self._base.loss(*self.batch, outputs, self._mode, OUTER_LOSS)
        if self._samples:
            scored.loss *= tf.cast(self._samples.any, scored.loss.dtype)
        return scored

    @staticmethod
    def extra_loss(terms: list[tf.Tensor]) -> Outputs:
        """The result that adds `terms` to the outer loss."""
        return {EXTRA_LOSS: add_losses(tf.zeros([], terms[0].dtype), terms)} if terms else {}
