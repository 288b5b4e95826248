"""The wrapper that turns any model into one that adapts from demonstrations."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, cast

import gin
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.learner import Learner
from tensor2robot.meta_learning.pure_task_model import (
    EXTRA_LOSS,
    LABELS,
    LOSS_WEIGHT,
    METRICS,
    SUMMARIES,
    PureTaskModel,
    flat_tensors,
)
from tensor2robot.meta_learning.samples import Samples, add_prefix
from tensor2robot.meta_learning.structure import OUTER_LOSS, Scope
from tensor2robot.meta_learning.task_map import Tensors, convolve_by_products, has_masks, map_tasks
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
    Mean,
    Outputs,
    TaskState,
    TPUT2RModelWrapper,
    compilation,
    default_create_optimizer_fn,
)
from tensor2robot.models.forward import Forward
from tensor2robot.models.results import Params, as_mean, scalars_of
from tensor2robot.preprocessors import AbstractPreprocessor
from tensor2robot.specs import TensorSpecStruct, flatten_spec_structure
from tensor2robot.specs.keys import ADAPTED_OUTPUT, UNADAPTED_OUTPUT

_log = logging.getLogger(__name__)

# Ops that `tf.vectorized_map` runs one task at a time, or not at all.
_SERIAL_OPS = ("While", "PyFunc", "Where", "Unique", "String", "CudnnRNN")


@gin.configurable
class TaskModel(AdaptiveT2RModel):
    """Trains `base_model` and `learner` so that a task's demonstrations fit them to the task.

    A batch holds N tasks, each with C condition samples to adapt on and I inference samples to be
    judged on. The outer loss is the mean over tasks of the base model's loss on the latter.

    >>> from tensor2robot import GeneralRegressionModel
    >>> from tensor2robot.meta_learning import NearestNeighborLearner
    >>> base = GeneralRegressionModel({"x": {"shape": [1]}}, {"y": {"shape": [1]}}, [])
    >>> model = TaskModel(base, NearestNeighborLearner())
    >>> x, y = tf.constant([[0.0], [1.0]]), tf.constant([[5.0], [7.0]])
    >>> state = model.adapt_fn({"x": x}, {"y": y})
    >>> float(model.act_fn(state, {"x": tf.constant([[0.9]])})["y"][0, 0])
    7.0

    Args:
      base_model: Any model. It also supplies the preprocessing, warm start and episode window, but
        not the optimizer.
      learner: How to adapt, such as `KernelLearner()`.
      preprocessor_cls: A `MAMLPreprocessorV2` class; called with `base_preprocessor=`.
      var_scope: A path prefix, or a list of them. The outer step trains only variables under it.
      use_parallel_for: Whether to vectorise over tasks rather than loop. None: in training, on an
        accelerator, and on a CPU for dense networks with fixed shapes.
      tasks_per_chunk: Bounds memory: training works on at most this many tasks at a time.
      predicted_labels: For each output of the base model that predicts a label, that label. None:
        outputs named like a label, and `inference_output` for the label of its shape.
      with_novelty: Whether an adapted policy also returns `novelty`, if the learner has an
        embedding.
      **kwargs: For `AbstractT2RModel`.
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
        if learner.learning_rate and self.create_optimizer_fn is default_create_optimizer_fn:
            self.create_optimizer_fn = functools.partial(_create_optimizer, learner.learning_rate)
        self.base_model, self.learner = base_model, learner
        self._var_scope, self._use_parallel_for = var_scope, use_parallel_for
        self._tasks_per_chunk, self._predicted_labels = tasks_per_chunk, predicted_labels
        self._with_novelty = with_novelty

    def _select_inference_output(self, predictions: TensorSpecStruct) -> TensorSpecStruct:
        """Adds `inference_output`: by default the base model's, or else its first output."""
        outputs = predictions[ADAPTED_OUTPUT]
        predictions.inference_output = outputs[self.pure.structure.main_output(outputs)]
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
        def losses(queries: Samples, scored: Forward) -> Outputs:
            return {"loss": scored.loss, **add_prefix(scalars_of(scored.train_outputs), "outputs")}

        results = self._score(losses, features, labels, inference_outputs, mode)
        means = {key: tf.reduce_mean(value) for key, value in results.items()}
        loss = means["loss"]
        if LOSS_WEIGHT in inference_outputs:
            loss *= tf.cast(inference_outputs[LOSS_WEIGHT][0], loss.dtype)
        if EXTRA_LOSS in inference_outputs:
            loss += tf.cast(tf.reduce_mean(inference_outputs[EXTRA_LOSS]), loss.dtype)
        return loss, under(means, "outputs")

    def model_eval_fn(
        self, features: Batch, labels: Batch, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        def metrics(queries: Samples, scored: Forward) -> Outputs:
            found = self.base_model.model_eval_fn(*_arguments(queries, scored, "eval", OUTER_LOSS))
            values = {"loss": scored.loss, **(found or {})}  # A map must have some result.
            return {name: tf.stack(as_mean(value, 1)) for name, value in values.items()}

        results = self._score(metrics, features, labels, inference_outputs, "eval")
        del results["loss"]  # It has its own path.
        means = {name: Mean(*tf.unstack(tf.reduce_sum(x, 0))) for name, x in results.items()}
        return {**means, **under(inference_outputs, METRICS)}

    def _score(
        self, report: Any, features: Batch, labels: Batch, inference_outputs: Outputs, mode: str
    ) -> Outputs:
        """Stacks `report(queries, scored)` for the base model's loss on each task's predictions."""
        pure = self.pure

        def score(task: Tensors) -> Outputs:
            queries = pure.take_queries(task, mode)
            return report(queries, queries.score(queries.unpad(under(task, "outputs"))))

        outputs = under(inference_outputs, ADAPTED_OUTPUT)
        return self._map(
            score, self._tasks(features, labels, mode) | add_prefix(outputs, "outputs")
        )

    def compute_gradients(self, features: Batch, labels: Batch) -> Gradients:
        vectorize = self._vectorizes(features, is_traced=not tf.executing_eagerly())
        _log.debug("Tasks are %s.", "vectorised" if vectorize else "looped over")
        tasks = self._tasks(features, labels, "train")
        layers = self.pure.layers.values() if vectorize and compilation.has_accelerator() else ()
        with convolve_by_products(layers):
            return self.pure.compute_gradients(tasks, vectorize, self._tasks_per_chunk)

    def compute_summaries(self, features: Batch, labels: Batch) -> dict[str, tf.Tensor]:
        forward = self.pure.apply(features, labels, "train", {"use_summaries": True})
        self.add_summaries(
            features, labels, forward.outputs, forward.loss, forward.train_outputs, "train"
        )
        # The base model's own summaries are of the first task.
        tasks, adapted = (
            self._tasks(features, labels, "train"),
            under(forward.outputs, ADAPTED_OUTPUT),
        )
        queries = self.pure.take_queries({key: x[0] for key, x in tasks.items()}, "train")
        scored = queries.score(queries.unpad({key: x[0] for key, x in adapted.items()}))
        params = {**OUTER_LOSS, "use_summaries": True}
        self.base_model.add_summaries(*_arguments(queries, scored, "train", params))

        unadapted = under(forward.outputs, UNADAPTED_OUTPUT)
        return {
            **(forward.train_outputs or {}),
            **{name: tf.reduce_mean(x) for name, x in under(forward.outputs, SUMMARIES).items()},
            **{path: tf.convert_to_tensor(v) for path, v in self.pure.learned.items()},
            **{f"delta/{k}": adapted[k] - x for k, x in unadapted.items() if x.dtype.is_floating},
        }

    def prefers_xla(self, features: Batch) -> tuple[bool, str]:
        if not _has_fixed_samples(features):
            use_xla, reason = False, "tasks differ in size"
        else:
            use_xla, reason = self.base_model.prefers_xla(features)
        if use_xla and not (self.learner.prefers_xla or compilation.has_accelerator()):
            use_xla, reason = False, f"{type(self.learner).__name__} is faster without it"
        how = "vectorised" if self._vectorizes(features) else "looped over"
        return use_xla, f"{reason}; tasks are {how}"

    def _vectorizes(self, features: Batch, is_traced: bool = True) -> bool:
        if self._use_parallel_for is not None:
            return self._use_parallel_for
        if not is_traced:
            return False
        base = self.pure.base
        if compilation.has_accelerator():
            serial_op = compilation.first_op(
                lambda: base.apply(*base.example("train"), "train").loss,
                lambda op: any(name in op for name in _SERIAL_OPS),
            )
            return serial_op is None
        # Without XLA to fuse its ops, a loop is faster: one task's tensors stay in the cache.
        suits_xla = _has_fixed_samples(features) and self.learner.prefers_xla
        return suits_xla and base.op_that_avoids_xla() is None

    def _map(self, function: Callable[[Tensors], Outputs], tasks: Tensors) -> Outputs:
        return map_tasks(
            function, tasks, bool(self._use_parallel_for) and _has_fixed_samples(tasks)
        )

    def _tasks(self, features: Batch, labels: Batch, mode: str) -> dict[str, tf.Tensor]:
        """A checked batch as one flat dict."""
        features, labels = self.pure.check(features, labels, mode)
        return dict(features) | add_prefix(labels, LABELS)


def _create_optimizer(learning_rate: float) -> Any:
    if "learning_rate" in gin.get_bindings(default_create_optimizer_fn, resolve_references=False):
        return default_create_optimizer_fn()
    return default_create_optimizer_fn(learning_rate)


def check_instance(where: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise ConfigError(
            f"{where}: expected an instance of {kind.__name__}, found {value!r}. "
            "In gin, end the reference with (): @Name()"
        )


def _has_fixed_samples(features: Batch) -> bool:
    flat = flatten_spec_structure(features)
    return not has_masks(flat) and compilation.has_static_numeric_shapes(flat)


def _arguments(
    queries: Samples, scored: Forward, mode: str, params: Mapping[str, Any]
) -> tuple[Any, ...]:
    """What a model's `model_eval_fn` and `add_summaries` take."""
    results = scored.outputs, scored.loss, scored.train_outputs
    return queries.features, queries.labels, *results, mode, None, dict(params)
