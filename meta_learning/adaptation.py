"""Adapting a base model to one task, and predicting with the result."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tensor2robot import _keras, randomness
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.condition import Condition, Weights
from tensor2robot.meta_learning.inner_loops.base import InnerLoop
from tensor2robot.meta_learning.samples import Samples
from tensor2robot.meta_learning.survey import Survey
from tensor2robot.meta_learning.task_map import Tensors
from tensor2robot.models import AbstractT2RModel
from tensor2robot.models.batch_norm import moving_average_of
from tensor2robot.models.forward import Forward
from tensor2robot.specs import flatten_spec_structure


class Step(NamedTuple):
    """Weights after some inner steps, and how the condition samples fare with them."""

    number: tf.Tensor
    weights: Weights
    statistics: dict[str, tf.Tensor]
    outputs: dict[str, tf.Tensor]
    loss: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Learner:
    """A base model and its inner loop, tied to the variables of one graph."""

    model: AbstractT2RModel
    inner_loop: InnerLoop
    survey: Survey
    variables: Mapping[str, Any]
    is_transductive: bool

    def adapt(
        self, features: Tensors, labels: Tensors, mask: tf.Tensor | None, mode: str, num_steps: int
    ) -> list[Step]:
        """Returns steps 0 to `num_steps`. Without demonstrations, each equals step 0."""
        loop, samples = self.inner_loop, Samples(features, mask)
        shown = samples.take(labels) if loop.uses_labels else None
        batch = self.model._pack(samples.take(features), shown, mode)
        condition = Condition(self.model, self.survey, *batch, mode, loop.head(self.survey))
        trainable = self.model.named_trainable_variables
        paths = [path for path in loop.select(self.survey) if path in trainable]
        history = [_read({path: trainable[path] for path in paths})]
        learned = _read(self.variables)
        for index in range(num_steps):
            history.append(loop.step(condition, history[-1], learned, index))
        condition.run(history[-1], with_loss=loop.uses_labels)
        if len(condition.passes) != len(history):
            raise ConfigError(f"{type(loop).__name__}.step must call condition.run exactly once")

        # Demonstrations of zero weight show themselves only by a loss of exactly zero.
        is_shown, first_loss = samples.any, condition.passes[0].loss
        if first_loss is not None:
            is_shown = tf.logical_and(is_shown, tf.not_equal(first_loss, 0))
        moves = samples.any if loop.descends_base_loss else is_shown
        variables = self.model.named_variables

        def step(number: int, weights: Weights, forward: Forward) -> Step:
            averages = _read({key: variables[moving_average_of(key)] for key in forward.statistics})
            loss = tf.zeros([]) if forward.loss is None else forward.loss
            return Step(
                tf.constant(number),
                _choose(moves, weights, history[0]) if number else weights,
                _choose(is_shown, forward.statistics, averages),
                self.padded(forward.outputs, samples),
                _choose(samples.any, loss, tf.zeros_like(loss)),
            )

        return [
            step(n, *pair) for n, pair in enumerate(zip(history, condition.passes, strict=True))
        ]

    def padded(self, outputs: Any, samples: Samples | None) -> dict[str, tf.Tensor]:
        """A pass's outputs, flat and for every sample of the task."""
        flat = dict(flatten_spec_structure(outputs))
        return flat if samples is None else flat | samples.restore(self.survey.per_sample(flat))

    def predict(
        self,
        weights: Weights,
        statistics: Tensors,
        batch: tuple[Any, Any],
        mode: str,
        params: Mapping[str, Any],
        position: int = 0,
    ) -> Forward:
        """One pass over packed inference samples. `position` keys its dropout."""
        with randomness.fold_scope(-1 - position):
            return self.model._forward(
                *batch,
                mode,
                params,
                with_loss=False,
                values=weights,
                batch_norm_layers=self.model._live_batch_norm,
                statistics=None if self.is_transductive else statistics,
            )


def best_so_far(steps: list[Step], by_loss: bool) -> list[Step]:
    """For each step, the last one up to it that is finite and, if `by_loss`, has the least loss."""
    kept, allowed = steps[:1], _count_not_finite(steps[0].outputs)
    for step in steps[1:]:
        # Not "none at all": a model may mask its logits with -inf.
        is_better = _count_not_finite(step) <= allowed
        if by_loss:
            is_better = tf.logical_and(is_better, step.loss <= kept[-1].loss)
        kept.append(_choose(is_better, step, kept[-1]))
    return kept


def _count_not_finite(structure: Any) -> tf.Tensor:
    # NaN fails the comparison too. LiteRT has these ops built in, but not IsFinite.
    floats = [tf.cast(x, tf.float32) for x in tf.nest.flatten(structure) if x.dtype.is_floating]
    return sum(
        (tf.reduce_sum(tf.where(tf.abs(x) <= tf.float32.max, 0, 1)) for x in floats), tf.constant(0)
    )


def has_diverged(last: Step, kept: Step) -> tf.Tensor:
    """Whether the last step was set aside for more than rounding noise."""
    is_close = tf.abs(last.loss - kept.loss) < 1e-3 * tf.abs(kept.loss)
    # No `logical_not` here: Grappler would turn it into `>=`, which NaN fails too.
    return tf.not_equal(tf.where(is_close, last.number, kept.number), last.number)


def _read(variables: Mapping[str, Any]) -> Weights:
    return {path: tf.convert_to_tensor(_keras.tf_variable(v)) for path, v in variables.items()}


def _choose(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if condition is True:
        return chosen
    return tf.nest.map_structure(lambda a, b: tf.where(condition, a, b), chosen, otherwise)
