"""Everything that a training step changes."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot.checkpoints.bundle import Contents
from tensor2robot.checkpoints.model_state import assign_values, optimizer_fits, read_values
from tensor2robot.errors import ConfigError
from tensor2robot.models.optimizers import create_optimization
from tensor2robot.training.default.cluster import Cluster
from tensor2robot.training.failures import check_trainable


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
        # Keras clips each replica's gradients and then sums them. Here it must only clip.
        if compat.KERAS_3:
            with compat.swapped([(self._optimizer, "_all_reduce_sum_gradients", list)]):
                self._optimizer.apply_gradients(pairs)
        else:
            self._optimizer.apply_gradients(pairs, skip_gradients_aggregation=True)
        for path, value in updates.items():
            self._on_this_replica(self.variables[path]).assign(value)
        for path, average in self._averages.items():
            average, value = self._on_this_replica(average), self.variables[path]
            average.assign(self._optimization.next_average(average, value, step))

    def _on_this_replica(self, variable: tf.Variable) -> tf.Variable:
        """Replicas hold equal values, so each sets its own copy with no further exchange."""
        if self._strategy is None or isinstance(self._strategy, tf.distribute.TPUStrategy):
            return variable
        return variable._get() if hasattr(variable, "_get") else variable

    def _slots(self) -> dict[str, Any]:
        """The optimizer's state. The rate is left out, so that a resumed run can change it."""
        optimizer = self._optimizer
        settings = (getattr(optimizer, "_learning_rate", None),)
        slots = [v for v in optimizer.variables if not any(v is other for other in settings)]
        return {f"{type(optimizer).__name__}/{index}": slot for index, slot in enumerate(slots)}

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
