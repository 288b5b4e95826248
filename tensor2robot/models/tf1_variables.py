"""Variables that TF1-style code makes with `tf.compat.v1.get_variable`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from tensor2robot.models.batch_norm import BatchStatistics


class VariableStore:
    """Makes each variable once, by its scoped name, and hands it to every later pass."""

    def __init__(self) -> None:
        self.variables: dict[str, tf.Variable] = {}

    @contextlib.contextmanager
    def scope(self, values: Mapping[str, tf.Tensor], statistics: BatchStatistics) -> Iterator[None]:
        """Inside, `get_variable` returns `values[name]` if there is one, else the variable."""

        def getter(create: Any, name: str, **kwargs: Any) -> Any:
            if name not in self.variables:
                kwargs.update(reuse=tf.compat.v1.AUTO_REUSE, use_resource=True)
                self.variables[name] = create(name, **kwargs)
            return values.get(name, self.variables[name])

        current = tf.compat.v1.get_variable_scope()
        with tf.compat.v1.variable_scope(current, custom_getter=getter, auxiliary_name_scope=False):
            yield

    def penalties(self) -> list[tf.Tensor]:
        """The losses that the variables' regularisers give."""
        return []

    def momentum(self, path: str) -> float:
        """The decay of a batch-norm layer's moving averages."""
        raise KeyError(path)
