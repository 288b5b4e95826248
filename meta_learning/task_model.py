"""The wrapper that turns any model into one that adapts from demonstrations."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, cast

import gin
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import outer_step, task_pass
from tensor2robot.meta_learning.learner import Learner
from tensor2robot.meta_learning.pure_task_model import PureTaskModel, flat_tensors
from tensor2robot.meta_learning.survey import Scope, Survey
from tensor2robot.meta_learning.task_map import Tensors, map_tasks
from tensor2robot.meta_learning.task_pass import InferenceSide, prefixed
from tensor2robot.meta_learning.tasks import (
    MAMLPreprocessorV2,
    create_maml_feature_spec,
    create_maml_label_spec,
)
from tensor2robot.meta_learning.tasks.meta_specs import under
from tensor2robot.models import (
    AbstractT2RModel,
    AdaptiveT2RModel,
    Batch,
    Gradients,
    Outputs,
    TaskState,
    TPUT2RModelWrapper,
    compilation,
)
from tensor2robot.models.forward import Forward
from tensor2robot.models.results import scalars_of
from tensor2robot.models.types import Params
from tensor2robot.preprocessors import AbstractPreprocessor
from tensor2robot.specs import TensorSpecStruct, flatten_spec_structure
from tensor2robot.specs.keys import ADAPTED_OUTPUT, CONDITION_MASK, INFERENCE_MASK

_log = logging.getLogger("tensor2robot")


@gin.configurable
class TaskModel(AdaptiveT2RModel):
    """Trains `base_model` and `learner` so that a task's demonstrations fit them to the task.

    A batch holds N tasks, each with C condition samples to adapt on and I inference samples to be
    judged on. The outer loss is the mean over tasks of the base model's loss on the latter.

    Args:
      base_model: Any model. It also supplies the preprocessing, warm start and episode window, but
        not the optimizer.
      learner: How to adapt, such as `KernelLearner()`.
      preprocessor_cls: A `MAMLPreprocessorV2` class; called with `base_preprocessor=`.
      var_scope: A path prefix, or a list of them. The outer step trains only variables under it.
      use_parallel_for: Whether to vectorise over tasks rather than loop. None: in training, if the
        network is dense, the shapes are fixed and the learner prefers XLA.
      tasks_per_chunk: Bounds memory: training works on at most this many tasks at a time.
      predicted_labels: For each output of the base model that predicts a label, that label. None:
        outputs named like a label, and `inference_output` for the label of its shape.
      with_novelty: Whether an adapted policy also returns `novelty`, if the learner has an
        embedding.
      **kwargs: For `AbstractT2RModel`.

    Raises:
      ConfigError: If an argument is not of its kind. A learner that cannot work with the base model
        is refused when the model is built.
    """

    adjustable_settings: tuple[str, ...] = (
        "var_scope",
        "use_parallel_for",
        "tasks_per_chunk",
        "with_novelty",
    )
    _SELECTED: tuple[str, ...] = ("inference_output",)

    def __init__(
        self,
        base_model: AbstractT2RModel,
        learner: Learner,
        preprocessor_cls: Callable[..., AbstractPreprocessor] | None = None,
        var_scope: Scope = None,
        use_parallel_for: bool | None = None,
        tasks_per_chunk: int | None = None,
        predicted_labels: Mapping[str, str] | None = None,
        with_novelty: bool = True,
        **kwargs: Any,
    ) -> None:
        name = type(self).__name__
        check_instance(f"{name}.base_model", base_model, AbstractT2RModel)
        check_instance(f"{name}.learner", learner, Learner)
        if isinstance(base_model, TaskModel):
            raise ConfigError(f"{name}.base_model: expected a plain model, found one that adapts")
        if isinstance(base_model, TPUT2RModelWrapper):
            raise ConfigError(
                "Put TPUT2RModelWrapper around the meta model, not around its base model"
            )
        if tasks_per_chunk is not None and tasks_per_chunk < 1:
            raise ConfigError(f"tasks_per_chunk: expected 1 or more, found {tasks_per_chunk}")
        super().__init__(preprocessor_cls, **kwargs)
        if self.gradients_fn or base_model.gradients_fn:
            raise ConfigError(f"{name} computes its own gradients. Leave gradients_fn unset.")
        self.init_from_checkpoint_fn = (
            self.init_from_checkpoint_fn or base_model.init_from_checkpoint_fn
        )
        self.episode_window = self.episode_window or base_model.episode_window
        self.base_model, self.learner = base_model, learner
        self._var_scope, self._use_parallel_for = var_scope, use_parallel_for
        self._tasks_per_chunk, self._predicted_labels = tasks_per_chunk, predicted_labels
        self._with_novelty = with_novelty

    def _select_inference_output(self, predictions: TensorSpecStruct) -> TensorSpecStruct:
        """Adds `inference_output`: by default the base model's, or else its first output."""
        outputs = predictions[ADAPTED_OUTPUT]
        predictions.inference_output = outputs[main_output(self.pure.survey, outputs)]
        return predictions

    # Specs and variables.

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        base = self.base_model
        return create_maml_feature_spec(
            base.get_feature_specification(mode), base.get_label_specification(mode)
        )

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        return create_maml_label_spec(self.base_model.get_label_specification(mode))

    @property
    def preprocessor(self) -> AbstractPreprocessor:
        if self._preprocessor is None:
            create = self.preprocessor_cls or MAMLPreprocessorV2
            is_class = isinstance(create, type)
            fits = not is_class or issubclass(create, MAMLPreprocessorV2)  # type: ignore[arg-type]
            made = create(base_preprocessor=self.sample_preprocessor) if fits else None
            if not isinstance(made, MAMLPreprocessorV2):
                raise ConfigError(
                    f"{type(self).__name__}.preprocessor_cls: expected a MAMLPreprocessorV2, found "
                    f"{create!r}. Give other preprocessors to the base model."
                )
            self._preprocessor = made
        return self._preprocessor

    @property
    def sample_preprocessor(self) -> AbstractPreprocessor:
        return self.base_model.preprocessor

    @property
    def serving_preprocessor(self) -> AbstractPreprocessor:
        return MAMLPreprocessorV2(self.sample_preprocessor)

    @property
    def adapts_with_labels(self) -> bool:
        return self.learner.uses_labels

    @property
    def max_samples(self) -> int | None:
        return self.learner.max_samples

    def create_pure_model(self) -> PureTaskModel:
        return PureTaskModel(
            self, self.base_model, self.learner, self._var_scope, self._predicted_labels
        )

    @property
    def pure(self) -> PureTaskModel:
        return cast(PureTaskModel, super().pure)

    # Adapting and predicting.

    def adapt_fn(self, features: Batch, labels: Batch = None) -> TaskState:
        if labels is None and self.adapts_with_labels and self.get_label_specification("infer"):
            raise ConfigError("This model adapts from labelled demonstrations; pass their labels")
        return self.pure.adapt(flat_tensors(features), flat_tensors(labels), self._with_novelty)

    def act_fn(self, state: TaskState, features: Batch) -> Outputs:
        return self.pure.act(state, features)

    def inference_network_fn(
        self, features: Batch, labels: Batch, mode: str, config: Any = None, params: Params = None
    ) -> TensorSpecStruct:
        pure = self.pure
        tasks = self._tasks(features, labels, mode)
        results = self._map(lambda task: pure.run_task(task, mode), tasks)
        predictions = self._select_inference_output(TensorSpecStruct(results))
        for key in self._SELECTED:
            if key not in (predictions or {}) and not under(predictions or {}, key):
                raise ConfigError(f"_select_inference_output must add {key!r} to the predictions")
        return predictions

    # Losses, metrics and summaries.

    def model_train_fn(
        self,
        features: Batch,
        labels: Batch,
        inference_outputs: Outputs,
        mode: str,
        config: Any = None,
        params: Params = None,
    ) -> tuple[tf.Tensor, Outputs]:
        def losses(side: InferenceSide, scored: Forward) -> Outputs:
            return {"loss": scored.loss, **prefixed(scalars_of(scored.train_outputs), "outputs")}

        results = self._score(losses, features, labels, inference_outputs, mode)
        means = {key: tf.reduce_mean(value) for key, value in results.items()}
        loss = means["loss"]
        if task_pass.LOSS_WEIGHT in inference_outputs:
            loss *= tf.cast(inference_outputs[task_pass.LOSS_WEIGHT][0], loss.dtype)
        if task_pass.EXTRA_LOSS in inference_outputs:
            loss += tf.cast(tf.reduce_mean(inference_outputs[task_pass.EXTRA_LOSS]), loss.dtype)
        return loss, under(means, "outputs")

    def model_eval_fn(
        self, features: Batch, labels: Batch, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        def metrics(side: InferenceSide, scored: Forward) -> Outputs:
            return outer_step.task_metrics(self.base_model, side.batch, scored)

        results = self._score(metrics, features, labels, inference_outputs, "eval")
        found: dict[str, Any] = outer_step.sum_metrics(results)
        if task_pass.DIVERGED in inference_outputs:
            found["diverged"] = inference_outputs[task_pass.DIVERGED]
        return found

    def _score(
        self, report: Any, features: Batch, labels: Batch, inference_outputs: Outputs, mode: str
    ) -> Outputs:
        """Stacks `report(side, scored)` for the base model's loss on each task's predictions."""
        pure = self.pure

        def score(task: Tensors) -> Outputs:
            side = pure.side(task, mode)
            return report(side, side.score(side.unpadded(under(task, "outputs"))))

        outputs = under(inference_outputs, ADAPTED_OUTPUT)
        return self._map(score, self._tasks(features, labels, mode) | prefixed(outputs, "outputs"))

    def compute_gradients(self, features: Batch, labels: Batch) -> Gradients:
        vectorize = self._vectorizes(_has_fixed_samples(features) and not tf.executing_eagerly())
        _log.debug("Tasks are %s.", "vectorised" if vectorize else "looped over")
        tasks = self._tasks(features, labels, "train")
        return outer_step.gradients(self.pure, tasks, vectorize, self._tasks_per_chunk)

    def compute_summaries(self, features: Batch, labels: Batch) -> dict[str, tf.Tensor]:
        forward = self.pure.apply(features, labels, "train", {"use_summaries": True})
        self.add_summaries(
            features, labels, forward.outputs, forward.loss, forward.train_outputs, "train"
        )
        tasks = self._tasks(features, labels, "train")
        return outer_step.summaries(self.pure, tasks, forward)

    def prefers_xla(self, features: Batch) -> tuple[bool, str]:
        if not _has_fixed_samples(features):
            return False, "tasks differ in size, so they are looped over"
        use_xla, reason = self.base_model.prefers_xla(features)
        if use_xla and not self._learner_suits_xla():
            use_xla, reason = False, f"{type(self.learner).__name__} is faster without it"
        return (
            use_xla,
            f"{reason}; tasks are {'vectorised' if self._vectorizes() else 'looped over'}",
        )

    def _learner_suits_xla(self) -> bool:
        return self.learner.prefers_xla or compilation.has_accelerator()

    def _vectorizes(self, is_possible: bool = True) -> bool:
        """Without XLA to fuse its ops, a loop is faster: one task's tensors stay in the cache."""
        if self._use_parallel_for is not None:
            return self._use_parallel_for
        return is_possible and self._learner_suits_xla() and self.pure.op_that_avoids_xla() is None

    def _map(self, function: Callable[[Tensors], Outputs], tasks: Tensors) -> Outputs:
        return map_tasks(
            function, tasks, bool(self._use_parallel_for) and _has_fixed_samples(tasks)
        )

    def _tasks(self, features: Batch, labels: Batch, mode: str) -> dict[str, tf.Tensor]:
        """A checked batch as one flat dict."""
        features, labels = self.pure.check(features, labels, mode)
        return dict(features) | prefixed(labels, task_pass.LABELS)


def check_instance(where: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise ConfigError(
            f"{where}: expected an instance of {kind.__name__}, found {value!r}. "
            "In gin, end the reference with (): @Name()"
        )


def main_output(survey: Survey, outputs: Mapping[str, Any]) -> str:
    """Among a pass's flat outputs, `inference_output`, or else the model's first."""
    paths = [path for output in survey.output_paths.values() for path in tf.nest.flatten(output)]
    return next(key for key in ("inference_output", *paths, *outputs) if key in outputs)


def _has_fixed_samples(features: Batch) -> bool:
    flat = flatten_spec_structure(features)
    is_masked = CONDITION_MASK in flat or INFERENCE_MASK in flat
    return not is_masked and compilation.has_static_numeric_shapes(flat)
