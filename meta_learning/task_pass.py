"""All that `MAMLModel` computes for one task, whose tensors have the meta specs' keys."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tensor2robot.meta_learning.adaptation import Learner, Step
from tensor2robot.meta_learning.samples import Samples
from tensor2robot.meta_learning.survey import ADAPTED, INNER, OUTER_LOSS
from tensor2robot.meta_learning.task_map import Tensors
from tensor2robot.meta_learning.tasks import INFERENCE_MASK
from tensor2robot.meta_learning.tasks.meta_specs import under
from tensor2robot.models.forward import Forward
from tensor2robot.models.results import add_losses
from tensor2robot.specs import flatten_spec_structure

LABELS = "labels"
ADAPTED_OUTPUT = "full_inference_output"
UNADAPTED_OUTPUT = "full_inference_output_unconditioned"
# Outputs outside mode "infer", for the loss, the moving averages and the summaries.
EXTRA_LOSS = "training/extra_loss"
INNER_LOSSES = "training/inner_losses"
STATISTICS = "training/statistics"
DIVERGED = "training/diverged"


def prefixed(tensors: Tensors | None, prefix: str) -> dict[str, tf.Tensor]:
    """The inverse of `under`."""
    return {f"{prefix}/{key}": value for key, value in (tensors or {}).items()}


class InferenceSide:
    """A task's inference samples, packed for the base model."""

    def __init__(self, learner: Learner, task: Tensors, mode: str) -> None:
        self._learner, self._mode = learner, mode
        features, labels = under(task, "inference/features"), under(task, LABELS)
        mask = task.get(INFERENCE_MASK)
        self._samples = None if mask is None else Samples(features, mask)
        take: Any = self._samples.take if self._samples else dict
        shown = take(labels) if labels or mode != "infer" else None
        self.batch = learner.model._pack(take(features), shown, mode)

    def predict(self, step: Step, params: Mapping[str, Any], position: int) -> Forward:
        weights, statistics = step.weights, step.statistics
        return self._learner.predict(weights, statistics, self.batch, self._mode, params, position)

    def padded(self, forward: Forward) -> dict[str, tf.Tensor]:
        """A pass's outputs, flat and for every sample of the task. Predicting adds the exported."""
        outputs = flatten_spec_structure(forward.outputs)
        if self._mode == "infer":
            exported = self._learner.model._export_outputs(self.batch[0], forward.outputs)
            outputs |= flatten_spec_structure(exported)
        return self._learner.padded(outputs, self._samples)

    def unpadded(self, outputs: Tensors) -> dict[str, Any]:
        """The inverse of `padded`."""
        survey = self._learner.survey
        taken = self._samples.take(survey.per_sample(outputs)) if self._samples else {}
        return survey.nested({**outputs, **taken})

    def score(self, outputs: dict[str, Any]) -> Forward:
        """The base model's loss for its own outputs. It is zero if the task has no real sample."""
        model = self._learner.model
        scored = model._forward(
            *self.batch, self._mode, OUTER_LOSS, outputs=outputs, with_loss=True
        )
        if self._samples:
            scored.loss *= tf.cast(self._samples.any, scored.loss.dtype)
        return scored


def predict_task(
    learner: Learner, task: Tensors, steps: list[Step], mode: str
) -> dict[str, tf.Tensor]:
    """A task's predictions after the inner steps, and in training what the outer step needs."""
    side, first, last = InferenceSide(learner, task, mode), steps[0], steps[-1]
    extra_losses = []
    if mode == "train":
        weights, term = learner.inner_loop.redirect(first.weights, last.weights)
        last = last._replace(weights=weights)
        extra_losses += [] if term is None else [term]
        shares = learner.inner_loop.step_loss_weights(len(steps) - 1)
        for number, share in enumerate(shares[:-1], start=1):
            if share:
                outputs = side.predict(steps[number], ADAPTED, number).outputs
                extra_losses.append(share * side.score(outputs).loss)
    adapted = side.predict(last, ADAPTED, len(steps) - 1)

    results = prefixed(first.outputs, "full_condition_output")
    for number, step in enumerate(steps):
        results |= prefixed(step.outputs, f"full_condition_outputs/output_{number}")
    results |= prefixed(side.padded(adapted), ADAPTED_OUTPUT)
    results |= prefixed(side.padded(side.predict(first, INNER, 0)), UNADAPTED_OUTPUT)
    if mode != "infer":
        results[INNER_LOSSES] = tf.stack([step.loss for step in steps])
        results |= prefixed(first.statistics, STATISTICS)
        if terms := extra_losses + adapted.layer_losses:
            results[EXTRA_LOSS] = add_losses(tf.zeros([], terms[0].dtype), terms)
    return results
