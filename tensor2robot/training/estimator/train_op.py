"""One training step in a graph."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.checkpoints.model_state import model_metadata
from tensor2robot.models import AbstractT2RModel, Gradients
from tensor2robot.models.optimizers import create_optimization
from tensor2robot.specs import flatten_spec_structure
from tensor2robot.training.estimator.state import GraphState
from tensor2robot.training.failures import check_trainable

NOT_FINITE = "The loss or a gradient is not finite, so the step was not taken."
BAD_INPUTS = "Inputs with NaN or infinity:"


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
    if tf.__internal__.get_enclosing_xla_context() is not None:
        return is_finite.op  # A TPU cannot raise. The Estimator's own check of the loss remains.
    return tf.cond(is_finite, lambda: tf.constant(True), fail).op


def _slots(optimizer: Any) -> dict[str, tf.Variable]:
    """The optimizer's state. The rate is left out, so that a resumed run can change it."""
    rate = getattr(optimizer, "_learning_rate", None)
    slots = [variable for variable in optimizer.variables() if variable is not rate]
    # The default engine's optimizers have the same names, and keep their state in another order.
    name = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
    return {f"{name}/{index}": slot for index, slot in enumerate(slots)}


def _learning_rate(optimizer: Any, step: tf.Tensor) -> tf.Tensor | None:
    rate = getattr(optimizer, "_learning_rate", getattr(optimizer, "learning_rate", None))
    if rate is None:
        return None
    is_schedule = hasattr(rate, "get_config")
    return tf.cast(rate(step) if is_schedule else rate() if callable(rate) else rate, tf.float32)
