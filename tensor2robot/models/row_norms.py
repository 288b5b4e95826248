"""Normalisation written for training on a CPU: activations as rows, sums and spreads as matmuls.

The derivatives of `reduce_mean` and of broadcasting are slow CPU kernels, and MAML takes them twice
over: stock batch norm costs as much as the convolutions around it. A matmul's derivatives are
matmuls. Accelerators round matmuls' inputs, so they keep the usual form.
"""

from typing import Any

import keras
import tensorflow as tf

_WIDEST = 128  # Centring a row by one matmul pays only while rows are short.


def as_rows(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, x.shape[-1]])


def shaped_like(rows: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    if x.shape.is_fully_defined():
        return tf.reshape(rows, x.shape)
    return tf.ensure_shape(tf.reshape(rows, tf.shape(x)), x.shape)


def _count(rows: tf.Tensor) -> Any:
    return rows.shape[0] or tf.shape(rows)[0]


def column_means(rows: tf.Tensor) -> tf.Tensor:
    """[N, C] to [C]."""
    count = _count(rows)
    return tf.squeeze(tf.fill([1, count], 1 / tf.cast(count, rows.dtype)) @ rows, 0)


def scale_columns(rows: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """[N, C] times [C]."""
    return rows * (tf.ones([_count(rows), 1], rows.dtype) @ tf.expand_dims(factors, 0))


def is_row_layer_norm(layer: Any) -> bool:
    """Whether `layer_norm` can do a layer's work."""
    if type(layer) is not keras.layers.LayerNormalization or getattr(layer, "rms_scaling", False):
        return False
    is_plain = layer.scale and layer.center and layer.compute_dtype in ("float32", "float64")
    return bool(is_plain and len(layer.gamma.shape) == 1 and layer.gamma.shape[0] <= _WIDEST)


def layer_norm(layer: Any, call: Any, inputs: tf.Tensor) -> tf.Tensor:
    """Stands in for `call`, a `LayerNormalization`'s own."""
    rank, width = inputs.shape.rank, inputs.shape[-1]
    if [axis % rank for axis in tf.nest.flatten(layer.axis)] != [rank - 1]:
        return call(inputs)
    average = tf.fill([width, 1], tf.constant(1 / width, inputs.dtype))
    centered = as_rows(inputs) @ (tf.eye(width, dtype=inputs.dtype) - average)
    gain = tf.math.rsqrt((centered * centered) @ average + layer.epsilon)
    scaled = centered * (gain @ tf.expand_dims(layer.gamma, 0))
    return shaped_like(tf.nn.bias_add(scaled, layer.beta), inputs)
