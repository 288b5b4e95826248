"""Batch norm as a pure function, and layer norm with derivatives that are cheap on a CPU."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import keras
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
        self,
        layers: Collection[str] | None = None,
        given: Mapping[str, tf.Tensor] | None = None,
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
        channels = _Channels(x, axes, mask)

        is_live = layer.trainable and (training if self._layers is None else path in self._layers)
        key = f"{path}/{self._calls[path]}"
        self._calls[path] += 1
        if is_live and self._given is None:
            mean = channels.average(x)
            centered = channels.shift(x, -mean)
            variance = channels.average(centered * centered)
        else:
            # A call that the recording pass did not make has only the averages to go by.
            given = self._given if is_live and self._given else {}
            mean = tf.cast(given.get(f"{key}/mean", layer.moving_mean), x.dtype)
            variance = tf.cast(given.get(f"{key}/variance", layer.moving_variance), x.dtype)
            centered = channels.shift(x, -mean)
        if is_live:
            self.recorded[f"{key}/mean"] = tf.reshape(mean, layer.moving_mean.shape)
            self.recorded[f"{key}/variance"] = tf.reshape(variance, layer.moving_mean.shape)
            variance = self.recorded[f"{key}/variance"]
        gain = tf.math.rsqrt(variance + layer.epsilon)
        y = channels.scale(centered, gain * tf.cast(layer.gamma, x.dtype) if layer.scale else gain)
        y = channels.shift(y, tf.cast(layer.beta, x.dtype)) if layer.center else y
        return tf.cast(y, inputs.dtype)


class _Channels:
    """Per-channel arithmetic for any axes, with or without a Keras mask."""

    def __init__(self, x: tf.Tensor, axes: Sequence[int], mask: Any) -> None:
        self._mask = mask
        self._others = [axis for axis in range(x.shape.rank) if axis not in axes]
        self._shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]

    def average(self, values: tf.Tensor) -> tf.Tensor:
        if self._mask is None:
            return tf.reduce_mean(values, self._others)
        weights = tf.cast(self._mask, values.dtype)[..., None] * tf.ones_like(values)
        count = tf.maximum(tf.reduce_sum(weights, self._others), 1)
        return tf.reduce_sum(values * weights, self._others) / count

    def scale(self, values: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
        return values * tf.reshape(factors, self._shape)

    def shift(self, values: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
        return values + tf.reshape(offsets, self._shape)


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


def is_plain_layer_norm(layer: Any) -> bool:
    """Whether `apply_layer_norm` can do a layer's work."""
    if type(layer) is not keras.layers.LayerNormalization or getattr(layer, "rms_scaling", False):
        return False
    has_both = layer.scale and layer.center and len(layer.gamma.shape) == 1
    return bool(has_both and layer.compute_dtype in ("float32", "float64"))


def apply_layer_norm(layer: Any, call: Any, inputs: tf.Tensor) -> tf.Tensor:
    """Stands in for `call`, a `LayerNormalization`'s own."""
    rank, width = inputs.shape.rank, inputs.shape[-1]
    if [axis % rank for axis in tf.nest.flatten(layer.axis)] != [rank - 1]:
        return call(inputs)

    def mean(rows: tf.Tensor) -> tf.Tensor:  # The derivative of `reduce_mean` divides every entry.
        return tf.reduce_sum(rows, 1, keepdims=True) * (1 / width)

    rows = tf.reshape(inputs, [-1, width])
    centered = rows - mean(rows)
    scaled = centered * tf.math.rsqrt(mean(centered * centered) + layer.epsilon) * layer.gamma
    shape = inputs.shape if inputs.shape.is_fully_defined() else tf.shape(inputs)
    outputs = tf.reshape(tf.nn.bias_add(scaled, layer.beta), shape)
    outputs.set_shape(inputs.shape)
    return outputs
