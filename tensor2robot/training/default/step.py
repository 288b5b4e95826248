"""One training step, guarded so that nothing that is not finite reaches a variable."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.errors import ConfigError
from tensor2robot.training.default.state import TrainState

# Takes a batch and the step, and returns the loss and whether the step was taken.
StepFn = Callable[[Any, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


def _is_finite(results: Any) -> tf.Tensor:
    # A NaN or an infinity survives any sum, and one test of a sum is cheaper than one for each.
    sums = [tf.cast(tf.reduce_sum(tensor), tf.float32) for tensor in tf.nest.flatten(results)]
    return tf.math.is_finite(tf.add_n(sums))


def _gradients_fn(model: Any, seed: int, jit_compile: bool) -> Callable[..., Any]:
    def gradients(batch: Any, step: tf.Tensor) -> Any:
        with randomness.seed_scope(seed, step):
            return model.compute_gradients(*batch)

    return tf.function(gradients, jit_compile=True, autograph=False) if jit_compile else gradients


def _guarded(is_finite: tf.Tensor, state: TrainState, apply: Callable[[], Any]) -> tf.Tensor:
    def take_step() -> tf.Tensor:
        apply()
        state.step.assign_add(1)
        return tf.constant(True)

    return tf.cond(is_finite, take_step, lambda: tf.constant(False))


def single_step(model: Any, state: TrainState, seed: int, jit_compile: bool = False) -> StepFn:
    """A step on one device. `jit_compile` compiles the gradients alone."""
    compute = _gradients_fn(model, seed, jit_compile)

    def step_fn(batch: Any, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        loss, gradients, updates = results = compute(batch, step)
        return loss, _guarded(
            _is_finite(results), state, lambda: state.apply(gradients, updates, step)
        )

    return step_fn


def distributed_step(
    model: Any, state: TrainState, seed: int, jit_compile: bool, strategy: tf.distribute.Strategy
) -> StepFn:
    """A step in which each replica takes an equal share of the batch, and all apply the mean."""
    compute, replicas = _gradients_fn(model, seed, jit_compile), strategy.num_replicas_in_sync

    def mean_gradients(share: Any, step: tf.Tensor) -> Any:
        results = compute(share, step)
        parts = [part / replicas for part in tf.nest.flatten(results)]
        sums = tf.distribute.get_replica_context().all_reduce("SUM", parts)
        results = tf.nest.pack_sequence_as(results, sums)
        return tuple(results), _is_finite(results)

    def step_fn(batch: Any, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        shares = strategy.experimental_distribute_values_from_function(
            lambda context: _share(batch, context.replica_id_in_sync_group, replicas)
        )
        (loss, gradients, updates), is_finite = strategy.run(mean_gradients, (shares, step))
        loss, is_finite = strategy.experimental_local_results((loss, is_finite))[0]
        return loss, _guarded(
            is_finite, state, lambda: strategy.run(state.apply, (gradients, updates, step))
        )

    return step_fn


def _share(batch: Any, replica: int, replicas: int) -> Any:
    def part(tensor: tf.Tensor | None) -> tf.Tensor | None:
        if tensor is None:
            return None
        size = tensor.shape[0]
        if size is None or size % replicas:
            raise ConfigError(
                f"The batch is shared among {replicas} replicas: expected a fixed batch_size that "
                f"is a multiple of {replicas}, found {size}"
            )
        return tensor[replica * size // replicas : (replica + 1) * size // replicas]

    return tf.nest.map_structure(part, batch)
