"""A base model and its learner, tied to the variables of one graph, and their meta-gradient."""

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import distances
from tensor2robot.meta_learning.learner import STATISTICS, Learner, TaskContext
from tensor2robot.meta_learning.samples import (
    Samples,
    add_prefix,
    choose,
    choose_chunk_size,
    flatten,
)
from tensor2robot.meta_learning.structure import OUTER_LOSS, ModelStructure, Scope, in_scope
from tensor2robot.meta_learning.task_map import (
    TaskFunction,
    Tensors,
    count_of,
    differentiate_together,
    has_masks,
    mean_over_tasks,
)
from tensor2robot.meta_learning.tasks.meta_specs import under
from tensor2robot.models import AbstractT2RModel, Batch, Gradients, Outputs, PureModel, TaskState
from tensor2robot.models.abstract_model import Params
from tensor2robot.models.adaptive_model import REPORT_PREFIX
from tensor2robot.models.forward import Forward, checked_loss
from tensor2robot.models.losses import recorded_means
from tensor2robot.models.results import add_losses, dense_gradients
from tensor2robot.specs import TensorSpecStruct, flatten_spec_structure, validate_and_flatten
from tensor2robot.specs.keys import (
    ADAPTED_OUTPUT,
    CONDITION_FEATURES,
    CONDITION_LABELS,
    CONDITION_MASK,
    INFERENCE_FEATURES,
    INFERENCE_MASK,
    NOVELTY,
    UNADAPTED_OUTPUT,
)

LABELS = "labels"  # Where a task's flat tensors have the queries' labels.
# Predictions outside mode "infer", for the loss, the moving averages, summaries and metrics.
EXTRA_LOSS, LOSS_WEIGHT = "training/extra_loss", "training/loss_weight"
SUMMARIES, METRICS = "training/summaries", "training/metrics"
_TRAINING_STATISTICS = "training/statistics"
_HAS_DEMONSTRATIONS = "is_shown"  # In a task's state, as saved tasks spell it.


