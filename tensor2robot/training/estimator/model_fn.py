"""A model as an Estimator's `model_fn`: the training step, its summaries, and the other modes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot.checkpoints.model_state import model_metadata
from tensor2robot.errors import ConfigError
from tensor2robot.export.signatures import servable
from tensor2robot.models import AbstractT2RModel, Gradients, Mean
from tensor2robot.models.optimizers import create_optimization
from tensor2robot.models.results import scalars_of
from tensor2robot.specs import flatten_spec_structure
from tensor2robot.training.estimator.graphs import GraphState, built_in_graph, create_scaffold
from tensor2robot.training.hooks import golden_tensors
from tensor2robot.training.job import require_estimator
from tensor2robot.training.run import SEED, metric_rows, metric_value
from tensor2robot.training.trainer import check_trainable, choose_xla

NOT_FINITE = "The loss or a gradient is not finite, so the step was not taken."
BAD_INPUTS = "Inputs with NaN or infinity:"
# An Estimator keeps the name "loss" for the mean over batches, however many examples each has.
EXACT_LOSS = "average_loss"


class TrainOp(NamedTuple):
    """A step. `number` is the step that it brings the run to."""

    op: tf.Operation
    loss: tf.Tensor
    number: tf.Tensor
    learning_rate: tf.Tensor | None
    state: GraphState


def create_train_op(
    model: AbstractT2RModel, batch: Any, seed: int, jit_compile: bool, shards: int | None
) -> TrainOp:
    """Builds the step. `shards` is the number of TPU cores that take it together, if any do."""
    state = GraphState.of(model)
    trainable = {path: state.variables[path] for path in model.named_trainable_variables}
    check_trainable(model)
    step = tf.identity(state.step)
    optimization = create_optimization(model)
    optimizer = optimization.optimizer
    averaged = trainable if optimization.average_decay is not None else {}
    with tf.init_scope():
        averages = {
            path: tf.Variable(tf.zeros(variable.shape, variable.dtype), trainable=False)
            for path, variable in averaged.items()
        }

    def compute() -> Gradients:
        with randomness.seed_scope(seed, step):
            return model.compute_gradients(*batch)

    if jit_compile:
        compute = tf.function(compute, jit_compile=True, autograph=False)
    results = compute()
    if shards:
        mean = lambda part: tf.compat.v1.tpu.cross_replica_sum(part) / shards  # noqa: E731
        results = tf.nest.map_structure(mean, results)

    # In a function, assignments run in the order in which they are written, and all of them run.
    @tf.function(autograph=False)
    def apply() -> tf.Tensor:
        optimizer.apply_gradients(list(zip(results.gradients, trainable.values(), strict=True)))
        for path, value in results.updates.items():
            state.variables[path].assign(value)
        for path, average in averages.items():
            average.assign(optimization.next_average(average, trainable[path], step))
        return state.step.assign_add(1)

    with tf.control_dependencies([_check_finite(results, batch)]):
        number = apply()
    state = dataclasses.replace(
        state,
        averages=averages,
        slots=_slots(optimizer),
        iterations=getattr(optimizer, "iterations", None),
        metadata={**model_metadata(model), "seed": seed, "trainable": list(trainable)},
    )
    return TrainOp(number.op, results.loss, number, _learning_rate(optimizer, number), state)


def _check_finite(results: Gradients, batch: Any) -> tf.Operation:
    def total(tensor: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(tensor, tf.float32))

    def fail() -> tf.Tensor:
        inputs = [item for part in batch for item in flatten_spec_structure(part or {}).items()]
        names = [
            tf.where(tf.math.is_finite(total(value)), "", f" {key}")
            for key, value in inputs
            if value.dtype.is_floating
        ]
        message = tf.strings.join([f"{NOT_FINITE} {BAD_INPUTS}", *names, "."])
        with tf.control_dependencies([tf.debugging.Assert(False, [message])]):
            return tf.constant(False)

    is_finite = tf.math.is_finite(tf.add_n([total(part) for part in tf.nest.flatten(results)]))
    if compat.is_inside_xla():
        return is_finite.op  # A TPU cannot raise. The Estimator's own check of the loss remains.
    return tf.cond(is_finite, lambda: tf.constant(True), fail).op


def _slots(optimizer: Any) -> dict[str, tf.Variable]:
    slots = compat.optimizer_slots(optimizer)
    # The default engine's optimizers have the same names, and keep their state in another order.
    name = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
    return {f"{name}/{index}": slot for index, slot in enumerate(slots)}


def _learning_rate(optimizer: Any, step: tf.Tensor) -> tf.Tensor | None:
    rate = compat.learning_rate_of(optimizer)
    if rate is None:
        return None
    if callable(rate):
        is_schedule = hasattr(rate, "get_config")
        rate = rate(step) if is_schedule else rate()
    return tf.cast(rate, tf.float32)


class GraphSummaries(NamedTuple):
    """What hooks get as `values`, and the hooks that the graph's own summaries need."""

    values: dict[str, tf.Tensor]
    hooks: list[Any]


