"""The learner whose state is the base model's weights after some inner steps."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import task_pass
from tensor2robot.meta_learning.condition import Condition
from tensor2robot.meta_learning.context import STATISTICS, TaskContext
from tensor2robot.meta_learning.inner_loops.base import InnerLoop
from tensor2robot.meta_learning.learner import Learner
from tensor2robot.meta_learning.recomputation import recomputed
from tensor2robot.meta_learning.samples import Samples, choose
from tensor2robot.meta_learning.survey import ADAPTED, INNER, Survey, has_random_loss
from tensor2robot.meta_learning.task_pass import InferenceSide, prefixed
from tensor2robot.meta_learning.tasks.meta_specs import under
from tensor2robot.models import Batch, Outputs, TaskState, Weights
from tensor2robot.models.adaptive_model import REPORT_PREFIX
from tensor2robot.models.forward import Forward
from tensor2robot.specs.keys import ADAPTED_OUTPUT, UNADAPTED_OUTPUT

CONDITION_OUTPUT = "full_condition_output"

_WEIGHTS = "weights"
_CHANCE = 10.0  # A loss with unseeded draws may rise by this many times its size, by chance.


class Step(NamedTuple):
    """Weights after some inner steps, and how the condition samples fare with them."""

    number: tf.Tensor
    weights: Weights
    statistics: dict[str, tf.Tensor]
    outputs: Outputs
    loss: tf.Tensor
    outputs_not_finite: tf.Tensor


@dataclasses.dataclass
class InnerLoopLearner(Learner):
    """Takes an `InnerLoop`'s steps. `MAMLModel` describes the settings."""

    adjustable_settings = ("test_steps", "keep_best_step", "recomputes")

    loop: InnerLoop
    train_steps: int
    test_steps: int
    keep_best_step: bool
    is_transductive: bool
    recomputes: bool = False

    def __post_init__(self) -> None:
        self.uses_labels = self.loop.uses_labels

    def create_variables(self, context: TaskContext, features: Batch) -> dict[str, Any]:
        context.survey.check_can_adapt(self.loop.select(context.survey), context.model)
        return self.loop.create_variables(context.survey, self.train_steps)

    def adapt(self, context: TaskContext, features: Batch, labels: Batch) -> TaskState:
        steps = self._steps(context, features, labels, None)
        kept = self._kept(context, steps)[-1]
        return {
            **prefixed(kept.weights, _WEIGHTS),
            **prefixed(kept.statistics, STATISTICS),
            f"{REPORT_PREFIX}best_step": kept.number,
            f"{REPORT_PREFIX}diverged": self._has_diverged(context, steps, kept),
            f"{REPORT_PREFIX}condition_loss": kept.loss,
        }

    def act(self, context: TaskContext, state: TaskState, features: Batch) -> Outputs:
        if self.is_transductive:
            context.statistics = None
        return context.apply(features, dict(under(state, _WEIGHTS))).outputs

    def embed(self, context: TaskContext, features: Batch) -> tf.Tensor | None:
        # Where more than the head adapts, nothing stays put to measure distances in.
        has_embedding = context.head in context.survey.input_shapes and not self.is_transductive
        return context.embed(features) if has_embedding else None

    def _head(self, survey: Survey) -> str | None:
        return self.loop.head(survey)

    def _check(self, context: TaskContext, features: Batch, labels: Batch) -> None:
        context.survey.has_random_loss = has_random_loss(context.model, self.uses_labels)

    def _adapt_task(self, context: TaskContext, features: Batch, labels: Batch) -> TaskState:
        return self.adapt(context, features, labels)

    def _act_task(self, context: TaskContext, state: TaskState, features: Batch) -> Outputs:
        return self.act(context, state, features)

    def _run_task(
        self, context: TaskContext, batch: tuple[Batch, Batch], shown: Samples, side: InferenceSide
    ) -> Outputs:
        def predict(step: Step, params: Mapping[str, Any], position: int) -> Forward:
            with randomness.fold_scope(-1 - position):
                return context.model.apply(
                    *side.batch,
                    context.mode,
                    params,
                    with_loss=False,
                    weights=step.weights,
                    batch_norm_layers=context.model.live_batch_norm,
                    statistics=None if self.is_transductive else step.statistics,
                )

        taken = self._steps(context, *batch, shown)
        steps = taken if context.mode == "train" else self._kept(context, taken)
        first, last = steps[0], steps[-1]
        results, extra_losses = {}, []
        if context.mode == "train":
            weights, term = self.loop.redirect(first.weights, last.weights)
            last = last._replace(weights=weights)
            extra_losses += [] if term is None else [term]
            *shares, final = self.loop.step_loss_weights(self.train_steps)
            if final != 1:
                results[task_pass.LOSS_WEIGHT] = tf.constant(final, context.survey.dtype)
            for number, share in enumerate(shares, start=1):
                if share:
                    outputs = predict(steps[number], ADAPTED, number).outputs
                    extra_losses.append(share * side.score(outputs).loss)
        adapted = predict(last, ADAPTED, len(steps) - 1)

        results |= prefixed(first.outputs, CONDITION_OUTPUT)
        for number, step in enumerate(steps):
            results |= prefixed(step.outputs, f"full_condition_outputs/output_{number}")
        results |= prefixed(side.padded(adapted.outputs), ADAPTED_OUTPUT)
        results |= prefixed(side.padded(predict(first, INNER, 0).outputs), UNADAPTED_OUTPUT)
        if context.mode == "eval":
            results[task_pass.DIVERGED] = self._has_diverged(context, taken, last)
        if context.mode != "infer":
            results[task_pass.INNER_LOSSES] = tf.stack([step.loss for step in steps])
            results |= prefixed(first.statistics, task_pass.TRAINING_STATISTICS)
            results |= side.extra_loss(extra_losses + adapted.layer_losses)
        return results

    def _steps(
        self, context: TaskContext, features: Batch, labels: Batch, samples: Samples | None
    ) -> list[Step]:
        """Step 0 and those after it. Without demonstrations, each equals step 0.

        With `samples`, each has the outputs for all of those, padding included.
        """
        loop, survey, model = self.loop, context.survey, context.model
        condition, trainable = Condition(context, features, labels), model.trainable_variables
        history = [model.read(path for path in loop.select(survey) if path in trainable)]
        for index in range(self.train_steps if context.mode == "train" else self.test_steps):
            take = functools.partial(_take_step, loop, index)
            # Where only the head adapts, the steps share one pass of the body, and hold little.
            if self.recomputes and context.mode == "train" and context.head is None:
                others = {path: v for path, v in trainable.items() if path not in history[0]}
                take = functools.partial(recomputed, take, others=others)
            history.append(take(condition, history[-1], context.variables))

        def last_pass(part: Condition) -> Weights:
            part.run(history[-1], with_loss=loop.uses_labels)
            return {}

        condition.mean(last_pass)
        if len(condition.passes) != len(history):
            raise ConfigError(f"{type(loop).__name__}.step must call condition.run exactly once")

        # Demonstrations of zero weight show themselves only by a loss of exactly zero.
        is_shown, first_loss = context.is_shown, condition.passes[0].loss
        if first_loss is not None:
            is_shown = tf.logical_and(is_shown, tf.not_equal(first_loss, 0))
        moves = context.is_shown if loop.descends_base_loss else is_shown

        def step(number: int, weights: Weights, forward: Forward) -> Step:
            loss = tf.zeros([]) if forward.loss is None else forward.loss
            outputs = survey.flat(forward.outputs)
            return Step(
                tf.constant(number),
                choose(moves, weights, history[0]) if number else weights,
                choose(is_shown, forward.statistics, context.moving_averages(forward.statistics)),
                outputs | samples.restore(survey.per_sample(outputs)) if samples else {},
                choose(context.is_shown, loss, tf.zeros_like(loss)),
                _count_not_finite(outputs),
            )

        return [
            step(n, *pair) for n, pair in enumerate(zip(history, condition.passes, strict=True))
        ]

    def _kept(self, context: TaskContext, steps: list[Step]) -> list[Step]:
        """For each step, the last one up to it that is finite and, if asked, has the least loss."""
        kept = steps[:1]
        for step in steps[1:]:
            not_finite = _count_not_finite([step.weights, step.statistics, step.loss])
            # Not "none at all": a model may mask its logits with -inf.
            is_better = not_finite + step.outputs_not_finite <= steps[0].outputs_not_finite
            if self.keep_best_step:
                limit = kept[-1].loss
                if context.survey.has_random_loss:
                    limit = steps[0].loss + _CHANCE * tf.abs(steps[0].loss)
                is_better = tf.logical_and(is_better, step.loss <= limit)
            kept.append(choose(is_better, step, kept[-1]))
        return kept

    def _has_diverged(self, context: TaskContext, steps: list[Step], kept: Step) -> tf.Tensor:
        """Whether a step blew up, and the kept weights are hardly better than the first ones."""
        before = steps[0].loss
        is_steady = self.keep_best_step and not context.survey.has_random_loss
        limit = before + (1.0 if is_steady else _CHANCE) * tf.abs(before)
        failures = sum(tf.where(step.loss <= limit, 0, 1) for step in steps[1:])
        last = steps[-1]
        failures += _count_not_finite([last.weights, last.statistics, last.loss])
        failures += tf.maximum(last.outputs_not_finite - steps[0].outputs_not_finite, 0)
        # No `logical_not` here: Grappler would turn it into `>=`, which NaN fails too.
        return tf.where(kept.loss < before - 0.1 * tf.abs(before), 0, failures) > 0


def _take_step(
    loop: InnerLoop, index: int, condition: Condition, weights: Weights, learned: Weights
) -> Weights:
    return loop.step(condition, weights, learned, index)


def _count_not_finite(structure: Any) -> tf.Tensor:
    # NaN fails the comparison too. LiteRT has these ops built in, but not IsFinite.
    floats = [tf.cast(x, tf.float32) for x in tf.nest.flatten(structure) if x.dtype.is_floating]
    return sum(
        (tf.reduce_sum(tf.where(tf.abs(x) <= tf.float32.max, 0, 1)) for x in floats), tf.constant(0)
    )
