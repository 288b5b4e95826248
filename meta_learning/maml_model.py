"""The task model that adapts by changing its base model's weights."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gin
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.inner_loop import Condition, InnerLoop, split_head
from tensor2robot.meta_learning.inner_loops import MAMLInnerLoopGradientDescent
from tensor2robot.meta_learning.learner import STATISTICS, Learner, TaskContext, TaskResult
from tensor2robot.meta_learning.samples import Samples, add_prefix, choose, flatten
from tensor2robot.meta_learning.structure import ADAPTED, INNER, ModelStructure, Scope
from tensor2robot.meta_learning.task_model import TaskModel, check_instance
from tensor2robot.meta_learning.tasks.meta_specs import under
from tensor2robot.models import AbstractT2RModel, Batch, Outputs, TaskState, Weights
from tensor2robot.models.adaptive_model import REPORT_PREFIX
from tensor2robot.models.forward import Forward
from tensor2robot.preprocessors import AbstractPreprocessor
from tensor2robot.specs import TensorSpecStruct

_CONDITION_OUTPUT = "full_condition_output"
_WEIGHTS, _SOLUTION = "weights", "solution"
_MOST_UNROLLED = 10
# A loss has blown up once it rises by this many times its size: a steady one, or else one with
# unseeded draws or a value that means little.
_RISE, _RISE_BY_CHANCE = 1.0, 10.0


@gin.configurable
class MAMLModel(TaskModel):
    """Trains `base_model` so that a few inner steps on a task's demonstrations fit it to the task.

    It takes the arguments of `TaskModel`, but for `learner`, and these.

    Args:
      num_inner_loop_steps: In training; at least 1.
      inner_loop: How to adapt. None: `MAMLInnerLoopGradientDescent()`.
      num_test_inner_loop_steps: In evaluation and exports. None: as in training.
      keep_best_step: Outside training, whether to keep the step with the least condition loss
        rather than the last. A step that is not finite is never kept.
      transductive_batch_norm: Whether inference samples are normalised by their own statistics, as
        in the MAML paper. Each prediction then depends on the others in its batch.
      recompute_inner_steps: Whether training takes each inner step again for the outer gradient,
        rather than keep its activations. The results are the same, in less memory and more time.
      unroll_inner_steps: If False, training takes more than ten steps as one loop, a task at a
        time. That builds in seconds rather than minutes, and runs more slowly.
    """

    adjustable_settings = (
        "num_test_inner_loop_steps",
        "keep_best_step",
        "recompute_inner_steps",
        "unroll_inner_steps",
    )
    _SELECTED = ("condition_output", "inference_output")

    def __init__(
        self,
        base_model: AbstractT2RModel,
        preprocessor_cls: Callable[..., AbstractPreprocessor] | None = None,
        num_inner_loop_steps: int = 1,
        var_scope: Scope = None,
        use_parallel_for: bool | None = None,
        inner_loop: InnerLoop | None = None,
        num_test_inner_loop_steps: int | None = None,
        keep_best_step: bool = True,
        transductive_batch_norm: bool = False,
        tasks_per_chunk: int | None = None,
        recompute_inner_steps: bool = False,
        unroll_inner_steps: bool = True,
        **kwargs: Any,
    ) -> None:
        self.inner_loop = MAMLInnerLoopGradientDescent() if inner_loop is None else inner_loop
        check_instance("MAMLModel.inner_loop", self.inner_loop, InnerLoop)
        if not unroll_inner_steps:
            if use_parallel_for or recompute_inner_steps:
                raise ConfigError(
                    "MAMLModel: use_parallel_for and recompute_inner_steps need unrolled steps. "
                    "Leave them unset, or leave unroll_inner_steps on."
                )
            use_parallel_for = False
        steps = max(1, num_inner_loop_steps)
        test_steps = max(1, num_test_inner_loop_steps or steps)
        super().__init__(
            base_model,
            learner=InnerLoopLearner(
                self.inner_loop,
                steps,
                test_steps,
                keep_best_step,
                transductive_batch_norm,
                recompute_inner_steps,
                unroll_inner_steps,
            ),
            preprocessor_cls=preprocessor_cls,
            var_scope=var_scope,
            use_parallel_for=use_parallel_for,
            tasks_per_chunk=tasks_per_chunk,
            **kwargs,
        )

    def _select_inference_output(self, predictions: TensorSpecStruct) -> TensorSpecStruct:
        """Adds `condition_output` and `inference_output`; override it to choose what they are.

        By default they are the base model's `inference_output`, or else its first output.
        """
        outputs = predictions[_CONDITION_OUTPUT]
        name = self.pure.structure.main_output(outputs)
        predictions.condition_output = outputs[name]
        predictions.inference_output = predictions.full_inference_output[name]
        return predictions


class _Step(NamedTuple):
    """Weights after some inner steps, and how the demonstrations fare with them."""

    number: tf.Tensor
    weights: Weights
    statistics: dict[str, tf.Tensor]
    outputs: Outputs  # With their padding. Empty unless they were asked for.
    loss: tf.Tensor
    outputs_not_finite: tf.Tensor


class _Progress(NamedTuple):
    weights: Weights  # For the next pass.
    kept: _Step  # The best so far; in training, the latest.
    failures: tf.Tensor  # How many steps blew up.


@dataclasses.dataclass
class InnerLoopLearner(Learner):
    """Takes an `InnerLoop`'s steps. `MAMLModel` describes the settings."""

    adjustable_settings = ("test_steps", "keep_best_step", "recomputes", "unrolls")
    adapts_weights = True

    loop: InnerLoop
    train_steps: int
    test_steps: int
    keep_best_step: bool
    is_transductive: bool
    recomputes: bool = False
    unrolls: bool = True

    def __post_init__(self) -> None:
        self.uses_labels = self.loop.uses_labels

    def create_variables(self, context: TaskContext, features: Batch) -> dict[str, Any]:
        structure = context.structure
        structure.check_can_adapt(self.select_weights(context))
        variables = self.loop.create_variables(structure, self.train_steps)
        # Traced now, so that a loss that an export cannot compute fails before training.
        _ = structure.has_random_loss, self.find_constant_layers(context)
        return variables

    def embedding_layer(self, structure: ModelStructure) -> str | None:
        return self.loop.head(structure)

    def embed(self, context: TaskContext, features: Batch) -> tf.Tensor | None:
        # Where more than the head adapts, nothing stays put to measure distances in.
        has_embedding = context.head in context.structure.input_shapes and not self.is_transductive
        return context.embed(features) if has_embedding else None

    def adapt(self, context: TaskContext, features: Batch, labels: Batch) -> TaskState:
        descent = _Descent(self, context, features, labels, None)
        if descent.system is not None:
            return self._solve(context, descent)
        kept = descent.kept
        report = {
            "best_step": kept.number,
            "diverged": descent.has_diverged(),
            "condition_loss": kept.loss,
        }
        state = add_prefix(kept.weights, _WEIGHTS) | add_prefix(kept.statistics, STATISTICS)
        return state | {REPORT_PREFIX + key: value for key, value in report.items()}

    def _solve(self, context: TaskContext, descent: "_Descent") -> TaskState:
        """The state of a head in closed form. Under LiteRT nothing may depend on the solution."""

        def stack(weights: Weights) -> tf.Tensor:
            parts = sorted(weights.values(), key=lambda w: -w.shape.rank)
            return tf.concat([tf.reshape(w, [-1, w.shape[-1]]) for w in parts], 0)

        first = stack(descent.first.weights)
        order = tf.range(first.shape[0])
        unchanged = tf.cast(tf.equal(order[:, None], order), first.dtype), first
        state = context.solve(_SOLUTION, *choose(descent.is_informed, descent.system, unchanged))
        state[_SOLUTION] = stack(descent.kept.weights)  # TensorFlow has it from float64 products.
        report = {"best_step": tf.constant(1), "diverged": tf.constant(False)}
        state |= add_prefix(descent.first.statistics, STATISTICS)
        return state | {REPORT_PREFIX + key: value for key, value in report.items()}

    def act(self, context: TaskContext, state: TaskState, features: Batch) -> Outputs:
        if self.is_transductive:
            context.statistics = None
        weights = dict(under(state, _WEIGHTS))
        if _SOLUTION in state:
            weights = split_head(state[_SOLUTION], context.model.read(self.select_weights(context)))
        return context.apply(features, weights).outputs

    def run_task(
        self, context: TaskContext, demonstrations: Samples, queries: Samples
    ) -> TaskResult:
        def predict(step: _Step, params: Mapping[str, Any], position: int) -> Forward:
            with randomness.fold_scope(-1 - position):
                return context.model.apply(
                    queries.features,
                    queries.labels,
                    context.mode,
                    params,
                    with_loss=False,
                    weights=step.weights,
                    batch_norm_layers=context.model.live_batch_norm,
                    statistics=None if self.is_transductive else step.statistics,
                )

        descent = _Descent(
            self, context, demonstrations.features, demonstrations.labels, demonstrations.pad
        )
        first, last, steps = descent.first, descent.kept, descent.steps
        extra_losses, loss_weight = [], 1.0
        if context.mode == "train":
            weights, term = self.loop.redirect(first.weights, last.weights)
            last = last._replace(weights=weights)
            if term is not None:
                extra_losses.append(term)
            *shares, loss_weight = self.loop.step_loss_weights(self.train_steps)
            for number, share in enumerate(shares, start=1):
                if share:
                    outputs = predict(steps[number], ADAPTED, number).outputs
                    extra_losses.append(share * queries.score(outputs).loss)
        adapted = predict(last, ADAPTED, len(steps) - 1)
        unadapted = predict(first, INNER, 0)

        extra_losses += adapted.layer_losses
        result = TaskResult(
            adapted.outputs, unadapted.outputs, extra_losses, first.statistics, loss_weight
        )
        result.predictions = add_prefix(first.outputs, _CONDITION_OUTPUT)
        for number, step in enumerate(steps):
            result.predictions |= add_prefix(
                step.outputs, f"full_condition_outputs/output_{number}"
            )
            result.summaries[f"inner_loss_{number}"] = step.loss
        if context.mode == "eval":
            result.metrics["diverged"] = descent.has_diverged()
        return result

    def select_weights(self, context: TaskContext) -> list[str]:
        trainable = context.model.trainable_variables
        return [path for path in self.loop.select(context.structure) if path in trainable]

    def is_recomputing(self, context: TaskContext) -> bool:
        # Where only the head adapts, the steps share one pass of the body, and hold little.
        return self.recomputes and context.mode == "train" and context.head is None

    def find_constant_layers(self, context: TaskContext) -> set[str]:
        if self.is_recomputing(context):
            return set()
        # The body under a head runs once even if it has dropout.
        return context.structure.find_constant_layers(
            self.select_weights(context), context.head is None
        )


