"""A base model and its learner, tied to the variables of one graph."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import chunks, novelty
from tensor2robot.meta_learning.context import STATISTICS, TaskContext
from tensor2robot.meta_learning.learner import Learner
from tensor2robot.meta_learning.samples import Samples
from tensor2robot.meta_learning.survey import Scope, in_scope, survey
from tensor2robot.meta_learning.targets import Targets
from tensor2robot.meta_learning.task_map import Tensors, count_of
from tensor2robot.meta_learning.task_pass import InferenceSide
from tensor2robot.meta_learning.tasks.meta_specs import under
from tensor2robot.models import AbstractT2RModel, Batch, Outputs, PureModel, TaskState
from tensor2robot.models.abstract_model import Params
from tensor2robot.models.adaptive_model import REPORT_PREFIX, thinned
from tensor2robot.models.forward import Forward, checked_loss
from tensor2robot.models.losses import recorded_means
from tensor2robot.specs import TensorSpecStruct, flatten_spec_structure, validate_and_flatten
from tensor2robot.specs.keys import (
    CONDITION_FEATURES,
    CONDITION_LABELS,
    CONDITION_MASK,
    NOVELTY,
)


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
        self.survey = survey(self.base, learner.uses_labels)
        self._targets = Targets(self.survey, predicted_labels)
        self.learned: dict[str, Any] = {}

    def create_variables(self, params: Params = None) -> None:
        features, labels = self.base.example("eval")
        with randomness.seed_scope(0):
            self.learned = self._learner.create_variables(self._context("eval"), features)
            if shared := sorted(self.learned.keys() & self.base.variables.keys()):
                raise ConfigError(f"The learner and the base model both have {shared}; rename them")
            self._learner._check(self._context("eval"), features, labels)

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

    def side(self, task: Tensors, mode: str) -> InferenceSide:
        return InferenceSide(self.base, self.survey, task, mode)

    def run_task(self, task: Tensors, mode: str) -> Outputs:
        """Adapts on a task's condition samples, and predicts for its inference samples."""
        features, labels = under(task, CONDITION_FEATURES), under(task, CONDITION_LABELS)
        context, batch, samples = self._show(features, labels, task.get(CONDITION_MASK), mode)
        return self._learner._run_task(context, batch, samples, self.side(task, mode))

    def adapt(self, features: Tensors, labels: Tensors, with_novelty: bool) -> TaskState:
        context, (shown, answers), samples = self._show(features, labels, None, "infer")
        context.chunk_size = chunks.size_for(self.base.model.get_feature_specification("infer"))
        with randomness.seed_scope(0):  # The same demonstrations give the same policy.
            state = self._learner._adapt_task(context, shown, answers)
            context.statistics = under(state, STATISTICS)
            embeddings = self._learner.embed(context, shown) if with_novelty else None
        if embeddings is not None:
            state |= novelty.fit(embeddings, samples.any)
        if self._learner.max_samples is not None:
            used = tf.minimum(count_of(features), self._learner.max_samples)
            state[f"{REPORT_PREFIX}samples_used"] = used
        return state

    def act(self, state: TaskState, features: Batch) -> Outputs:
        context, (features, _) = self._context("infer"), self.base.check(features, None, "infer")
        context.statistics = under(state, STATISTICS)
        outputs = self._learner._act_task(context, state, features)
        outputs = self.base.export_outputs(features, outputs)
        if novelty.is_fitted(state) and NOVELTY not in outputs:
            outputs[NOVELTY] = novelty.score(state, self._learner.embed(context, features))
        return outputs

    def _show(
        self, features: Tensors, labels: Tensors, mask: tf.Tensor | None, mode: str
    ) -> tuple[TaskContext, tuple[Batch, Batch], Samples]:
        """The demonstrations as a learner gets them: real, few enough, and checked."""
        samples, limit = Samples(features, mask), self._learner.max_samples
        shown = thinned(samples.take(labels), limit) if self._learner.uses_labels else None
        context = self._context(mode)
        context.is_shown = samples.any
        return (
            context,
            self.base.check(thinned(samples.take(features), limit), shown, mode),
            samples,
        )

    def _context(self, mode: str) -> TaskContext:
        values = {p: tf.convert_to_tensor(compat.tf_variable(v)) for p, v in self.learned.items()}
        head = self._learner._head(self.survey)
        return TaskContext(self.base, self.survey, self._targets, head, values, mode)


def flat_tensors(structure: Any) -> TensorSpecStruct:
    flat = flatten_spec_structure(structure)
    return TensorSpecStruct((key, tf.convert_to_tensor(value)) for key, value in flat.items())
