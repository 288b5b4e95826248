"""A model as an Estimator's `model_fn`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.errors import ConfigError
from tensor2robot.export.signatures import servable
from tensor2robot.models import AbstractT2RModel, Mean
from tensor2robot.specs import flatten_spec_structure
from tensor2robot.training.estimator import summaries
from tensor2robot.training.estimator.graphs import built_in_graph, eagerly
from tensor2robot.training.estimator.state import GraphState, create_scaffold
from tensor2robot.training.estimator.train_op import TrainOp, create_train_op
from tensor2robot.training.evaluator import SEED, metric_rows, metric_value
from tensor2robot.training.failures import choose_xla
from tensor2robot.training.train_eval import require_estimator

# An Estimator keeps the name "loss" for the mean over batches, however many examples each has.
EXACT_LOSS = "average_loss"


@dataclasses.dataclass
class ModelFn:
    """Builds a model's graph for each of an Estimator's modes.

    Attributes:
      jit_compile: As `create_model_fn` takes.
      model_summaries: Whether training has the model's own. None: if the config saves summaries.
      warm_start: Sets the model's eager weights, if there is no checkpoint.
      golden: Whether `summary_values` has the golden tensors too.
      train: The newest training graph's step.
      summary_values: That graph's model summaries, by name.
      uses_xla: Whether that graph's gradients are compiled.
    """

    model: AbstractT2RModel
    jit_compile: bool | None = None
    model_summaries: bool | None = None
    warm_start: Callable[[Any], Any] | None = None
    golden: bool = False
    train: TrainOp | None = None
    summary_values: dict[str, tf.Tensor] | None = None
    uses_xla: bool = False

    def __call__(self, features: Any, labels: Any, mode: str, params: Any, config: Any) -> Any:
        if tf.distribute.has_strategy():
            raise ConfigError(
                "A RunConfig's train_distribute and eval_distribute are not supported. Use "
                'train_eval_model with engine="default" and a strategy.'
            )
        is_tpu_estimator = "use_tpu" in params  # It says so in every mode, True or False.
        with built_in_graph(self.model):
            if mode == "train":
                return self._train_spec((features, labels), params, config, is_tpu_estimator)
            state = GraphState.of(self.model)
            parts = (
                self._evaluation(features, labels) if mode == "eval" else self._serving(features)
            )
            return self._spec(mode, state, config, is_tpu_estimator, **parts)

    def _spec(self, mode: str, state: GraphState, config: Any, tpu: bool, **parts: Any) -> Any:
        scaffold_fn = functools.partial(create_scaffold, self.model, state, config, self.warm_start)
        if tpu:
            return tf.compat.v1.estimator.tpu.TPUEstimatorSpec(
                mode, scaffold_fn=scaffold_fn, **parts
            )
        if "eval_metrics" in parts:
            metric_fn, tensors = parts.pop("eval_metrics")
            parts["eval_metric_ops"] = metric_fn(*tensors)
        return tf.estimator.EstimatorSpec(mode, scaffold=scaffold_fn(), **parts)

    def _train_spec(self, batch: Any, params: Any, config: Any, tpu: bool) -> Any:
        model, seed = self.model, config.tf_random_seed or 0
        if tpu:
            _check_static(batch)
        shards = params["context"].num_replicas if params.get("use_tpu") else None
        self.uses_xla = not shards and choose_xla(self.jit_compile, model, batch[0])
        self.train = train = create_train_op(model, batch, seed, self.uses_xla, shards)
        parts = {"loss": train.loss, "train_op": train.op}
        wanted = self.model_summaries
        wanted = bool(config.save_summary_steps) if wanted is None else wanted
        if tpu and config.save_summary_steps:
            parts["host_call"] = summaries.create_host_call(
                model, batch, train, seed, config, wanted
            )
        elif wanted and not tpu:
            self.summary_values, parts["training_hooks"] = summaries.add_graph_summaries(
                model, batch, train, seed, config.model_dir, self.golden
            )
        return self._spec("train", train.state, config, tpu, **parts)

    def _evaluation(self, features: Any, labels: Any) -> dict[str, Any]:
        with randomness.seed_scope(SEED, _local_variable(tf.int64).assign_add(1) - 1):
            metrics = dict(self.model.compute_metrics(features, labels))
        metrics[EXACT_LOSS] = loss = metrics.pop("loss")
        means = {name: value for name, value in metrics.items() if isinstance(value, Mean)}

        def metric_fn(*rows: tf.Tensor) -> dict[str, Any]:
            return metrics | dict(zip(means, map(_running_mean, rows), strict=True))

        # A TPU's host gets these joined along axis 0, with a row from each core.
        rows = [metric_rows(mean)[None] for mean in means.values()]
        return {"loss": loss.total / loss.count, "eval_metrics": (metric_fn, rows)}

    def _serving(self, features: Any) -> dict[str, Any]:
        with randomness.seed_scope(0):
            outputs = self.model.preprocessor.postprocess(self.model.predict_fn(features))
        return {"predictions": servable(outputs)}


def _local_variable(dtype: tf.DType, shape: tuple[int, ...] = ()) -> tf.Variable:
    with tf.init_scope():
        return tf.compat.v1.Variable(
            tf.zeros(shape, dtype),
            trainable=False,
            collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
            use_resource=True,
        )


def _running_mean(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Operation]:
    sums = _local_variable(tf.float64, tuple(rows.shape[1:]))
    update = sums.assign_add(tf.reduce_sum(tf.cast(rows, tf.float64), 0), read_value=False)
    return tf.cast(metric_value(tf.convert_to_tensor(sums)), tf.float32), update


def _check_static(batch: Any) -> None:
    for part in batch:
        for key, tensor in flatten_spec_structure(part or {}).items():
            if not tensor.shape.is_fully_defined() or tensor.dtype == tf.string:
                raise ConfigError(
                    f"A TPU takes numbers of a fixed shape, but {key!r} is {tensor.dtype.name}"
                    f"{tensor.shape}. Fix its size in the spec, the generator or the preprocessor."
                )


def create_model_fn(t2r_model: AbstractT2RModel, jit_compile: bool = False) -> Callable[..., Any]:
    """Returns a `model_fn` for an `Estimator` or a `TPUEstimator`.

    With no checkpoint in its `model_dir`, the Estimator starts from the model's present weights,
    after the model's warm start. The config's `tf_random_seed` keys dropout.

    Args:
      t2r_model: The model. Training leaves its eager weights as they are; see `restore_model`.
      jit_compile: Whether to compile the loss and its gradients with XLA.
    """
    require_estimator()
    with eagerly():
        t2r_model.build()
    return ModelFn(t2r_model, jit_compile, warm_start=t2r_model.init_from_checkpoint_fn)
