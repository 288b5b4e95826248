"""The wrapper that turns any model into one that adapts from demonstrations."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import outer_step, task_pass
from tensor2robot.meta_learning.adaptation import Learner, Step, best_so_far, has_diverged
from tensor2robot.meta_learning.inner_loops.base import InnerLoop
from tensor2robot.meta_learning.inner_loops.gradient_descent import MAMLInnerLoopGradientDescent
from tensor2robot.meta_learning.survey import (
    ADAPTED,
    Scope,
    check_adapts_when_serving,
    in_scope,
    survey,
)
from tensor2robot.meta_learning.task_map import Tensors, map_tasks
from tensor2robot.meta_learning.task_pass import InferenceSide, prefixed
from tensor2robot.meta_learning.tasks import (
    CONDITION_MASK,
    INFERENCE_MASK,
    MAMLPreprocessorV2,
    create_maml_feature_spec,
    create_maml_label_spec,
)
from tensor2robot.meta_learning.tasks.meta_specs import under
from tensor2robot.models import AbstractT2RModel, AdaptiveT2RModel, Gradients, compilation
from tensor2robot.models.abstract_model import Outputs, Params
from tensor2robot.models.adaptive_model import REPORT_PREFIX
from tensor2robot.models.forward import Forward, checked_loss
from tensor2robot.models.results import scalars_of
from tensor2robot.preprocessors import AbstractPreprocessor
from tensor2robot.specs import TensorSpecStruct, flatten_spec_structure, validate_and_flatten

_log = logging.getLogger("tensor2robot")


@gin.configurable
class MAMLModel(AdaptiveT2RModel):
    """Trains `base_model` so that a few inner steps on a task's demonstrations fit it to the task.

    A batch holds N tasks, each with C condition samples to adapt on and I inference samples to be
    judged on. The outer loss is the mean over tasks of the base model's loss on the latter.

    Args:
      base_model: Any model. It also supplies the preprocessing, warm start and episode window.
      preprocessor_cls: A `MAMLPreprocessorV2` class; called with `base_preprocessor=`.
      num_inner_loop_steps: In training; at least 1.
      var_scope: A path prefix, or a list of them. The outer step trains only variables under it.
      use_parallel_for: Whether to vectorise over tasks rather than loop. None: in training, if the
        network is dense and the shapes are fixed.
      inner_loop: How to adapt. None: `MAMLInnerLoopGradientDescent()`.
      num_test_inner_loop_steps: In evaluation and exports. None: as in training.
      keep_best_step: Outside training, whether to keep the step with the least condition loss
        rather than the last. A step that is not finite is never kept.
      transductive_batch_norm: Whether inference samples are normalised by their own statistics, as
        in the MAML paper. Each prediction then depends on the others in its batch.
      tasks_per_chunk: Bounds memory: training works on at most this many tasks at a time.
      **kwargs: For `AbstractT2RModel`.
    """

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
        **kwargs: Any,
    ) -> None:
        inner_loop = MAMLInnerLoopGradientDescent() if inner_loop is None else inner_loop
        for name, value, kind in (
            ("base_model", base_model, AbstractT2RModel),
            ("inner_loop", inner_loop, InnerLoop),
        ):
            if not isinstance(value, kind) or isinstance(value, MAMLModel):
                raise ConfigError(
                    f"MAMLModel.{name}: expected an {kind.__name__} instance other than a "
                    f"MAMLModel, found {value!r}. In gin, end the reference with (): @Name()"
                )
        if tasks_per_chunk is not None and tasks_per_chunk < 1:
            raise ConfigError(f"tasks_per_chunk: expected 1 or more, found {tasks_per_chunk}")
        super().__init__(preprocessor_cls, **kwargs)
        if self.gradients_fn or base_model.gradients_fn:
            raise ConfigError("MAMLModel computes its own gradients. Leave gradients_fn unset.")
        self.init_from_checkpoint_fn = (
            self.init_from_checkpoint_fn or base_model.init_from_checkpoint_fn
        )
        self.episode_window = self.episode_window or base_model.episode_window
        self.base_model, self.inner_loop = base_model, inner_loop
        self._train_steps = max(1, num_inner_loop_steps)
        self._test_steps = max(1, num_test_inner_loop_steps or self._train_steps)
        self._var_scope, self._use_parallel_for = var_scope, use_parallel_for
        self._keep_best_step, self._is_transductive = keep_best_step, transductive_batch_norm
        self._tasks_per_chunk = tasks_per_chunk

    def _select_inference_output(self, predictions: TensorSpecStruct) -> TensorSpecStruct:
        """Adds `condition_output` and `inference_output`; override it to choose what they are.

        By default they are the base model's `inference_output`, or else its first output.
        """
        outputs = self._learner.survey.output_paths.values()
        names = [path for output in outputs for path in tf.nest.flatten(output) if path]
        name = "inference_output" if "inference_output" in names else names[0]
        predictions.condition_output = predictions.full_condition_output[name]
        predictions.inference_output = predictions.full_inference_output[name]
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
            create = self._preprocessor_cls or MAMLPreprocessorV2
            is_class = isinstance(create, type)
            fits = not is_class or issubclass(create, MAMLPreprocessorV2)  # type: ignore[arg-type]
            made = create(base_preprocessor=self.sample_preprocessor) if fits else None
            if not isinstance(made, MAMLPreprocessorV2):
                raise ConfigError(
                    f"MAMLModel.preprocessor_cls: expected a MAMLPreprocessorV2, found {create!r}. "
                    "Give other preprocessors to the base model."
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
        return self.inner_loop.uses_labels

    @property
    def network(self) -> Any:
        return self.base_model.network

    @property
    def named_layers(self) -> dict[str, Any]:
        return self._learner.model.named_layers

    @property
    def named_variables(self) -> dict[str, Any]:
        return {**self._learner.model.named_variables, **self._learner.variables}

    @property
    def named_trainable_variables(self) -> dict[str, Any]:
        variables = {**self._learner.model.named_trainable_variables, **self._learner.variables}
        return {
            p: variables[p] for p in in_scope(variables, self._var_scope, "MAMLModel.var_scope")
        }

    def create_network(self) -> Learner:
        found = survey(self.base_model, self.inner_loop.uses_labels)
        found.check_can_adapt(self.inner_loop.select(found), self.base_model)
        check_adapts_when_serving(self.base_model, self.inner_loop.uses_labels)
        variables = self.inner_loop.create_variables(found, self._train_steps)
        return Learner(self.base_model, self.inner_loop, found, variables, self._is_transductive)

    def _create_variables(self, params: Params = None) -> None:
        """`create_network` has made them all."""

    @property
    def _learner(self) -> Learner:
        return self._weights.network

    # Adapting and predicting.

    def adapt_fn(self, features: Any, labels: Any = None) -> dict[str, tf.Tensor]:
        if labels is None and self.adapts_with_labels and self.get_label_specification("infer"):
            raise ConfigError("This model adapts from labelled demonstrations; pass their labels")
        steps = self._learner.adapt(_flat(features), _flat(labels), None, "infer", self._test_steps)
        kept = self._kept(steps)[-1]
        return {
            **prefixed(kept.weights, "weights"),
            **prefixed(kept.statistics, "statistics"),
            f"{REPORT_PREFIX}best_step": kept.number,
            f"{REPORT_PREFIX}diverged": has_diverged(steps[-1], kept),
            f"{REPORT_PREFIX}condition_loss": kept.loss,
        }

    def act_fn(self, state: dict[str, tf.Tensor], features: Any) -> Outputs:
        batch = self.base_model._pack(features, None, "infer")
        weights, statistics = under(state, "weights"), under(state, "statistics")
        outputs = self._learner.predict(weights, statistics, batch, "infer", ADAPTED).outputs
        return self.base_model._export_outputs(batch[0], outputs)

    def inference_network_fn(
        self, features: Any, labels: Any, mode: str, config: Any = None, params: Params = None
    ) -> TensorSpecStruct:
        learner = self._learner

        def predict(task: Tensors) -> dict[str, tf.Tensor]:
            steps = learner.adapt(
                under(task, "condition/features"),
                under(task, "condition/labels"),
                task.get(CONDITION_MASK),
                mode,
                self._train_steps if mode == "train" else self._test_steps,
            )
            kept = steps if mode == "train" else self._kept(steps)
            results = task_pass.predict_task(learner, task, kept, mode)
            if mode == "eval":
                results[task_pass.DIVERGED] = has_diverged(steps[-1], kept[-1])
            return results

        results = self._map(predict, self._tasks(features, labels, mode))
        predictions = self._select_inference_output(TensorSpecStruct(results))
        for key in ("condition_output", "inference_output"):
            if key not in (predictions or {}) and not under(predictions or {}, key):
                raise ConfigError(f"_select_inference_output must add {key!r} to the predictions")
        return predictions

    def _kept(self, steps: list[Step]) -> list[Step]:
        return best_so_far(steps, self._keep_best_step)

    # Losses, metrics and summaries.

    def model_train_fn(
        self,
        features: Any,
        labels: Any,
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
        if mode == "train":
            loss *= self.inner_loop.step_loss_weights(self._train_steps)[-1]
        if task_pass.EXTRA_LOSS in inference_outputs:
            loss += tf.cast(tf.reduce_mean(inference_outputs[task_pass.EXTRA_LOSS]), loss.dtype)
        return loss, under(means, "outputs")

    def model_eval_fn(
        self, features: Any, labels: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        def metrics(side: InferenceSide, scored: Forward) -> Outputs:
            return outer_step.task_metrics(self.base_model, side.batch, scored)

        results = self._score(metrics, features, labels, inference_outputs, "eval")
        return {
            **outer_step.sum_metrics(results),
            "diverged": inference_outputs[task_pass.DIVERGED],
        }

    def _score(
        self, report: Any, features: Any, labels: Any, inference_outputs: Outputs, mode: str
    ) -> Outputs:
        """Stacks `report(side, scored)` for the base model's loss on each task's predictions."""
        learner = self._learner

        def score(task: Tensors) -> Outputs:
            side = InferenceSide(learner, task, mode)
            return report(side, side.score(side.unpadded(under(task, "outputs"))))

        outputs = under(inference_outputs, task_pass.ADAPTED_OUTPUT)
        return self._map(score, self._tasks(features, labels, mode) | prefixed(outputs, "outputs"))

    def compute_gradients(self, features: Any, labels: Any) -> Gradients:
        vectorize = self._use_parallel_for
        if vectorize is None:
            is_fixed = _has_fixed_samples(features) and not tf.executing_eagerly()
            vectorize = is_fixed and self.base_model._op_that_avoids_xla() is None
        _log.debug("Tasks are %s.", "vectorised" if vectorize else "looped over")
        tasks = self._tasks(features, labels, "train")
        return outer_step.gradients(self, self.base_model, tasks, vectorize, self._tasks_per_chunk)

    def compute_summaries(self, features: Any, labels: Any) -> dict[str, tf.Tensor]:
        forward = self._forward(features, labels, "train", {"use_summaries": True})
        self.add_summaries(
            features, labels, forward.outputs, forward.loss, forward.train_outputs, "train"
        )
        tasks = self._tasks(features, labels, "train")
        return outer_step.summaries(self._learner, tasks, forward)

    def prefers_xla(self, features: Any) -> tuple[bool, str]:
        if not _has_fixed_samples(features):
            return False, "tasks differ in size, so they are looped over"
        use_xla, reason = self.base_model.prefers_xla(features)
        vectorize = self._use_parallel_for
        if vectorize is None:
            vectorize = self.base_model._op_that_avoids_xla() is None
        return use_xla, f"{reason}; tasks are {'vectorised' if vectorize else 'looped over'}"

    def _map(self, function: Callable[[Tensors], Outputs], tasks: Tensors) -> Outputs:
        return map_tasks(
            function, tasks, bool(self._use_parallel_for) and _has_fixed_samples(tasks)
        )

    def _tasks(self, features: Any, labels: Any, mode: str) -> dict[str, tf.Tensor]:
        """A checked batch as one flat dict."""
        features, labels = self._pack(features, labels, mode)
        return dict(features) | prefixed(labels, task_pass.LABELS)

    def _pack(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        def check(specs: Any, batch: Any, what: str) -> TensorSpecStruct:
            return _flat(validate_and_flatten(specs, batch, True, what=f"MAMLModel's {what}"))

        features = check(self.get_feature_specification(mode), features, "features")
        if labels is not None:
            labels = check(self.get_label_specification(mode), labels, "labels")
        return features, labels

    def _forward(
        self, features: Any, labels: Any, mode: str, params: Params = None, **_: Any
    ) -> Forward:
        forward = Forward(self.inference_network_fn(features, labels, mode, None, params), {}, [])
        if mode == "infer":
            return forward
        result = self.model_train_fn(features, labels, forward.outputs, mode, None, params)
        loss, train_outputs = checked_loss(result, f"{type(self).__name__}.model_train_fn")
        return dataclasses.replace(forward, loss=loss, train_outputs=train_outputs)

    def _regularized(self, forward: Forward) -> tf.Tensor:
        return self.base_model._regularized(forward)


def _flat(structure: Any) -> TensorSpecStruct:
    flat = flatten_spec_structure(structure)
    return TensorSpecStruct((key, tf.convert_to_tensor(value)) for key, value in flat.items())


def _has_fixed_samples(features: Any) -> bool:
    flat = flatten_spec_structure(features)
    is_masked = CONDITION_MASK in flat or INFERENCE_MASK in flat
    return not is_masked and compilation.has_static_numeric_shapes(flat)
