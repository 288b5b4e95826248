"""Losses, each the mean over a batch."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.errors import SpecError

_recording: contextvars.ContextVar[Any] = contextvars.ContextVar("recording", default=None)


@contextlib.contextmanager
def recorded_means(tape: tf.GradientTape | None) -> Iterator[list[tuple[tf.Tensor, tf.Tensor]]]:
    """Yields each `weighted_mean` inside with its count, and has `tape` watch it. None: none."""
    means: list[tuple[tf.Tensor, tf.Tensor]] = []
    token = _recording.set(tape and (tape, tf.compat.v1.get_default_graph(), means))
    try:
        yield means
    finally:
        _recording.reset(token)


def weighted_mean(losses: tf.Tensor, weights: Any = None) -> tf.Tensor:
    """Σ(weight · loss) / the number of non-zero weights, or 0 if there are none.

    `weights` line up with the leading axes of `losses`. An evaluation pools such means over its
    batches, whatever their size.

    >>> float(weighted_mean(tf.constant([1.0, 3.0, 9.0]), [1, 1, 0]))
    2.0
    """
    if weights is None:
        return tf.reduce_mean(losses)
    weights = tf.cast(weights, losses.dtype)
    if weights.shape.rank > losses.shape.rank:  # Such as a reward of shape [B, 1].
        weights = tf.squeeze(weights, list(range(losses.shape.rank, weights.shape.rank)))
    weights = weights[(..., *[None] * (losses.shape.rank - weights.shape.rank))]
    weights *= tf.ones_like(losses)
    count = tf.reduce_sum(tf.cast(tf.not_equal(weights, 0), losses.dtype))
    mean = tf.reduce_sum(weights * losses) / tf.maximum(count, 1)
    if recording := _recording.get():
        tape, graph, means = recording
        if graph is tf.compat.v1.get_default_graph():  # A loop's tensors cannot be used outside it.
            tape.watch(mean)
            means.append((mean, count))
    return mean


def _check_shapes(labels: tf.Tensor, predictions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Refuses the [B] against [B, 1] mistake, which would broadcast into a wrong loss."""
    labels, predictions = tf.convert_to_tensor(labels), tf.convert_to_tensor(predictions)
    if not labels.shape.is_compatible_with(predictions.shape):
        raise SpecError(
            f"Expected predictions of the labels' shape {labels.shape}, found {predictions.shape}"
        )
    dtype = tf.float64 if predictions.dtype == tf.float64 else tf.float32
    return tf.cast(labels, dtype), tf.cast(predictions, dtype)


@gin.configurable
def mean_squared_error(labels: tf.Tensor, predictions: tf.Tensor, weights: Any = None) -> tf.Tensor:
    """Returns the `weighted_mean` of (`predictions` - `labels`)², by `weights`."""
    labels, predictions = _check_shapes(labels, predictions)
    return weighted_mean(tf.square(predictions - labels), weights)


@gin.configurable
def log_loss(
    labels: tf.Tensor, predictions: tf.Tensor, weights: Any = None, epsilon: float = 1e-7
) -> tf.Tensor:
    """The `weighted_mean` of -y log(p + ε) - (1 - y) log(1 - p + ε), for probabilities p."""
    y, p = _check_shapes(labels, predictions)
    losses = -y * tf.math.log(p + epsilon) - (1 - y) * tf.math.log(1 - p + epsilon)
    return weighted_mean(losses, weights)