class PureTaskModel(PureModel):
    """`TaskModel.pure`. Its batches hold tasks, and it has the one path by which a task adapts."""

    def __init__(
        self,
        model: AbstractT2RModel,
        base_model: AbstractT2RModel,
        learner: Learner,
        var_scope: Scope,
        predicted_labels: Mapping[str, str] | None,
    ) -> None:
        super().__init__(model, None)
        self.base, self._learner, self._var_scope = base_model.pure, learner, var_scope
        self.structure = ModelStructure(self.base, learner.uses_labels, predicted_labels)
        self.learned: dict[str, Any] = {}

    def create_variables(self, params: Params = None) -> None:
        features, labels = self.base.example("eval")
        with randomness.seed_scope(0):
            self.learned = self._learner.create_variables(self._context("eval"), features)
            if shared := sorted(self.learned.keys() & self.base.variables.keys()):
                raise ConfigError(f"The learner and the base model both have {shared}; rename them")
            if not self._learner.adapts_weights:
                check = tf.function(lambda: self._check_loss(features, labels), autograph=False)
                check.get_concrete_function()

    def _check_loss(self, features: Batch, labels: Batch) -> None:
        """Refuses a base model whose loss would teach the learner nothing."""
        context, learner = self._context("eval"), self._learner
        context.normalize_like(features)
        state = learner.adapt(context, features, labels if learner.uses_labels else None)
        own = flatten(context.apply(features).outputs)
        answers = flatten(learner.act(context, state, features))
        outputs = self.structure.nest(own | answers)
        loss = self.base.loss(features, labels, outputs, "eval", OUTER_LOSS).loss
        if all(gradient is None for gradient in tf.gradients(loss, list(answers.values()))):
            raise ConfigError(
                f"{type(learner).__name__} answers with {list(answers)}, but the loss of "
                f"{type(self.base.model).__name__} reads none of them, so meta-training would not "
                "improve them. Give the base model a loss on its predicted actions, such as the "
                "squared error, or adapt it with MAMLModel."
            )

    @property
    def network(self) -> Any:
        return self.base.network

    @property
    def layers(self) -> dict[str, Any]:
        return self.base.layers

    @property
    def variables(self) -> dict[str, Any]:
        return self.base.variables | self.learned

    @property
    def trainable_variables(self) -> dict[str, Any]:
        variables = self.base.trainable_variables | self.learned
        what = f"{type(self.model).__name__}.var_scope"
        return {path: variables[path] for path in in_scope(variables, self._var_scope, what)}

    def _pack(self, specs: Any, batch: Batch, what: str) -> Batch:
        return flat_tensors(validate_and_flatten(specs, batch, True, what=what))

    def apply(
        self, features: Batch, labels: Batch, mode: str, params: Params = None, **options: Any
    ) -> Forward:
        if options:
            raise ConfigError(
                f"A task model takes no {sorted(options)}: its learner chooses the base model's "
                "weights. Run its base_model.pure instead."
            )
        with recorded_means(None):  # Each task counts once, whatever its samples weigh.
            outputs = self.model.inference_network_fn(features, labels, mode, None, params)
        if mode == "infer":
            return Forward(outputs, {}, [])
        return self.loss(features, labels, outputs, mode, params)

    def loss(
        self, features: Batch, labels: Batch, outputs: Outputs, mode: str, params: Params = None
    ) -> Forward:
        with recorded_means(None):
            result = self.model.model_train_fn(features, labels, outputs, mode, None, params)
        source = f"{type(self.model).__name__}.model_train_fn"
        return Forward(outputs, {}, [], *checked_loss(result, source))

    def penalties(self) -> list[tf.Tensor]:
        return self.base.penalties()

    def moving_average_updates(self, statistics: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return self.base.moving_average_updates(statistics)

    def op_that_avoids_xla(self) -> str | None:
        return self.base.op_that_avoids_xla()

    # One task.

    def adapt(self, features: Tensors, labels: Tensors, with_novelty: bool) -> TaskState:
        learner, context = self._learner, self._context("infer")
        context.chunk_size = choose_chunk_size(self.base.model.get_feature_specification("infer"))
        with randomness.seed_scope(0):  # The same demonstrations give the same policy.
            samples = self._take_demonstrations(context, features, labels, None)
            state = dict(learner.adapt(context, samples.features, samples.labels))
            if not learner.adapts_weights:
                state |= add_prefix(context.statistics, STATISTICS)
                state[_HAS_DEMONSTRATIONS] = tf.cast(samples.has_any, tf.float32)
            context.statistics = under(state, STATISTICS)
            embeddings = learner.embed(context, samples.features) if with_novelty else None
        if embeddings is not None:
            state |= distances.fit_novelty(embeddings, samples.has_any)
        if learner.max_samples is not None:
            used = tf.minimum(count_of(features), learner.max_samples)
            state[f"{REPORT_PREFIX}samples_used"] = used
        return state

    def act(self, state: TaskState, features: Batch) -> Outputs:
        learner, context = self._learner, self._context("infer")
        features, _ = self.base.check(features, None, "infer")
        context.statistics = under(state, STATISTICS)
        outputs = learner.act(context, state, features)
        if not learner.adapts_weights:
            own = context.apply(features).outputs
            outputs = self._overlay(outputs, own, state[_HAS_DEMONSTRATIONS] > 0)
        outputs = self.base.export_outputs(features, outputs)
        if distances.has_novelty(state) and NOVELTY not in outputs:
            outputs[NOVELTY] = distances.score_novelty(state, learner.embed(context, features))
        return outputs

    def run_task(self, task: Tensors, mode: str) -> Outputs:
        """Adapts on a task's demonstrations, and returns flat predictions for its queries."""
        context, queries = self._context(mode), self.take_queries(task, mode)
        features, labels = under(task, CONDITION_FEATURES), under(task, CONDITION_LABELS)
        samples = self._take_demonstrations(context, features, labels, task.get(CONDITION_MASK))
        result = self._learner.run_task(context, samples, queries)
        if not self._learner.adapts_weights:
            result.adapted = self._overlay(result.adapted, result.unadapted, samples.has_any)

        found = dict(result.predictions)
        for key, outputs in {
            ADAPTED_OUTPUT: result.adapted,
            UNADAPTED_OUTPUT: result.unadapted,
        }.items():
            if mode == "infer":
                exported = self.base.export_outputs(queries.features, outputs)
                outputs = flatten(outputs) | flatten(exported)
            found |= add_prefix(queries.pad(outputs), key)
        if mode == "infer":
            return found
        if result.loss_weight != 1:
            found[LOSS_WEIGHT] = tf.constant(result.loss_weight, self.structure.dtype)
        if result.extra_losses:
            found[EXTRA_LOSS] = add_losses(result.extra_losses[0], result.extra_losses[1:])
        found |= add_prefix(result.statistics, _TRAINING_STATISTICS)
        return found | add_prefix(result.summaries, SUMMARIES) | add_prefix(result.metrics, METRICS)

    def take_queries(self, task: Tensors, mode: str) -> Samples:
        features, labels = under(task, INFERENCE_FEATURES), under(task, LABELS)
        given = None if mode == "infer" and not labels else labels
        return Samples(self.structure, mode, features, given, task.get(INFERENCE_MASK))

    def _take_demonstrations(
        self, context: TaskContext, features: Tensors, labels: Tensors, mask: tf.Tensor | None
    ) -> Samples:
        learner = self._learner
        given = labels if learner.uses_labels else None
        samples = Samples(
            self.structure,
            context.mode,
            features,
            given,
            mask,
            may_be_empty=True,
            limit=learner.max_samples,
        )
        context.has_demonstrations = samples.has_any
        if not learner.adapts_weights:
            context.normalize_like(samples.features)
        return samples

    def _overlay(self, answers: Outputs, own: Outputs, has_demonstrations: Any) -> Outputs:
        """The base model's own outputs, with the learner's in their place if it has learned."""
        answers, own = flatten(answers), flatten(own)
        for key in answers.keys() & own.keys():
            answers[key] = choose(has_demonstrations, answers[key], own[key])
        return self.structure.nest(own | answers)

    def _context(self, mode: str) -> TaskContext:
        values = {p: tf.convert_to_tensor(compat.tf_variable(v)) for p, v in self.learned.items()}
        head = self._learner.embedding_layer(self.structure)
        return TaskContext(self.structure, head, values, mode)

    # A batch of tasks.

    def compute_gradients(self, tasks: Tensors, vectorize: bool, chunk: int | None) -> Gradients:
        """Returns the mean of the tasks' meta-gradients.

        In a loop, each is taken inside its task's function: differentiating through the loop is far
        slower, and keeps every task's activations alive at once. Vectorised tasks are
        differentiated together where they can be, so a shared weight's gradient is one product.
        """
        variables = self.model.named_trainable_variables
        sources = [compat.tf_variable(variable) for variable in variables.values()]

        def run(task: Tensors) -> dict[str, tf.Tensor]:
            batch = TensorSpecStruct((key, tf.expand_dims(x, 0)) for key, x in task.items())
            forward = self.apply(batch, under(batch, LABELS), "train")
            statistics = {k: x[0] for k, x in under(forward.outputs, _TRAINING_STATISTICS).items()}
            return {"loss": forward.loss, **add_prefix(_shift_variances(statistics, +1), "moments")}

        def differentiate(function: TaskFunction, tensors: Tensors) -> dict[str, tf.Tensor]:
            with tf.GradientTape() as tape:
                results = function(tensors)
            self.refuse_unknown_variables(tape)
            gradients = zip(variables, dense_gradients(tape, results["loss"], sources), strict=True)
            return results | add_prefix(dict(gradients), "gradients")

        means = None
        if vectorize and chunk is None and not has_masks(tasks):
            means = differentiate_together(differentiate, run, tasks)
        if means is None:
            means = mean_over_tasks(functools.partial(differentiate, run), tasks, vectorize, chunk)
        result = [means[f"gradients/{path}"] for path in variables]
        with tf.GradientTape() as tape:
            penalties = self.penalties()
            loss = add_losses(means["loss"], penalties)
        if penalties:
            extra = tape.gradient(loss, sources)
            result = [
                g if more is None else g + more for g, more in zip(result, extra, strict=True)
            ]
        pooled = _shift_variances(under(means, "moments"), -1)
        return Gradients(loss, result, self.moving_average_updates(pooled))


def _shift_variances(statistics: Tensors, sign: int) -> dict[str, tf.Tensor]:
    """Variances to second moments, or back. Averaging those counts the spread between tasks too."""
    shifted = dict(statistics)
    for key, value in statistics.items():
        if key.endswith("variance"):
            mean = statistics[key.removesuffix("variance") + "mean"]
            shifted[key] = tf.maximum(value + sign * tf.square(mean), 0)
    return shifted


def flat_tensors(structure: Any) -> TensorSpecStruct:
    flat = flatten_spec_structure(structure)
    return TensorSpecStruct((key, tf.convert_to_tensor(value)) for key, value in flat.items())
