"""One training step, and the guards that keep NaN and infinity out of the variables."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.errors import ConfigError
from tensor2robot.training.default.state import TrainState


class Step:
    """The ops of a step, for a loop to trace. `number` is the count of the steps before it."""

    def __init__(
        self, model: Any, state: TrainState, seed: int, strategy: tf.distribute.Strategy | None
    ) -> None:
        self._model, self._state, self._seed, self._strategy = model, state, seed, strategy

    def _gradients(self, batch: Any, number: tf.Tensor) -> Any:
        with randomness.seed_scope(self._seed, number):
            return self._model.compute_gradients(*batch)

    def unguarded(self, batch: Any, number: tf.Tensor) -> tf.Tensor:
        """Takes a step on one device, inside `all_or_nothing`, and returns its loss."""
        loss, gradients, updates = self._gradients(batch, number)
        self._state.apply(gradients, updates, number)
        return loss

    def all_or_nothing(
        self, take_steps: Callable[[], tf.Tensor], count: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Undoes `count` steps if their loss or the weights are not finite: a NaN never heals.

        Returns that loss, and whether the steps were kept.
        """
        state = self._state
        variables = [*state.variables.values(), *state.other_variables]
        before = [variable.read_value() for variable in variables]
        loss = take_steps()
        kept = tf.math.is_finite(loss)
        for variable, old in zip(state.variables.values(), before, strict=False):
            if variable.dtype.is_floating:  # A mask may have held infinities from the start.
                kept &= tf.reduce_all(tf.math.is_finite(variable) | ~tf.math.is_finite(old))
        for variable, old in zip(variables, before, strict=True):
            variable.assign(tf.where(kept, variable, old))
        state.step.assign_add(count * tf.cast(kept, tf.int64))
        return loss, kept

    def guarded(
        self, batch: Any, number: tf.Tensor, jit_compile: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Takes a step if its gradients are finite. `jit_compile` compiles the gradients alone.

        Returns the loss, and whether the step was taken.
        """
        state, strategy, compute = self._state, self._strategy, self._gradients
        if jit_compile:
            compute = tf.function(compute, jit_compile=True, autograph=False)
        if strategy is None:
            loss, gradients, updates = results = compute(batch, number)
            is_finite = _is_finite(results)
        else:
            loss, gradients, updates, is_finite = _over_replicas(strategy, compute, batch, number)

        def take_step() -> tf.Tensor:
            if strategy is None:
                state.apply(gradients, updates, number)
            else:
                strategy.run(state.apply, (gradients, updates, number))
            state.step.assign_add(1)
            return tf.constant(True)

        return loss, tf.cond(is_finite, take_step, lambda: tf.constant(False))


def _is_finite(results: Any) -> tf.Tensor:
    # A NaN or an infinity survives any sum, and one test of a sum is cheaper than one for each.
    sums = [tf.cast(tf.reduce_sum(tensor), tf.float32) for tensor in tf.nest.flatten(results)]
    return tf.math.is_finite(tf.add_n(sums))


def _over_replicas(
    strategy: tf.distribute.Strategy, compute: Callable[..., Any], batch: Any, number: tf.Tensor
) -> tuple[Any, ...]:
    """Each replica takes an equal share of the batch, and all get the mean of their results."""
    replicas = strategy.num_replicas_in_sync

    def mean_results(share: Any, number: tf.Tensor) -> Any:
        results = compute(share, number)
        parts = [part / replicas for part in tf.nest.flatten(results)]
        sums = tf.distribute.get_replica_context().all_reduce("SUM", parts)
        return *tf.nest.pack_sequence_as(results, sums), _is_finite(sums)

    shares = strategy.experimental_distribute_values_from_function(
        lambda context: _share(batch, context.replica_id_in_sync_group, replicas)
    )
    loss, gradients, updates, is_finite = strategy.run(mean_results, (shares, number))
    loss, is_finite = strategy.experimental_local_results((loss, is_finite))[0]
    return loss, gradients, updates, is_finite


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