class _Descent:
    """One task's inner steps. Without demonstrations, each equals step 0.

    Attributes:
      first: Step 0.
      kept: In training, the last step. Otherwise the last one that is finite and, if asked, has
        the least loss.
      steps: For each step, the one that was kept up to it. From a loop, only its outputs and loss.
      is_informed: Whether there are demonstrations, with any weight in the loss.
      system: The linear system that the steps solve, if there is one and the mode is not "train".
    """

    def __init__(
        self,
        learner: InnerLoopLearner,
        context: TaskContext,
        features: Batch,
        labels: Batch,
        pad: Callable[[Outputs], Outputs] | None,
    ) -> None:
        self._learner, self._loop, self._context, self._pad = learner, learner.loop, context, pad
        self._condition = Condition(
            context, features, labels, learner.find_constant_layers(context)
        )
        self._initial = context.model.read(learner.select_weights(context))
        is_training = context.mode == "train"
        count = learner.train_steps if is_training else learner.test_steps

        weights, forward = self._take_step(0, self._initial)
        # Demonstrations of zero weight show themselves only by a loss of exactly zero.
        self.is_informed = context.has_demonstrations
        if forward.loss is not None:
            self.is_informed = tf.logical_and(self.is_informed, tf.not_equal(forward.loss, 0))
        self.first = self._describe(0, self._initial, forward)
        self.system = None if is_training else self._find_system()

        progress, self.steps = _Progress(weights, self.first, tf.constant(0)), [self.first]
        needs_unrolling = is_training and (
            learner.unrolls or any(self._loop.step_loss_weights(count)[:-1])
        )
        if count > _MOST_UNROLLED and self._loop.takes_tensor_index and not needs_unrolling:
            progress = self._advance_in_loop(progress, count)
        else:
            for index in range(1, count):
                progress = self._advance(index, progress)
                self.steps.append(progress.kept)
        _, self.kept, self._failures = self._advance(count, progress, is_last=True)
        self.steps.append(self.kept)

    def has_diverged(self) -> tf.Tensor:
        """Whether a step blew up, and the kept weights are hardly better than the first ones."""
        is_better = self.kept.loss < self.first.loss - 0.1 * tf.abs(self.first.loss)
        # No `logical_not` here: Grappler would turn it into `>=`, which NaN fails too.
        return tf.where(is_better, 0, self._failures) > 0

    def _find_system(self) -> tuple[tf.Tensor, tf.Tensor] | None:
        context, paths = self._context, list(self._context.structure.layers)
        if context.head is None:
            return None
        if context.model.live_batch_norm & set(paths[paths.index(context.head) :]):
            return None  # The statistics of batch norm after the head depend on the solution.
        return self._loop.linear_system(self._condition, self._initial, context.variables)

    def _take_step(
        self, index: Any, weights: Weights, is_last: bool = False
    ) -> tuple[Weights, Forward]:
        """Returns the next weights, and the pass that was made with `weights`."""
        loop, context = self._loop, self._context
        condition = self._condition.for_step(index)

        def step(condition: Condition, weights: Weights, learned: Weights) -> Weights:
            return loop.step(condition, weights, learned, index)

        def only_run(part: Condition) -> Weights:
            part.run(weights, with_loss=loop.uses_labels)
            return {}

        if is_last:
            condition.mean(only_run)
            return weights, condition.passes[0]
        stepped = step(condition, weights, context.variables)
        if len(condition.passes) != 1:
            raise ConfigError(f"{type(loop).__name__}.step must call condition.run exactly once")
        if self._learner.is_recomputing(context):
            others = [v for p, v in context.model.trainable_variables.items() if p not in weights]
            stepped = _recompute_for_gradient(
                lambda *inputs: step(self._condition.for_step(index), *inputs),
                [dict(weights), dict(context.variables)],
                stepped,
                [compat.tf_variable(variable) for variable in others],
            )
        return stepped, condition.passes[0]

    def _describe(self, number: Any, weights: Weights, forward: Forward) -> _Step:
        context = self._context
        loss = tf.zeros([]) if forward.loss is None else forward.loss
        moves = context.has_demonstrations if self._loop.descends_base_loss else self.is_informed
        averages = context.moving_averages(forward.statistics)
        return _Step(
            tf.convert_to_tensor(number),
            weights if weights is self._initial else choose(moves, weights, self._initial),
            choose(self.is_informed, forward.statistics, averages),
            self._pad(forward.outputs) if self._pad else {},
            choose(context.has_demonstrations, loss, tf.zeros_like(loss)),
            tf.constant(0)
            if context.mode == "train"
            else _count_not_finite(flatten(forward.outputs)),
        )

    def _advance(self, index: Any, progress: _Progress, is_last: bool = False) -> _Progress:
        """Judges the weights after `index` steps, and takes the next step from them."""
        weights, forward = self._take_step(index, progress.weights, is_last)
        step, first = self._describe(index, progress.weights, forward), self.first
        if self._context.mode == "train" or self.system is not None:
            return _Progress(weights, step, progress.failures)

        not_finite = _count_not_finite([step.weights, step.statistics, step.loss])
        # Not "none at all": a model may mask its logits with -inf.
        is_finite = not_finite + step.outputs_not_finite <= first.outputs_not_finite
        keeps_best = self._learner.keep_best_step
        is_steady = keeps_best and not self._context.structure.has_random_loss
        limit = first.loss + (_RISE if is_steady else _RISE_BY_CHANCE) * tf.abs(first.loss)
        is_sound = tf.logical_and(is_finite, step.loss <= limit)
        if is_steady:
            is_better = tf.logical_and(is_finite, step.loss <= progress.kept.loss)
        else:
            is_better = is_sound if keeps_best else is_finite
        failures = progress.failures + tf.where(is_sound, 0, 1)
        return _Progress(weights, choose(is_better, step, progress.kept), failures)

    def _advance_in_loop(self, progress: _Progress, count: int) -> _Progress:
        """Steps 1 to `count` − 1 as one loop, whose graph is no larger for more of them."""
        logged = [self.first.outputs, self.first.loss] if self._pad else []
        logs = [
            tf.TensorArray(x.dtype, count - 1, element_shape=x.shape)
            for x in tf.nest.flatten(logged)
        ]

        def turn(index: tf.Tensor, progress: _Progress, logs: list[tf.TensorArray]) -> Any:
            after = self._advance(index, progress)
            after = tf.nest.map_structure(
                lambda x, like: tf.ensure_shape(x, like.shape), after, progress
            )
            values = tf.nest.flatten([after.kept.outputs, after.kept.loss])
            return (
                index + 1,
                after,
                [log.write(index - 1, x) for log, x in zip(logs, values, strict=False)],
            )

        _, progress, logs = tf.while_loop(
            lambda index, *_: index < count,
            turn,
            (tf.constant(1), progress, logs),
            parallel_iterations=1,
            maximum_iterations=count - 1,
        )
        for values in zip(*(tf.unstack(log.stack(), count - 1) for log in logs), strict=True):
            outputs, loss = tf.nest.pack_sequence_as(logged, list(values))
            self.steps.append(progress.kept._replace(outputs=outputs, loss=loss))
        return progress


