"""One training step: what it changes, and the guards that keep NaN out of the variables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot.checkpoints.files import Contents
from tensor2robot.checkpoints.model_state import assign_values, optimizer_fits, read_values
from tensor2robot.errors import ConfigError
from tensor2robot.models.optimizers import create_optimization
from tensor2robot.models.weights import provide_global_step
from tensor2robot.training.devices import Cluster
from tensor2robot.training.trainer import check_trainable


class TrainState:
    """A model's variables, its optimizer, the weights' moving averages, and the step."""

    def __init__(self, model: Any, cluster: Cluster) -> None:
        self.variables = {p: compat.tf_variable(v) for p, v in model.named_variables.items()}
        self._trainable = model.named_trainable_variables
        self._strategy = cluster.strategy
        check_trainable(model)
        self._check_placement(type(model).__name__)
        self.step = tf.Variable(0, dtype=tf.int64, trainable=False)
        with cluster.scope():
            self._optimization = create_optimization(model)
            self._optimizer = self._optimization.optimizer
            if not hasattr(self._optimizer, "build") or hasattr(self._optimizer, "inner_optimizer"):
                raise ConfigError(
                    "create_optimizer_fn: expected a plain optimizer of keras.optimizers, found "
                    f"{type(self._optimizer).__name__}"
                )
            self._optimizer.build(list(self._trainable.values()))
            averaged = self._trainable if self._optimization.average_decay is not None else {}
            self._averages = {
                path: tf.Variable(tf.identity(self.variables[path]), trainable=False)
                for path in averaged
            }

    def _check_placement(self, name: str) -> None:
        if self._strategy is None:
            return
        if not all(map(self._strategy.extended.variable_created_in_scope, self.variables.values())):
            raise ConfigError(
                f"{name} was built outside the strategy, so its variables are on one device. Pass "
                "a model that has not been used yet, and make its layers in create_network."
            )

    @property
    def learning_rate(self) -> float:
        return float(tf.convert_to_tensor(self._optimizer.learning_rate))

    @property
    def other_variables(self) -> list[tf.Variable]:
        """What a step changes besides the model's variables."""
        return [*map(compat.tf_variable, self._slots().values()), *self._averages.values()]

    def apply(
        self, gradients: Sequence[tf.Tensor], updates: Mapping[str, tf.Tensor], step: tf.Tensor
    ) -> None:
        """Takes a step with gradients that are already the mean over all replicas."""
        pairs = list(zip(gradients, self._trainable.values(), strict=True))
        compat.apply_without_summing(self._optimizer, pairs)
        for path, value in updates.items():
            self._on_this_replica(self.variables[path]).assign(value)
        for path, average in self._averages.items():
            average, value = self._on_this_replica(average), self.variables[path]
            average.assign(self._optimization.next_average(average, value, step))

    def _on_this_replica(self, variable: tf.Variable) -> tf.Variable:
        """Replicas hold equal values, so each sets its own copy with no further exchange."""
        if self._strategy is None or isinstance(self._strategy, tf.distribute.TPUStrategy):
            return variable
        return compat.replica_copy(variable)

    def _slots(self) -> dict[str, Any]:
        slots, name = compat.optimizer_slots(self._optimizer), type(self._optimizer).__name__
        return {f"{name}/{index}": slot for index, slot in enumerate(slots)}

    def contents(self, metadata: Mapping[str, Any]) -> Contents:
        """The present state, for a checkpoint."""
        step, values = int(self.step), read_values(self.variables)
        metadata = {**metadata, "trainable": list(self._trainable)}
        return Contents(
            step, values, read_values(self._averages), read_values(self._slots()), metadata
        )

    def resume(self, contents: Contents) -> None:
        """Takes the rest of a checkpoint whose weights the model already has."""
        self.step.assign(contents.step)
        assign_values(self._averages, contents.averages)
        slots = self._slots()
        if optimizer_fits(slots, list(self._trainable), contents):
            assign_values(slots, contents.optimizer)
        else:
            compat.tf_variable(self._optimizer.iterations).assign(contents.step)


class Step:
    """The ops of a step, for a loop to trace. `number` is the count of the steps before it."""

    def __init__(
        self, model: Any, state: TrainState, seed: int, strategy: tf.distribute.Strategy | None
    ) -> None:
        self._model, self._state, self._seed, self._strategy = model, state, seed, strategy

    def _gradients(self, batch: Any, number: tf.Tensor) -> Any:
        with randomness.seed_scope(self._seed, number), provide_global_step(number):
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