class _WriterHook(tf.compat.v1.train.SessionRunHook):
    def __init__(self, writer: Any) -> None:
        self._init, self._close = writer.init(), writer.close()

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self._init)

    def end(self, session: Any) -> None:
        session.run(self._close)


def add_graph_summaries(
    model: AbstractT2RModel, batch: Any, train: TrainOp, seed: int, folder: str, golden: bool
) -> GraphSummaries:
    """Adds the model's summaries, as they are after the step, to the graph's collection."""
    v1, writer = tf.compat.v1, tf.summary.create_file_writer(folder)
    with (
        tf.control_dependencies([train.op]),
        writer.as_default(step=train.number),
        randomness.seed_scope(seed, train.number - 1),
    ):
        if golden:
            with golden_tensors() as tensors:
                values = model.compute_summaries(*batch)
        else:
            values, tensors = model.compute_summaries(*batch), {}
    for name, value in values.items():
        if name != "loss":
            summary = v1.summary.histogram if value.shape.rank else v1.summary.scalar
            summary(name, tf.cast(value, tf.float32))
    if not (writes := v1.summary.all_v2_summary_ops()):
        return GraphSummaries({**values, **tensors}, [])
    # `tf.summary` ops write for themselves. An empty summary has them run when the rest do.
    with tf.control_dependencies(writes):
        v1.add_to_collection(v1.GraphKeys.SUMMARIES, tf.identity(b""))
    return GraphSummaries({**values, **tensors}, [_WriterHook(writer)])


def create_host_call(
    model: AbstractT2RModel, batch: Any, train: TrainOp, seed: int, config: Any, with_outputs: bool
) -> tuple[Any, list[tf.Tensor]]:
    """Has the host write the loss, the learning rate and the scalar train outputs."""
    every, scalars = config.save_summary_steps, {}

    def train_outputs() -> dict[str, tf.Tensor]:
        with randomness.seed_scope(seed, train.number - 1):
            features, labels = model.pure.check(batch[0], batch[1], "train")
            return scalars_of(model.pure.apply(features, labels, "train").train_outputs)

    if with_outputs:
        traced = tf.function(train_outputs, autograph=False).get_concrete_function()
        if like := traced.structured_outputs:
            blanks = {name: tf.zeros([], value.dtype) for name, value in like.items()}
            scalars = tf.cond(tf.equal(train.number % every, 0), lambda: traced(), lambda: blanks)
    scalars["loss"] = train.loss
    if train.learning_rate is not None:
        scalars["learning_rate"] = train.learning_rate

    def write(steps: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
        step = tf.cast(steps[0], tf.int64)  # Each tensor has a row from every core.
        writer = tf.summary.create_file_writer(config.model_dir)
        with writer.as_default(step=step), tf.summary.record_if(tf.equal(step % every, 0)):
            pairs = zip(scalars, values, strict=True)
            return [tf.summary.scalar(name, tf.reduce_mean(value)) for name, value in pairs]

    rows = [tf.cast(train.number, tf.int32), *(tf.cast(v, tf.float32) for v in scalars.values())]
    return write, [tf.reshape(row, [1]) for row in rows]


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
            parts["host_call"] = create_host_call(model, batch, train, seed, config, wanted)
        elif wanted and not tpu:
            self.summary_values, parts["training_hooks"] = add_graph_summaries(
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
    with compat.outside_graph():
        t2r_model.build()
    return ModelFn(t2r_model, jit_compile, warm_start=t2r_model.init_from_checkpoint_fn)