def _recompute_for_gradient(
    step: Callable[..., Weights],
    inputs: list[Weights],
    stepped: Weights,
    variables: list[tf.Variable],
) -> Weights:
    """Returns `stepped`, whose gradient takes `step(*inputs)` again and so keeps no activations.

    `tf.recompute_grad` will not do: it stops every tape, and a step has one of its own.
    """
    same_draws = randomness.saved_scope()
    results = [tf.stop_gradient(x) for x in tf.nest.flatten(stepped)]

    @tf.custom_gradient
    def attach(*_: tf.Tensor) -> Any:
        def backward(*upstream: tf.Tensor) -> list[tf.Tensor | None]:
            with tf.control_dependencies(upstream):  # Or every step would be redone at once.
                again = tf.nest.map_structure(tf.identity, inputs)
            with tf.GradientTape() as tape, same_draws():
                tape.watch(again)
                outputs = step(*again)
            sources = [*tf.nest.flatten(again), *variables]
            return tape.gradient(tf.nest.flatten(outputs), sources, list(upstream))

        return [tf.identity(x) for x in results], backward

    values = [*tf.nest.flatten(inputs), *map(tf.convert_to_tensor, variables)]
    return tf.nest.pack_sequence_as(stepped, attach(*values))


def _count_not_finite(structure: Any) -> tf.Tensor:
    # NaN fails the comparison too. LiteRT has these ops built in, but not IsFinite.
    floats = [tf.cast(x, tf.float32) for x in tf.nest.flatten(structure) if x.dtype.is_floating]
    return sum(
        (tf.reduce_sum(tf.where(tf.abs(x) <= tf.float32.max, 0, 1)) for x in floats), tf.constant(0)
    )
