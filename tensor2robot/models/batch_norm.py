"""Batch norm as a pure function: statistics go in and come out, and no variable is assigned."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf


class BatchStatistics:
    """Chooses the statistics that each batch-norm call of one pass uses, and records them.

    Args:
      layers: The paths of the layers that leave their moving averages aside. None: those that are
        trainable and called with `training=True`, as in Keras.
      given: What those layers use, as another pass recorded it. None: the batch's own statistics.

    Attributes:
      recorded: `<layer>/<call>/mean` and `.../variance` for each call of those layers.
    """

    def __init__(
        self, layers: Collection[str] | None = None, given: Mapping[str, tf.Tensor] | None = None
    ) -> None:
        self._layers = layers
        self._given = given
        self._calls: collections.Counter[str] = collections.Counter()
        self.recorded: dict[str, tf.Tensor] = {}

    def normalize(
        self, path: str, layer: Any, inputs: tf.Tensor, training: Any = None, mask: Any = None
    ) -> tf.Tensor:
        """Does the work of `layer.call`."""
        x = inputs if inputs.dtype == tf.float64 else tf.cast(inputs, tf.float32)
        axes = [axis % x.shape.rank for axis in tf.nest.flatten(layer.axis)]
        shape = [x.shape[axis] if axis in axes else 1 for axis in range(x.shape.rank)]

        def read(value: Any) -> tf.Tensor:
            return tf.reshape(tf.cast(value, x.dtype), shape)

        is_live = layer.trainable and (training if self._layers is None else path in self._layers)
        if not is_live:
            centered, variance = x - read(layer.moving_mean), read(layer.moving_variance)
        else:
            key = f"{path}/{self._calls[path]}"
            self._calls[path] += 1
            if self._given is None:
                average = _average(x, [a for a in range(x.shape.rank) if a not in axes], mask)
                mean = average(x)
                centered = x - mean
                variance = average(centered * centered)
            else:
                # A call that the recording pass did not make has only the averages to go by.
                mean = read(self._given.get(f"{key}/mean", layer.moving_mean))
                variance = read(self._given.get(f"{key}/variance", layer.moving_variance))
                centered = x - mean
            self.recorded[f"{key}/mean"] = tf.reshape(mean, layer.moving_mean.shape)
            self.recorded[f"{key}/variance"] = tf.reshape(variance, layer.moving_mean.shape)
        gain = tf.math.rsqrt(variance + layer.epsilon)
        outputs = centered * (gain * read(layer.gamma) if layer.scale else gain)
        return tf.cast(outputs + read(layer.beta) if layer.center else outputs, inputs.dtype)


def _average(x: tf.Tensor, axes: Sequence[int], mask: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    if mask is None:
        return lambda values: tf.reduce_mean(values, axes, keepdims=True)
    weights = tf.broadcast_to(tf.cast(mask, x.dtype)[..., None], tf.shape(x))
    count = tf.maximum(tf.reduce_sum(weights, axes, keepdims=True), 1)
    return lambda values: tf.reduce_sum(values * weights, axes, keepdims=True) / count


def layer_of(key: str) -> str:
    """The path of the layer that recorded a statistic."""
    return key.rsplit("/", 2)[0]


def moving_average_of(key: str) -> str:
    """The path of the variable that averages a recorded statistic."""
    return f"{layer_of(key)}/moving_{key.rsplit('/', 1)[1]}".lstrip("/")


def moving_average_updates(
    recorded: Mapping[str, tf.Tensor],
    variables: Mapping[str, Any],
    momentum: Callable[[str], float],
) -> dict[str, tf.Tensor]:
    """The new value of each moving average, by its variable's path."""
    updates: dict[str, tf.Tensor] = {}
    for key, value in recorded.items():
        path = moving_average_of(key)
        old = tf.convert_to_tensor(updates.get(path, variables[path]))
        updates[path] = old + (1 - momentum(layer_of(key))) * (tf.cast(value, old.dtype) - old)
    return updates
