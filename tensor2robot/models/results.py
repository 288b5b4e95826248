"""What flows between a model, a learner and a trainer: batches, gradients and metrics."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tensor2robot.errors import ConfigError

# Features or labels, with one row for each sample, in the containers of the model's specs.
Batch: TypeAlias = Any
# What a model's forward function returns, by name.
Outputs: TypeAlias = dict[str, tf.Tensor]
# Values of variables, by their paths, such as `dense_1/kernel`.
Weights: TypeAlias = dict[str, tf.Tensor]
# All that a learner keeps of one task's demonstrations.
TaskState: TypeAlias = dict[str, tf.Tensor]
# Hints that a wrapper or a trainer passes to a model's methods.
Params: TypeAlias = Mapping[str, Any] | None


ByPath = dict[str, tf.Tensor]
# Takes a function from any loss of the pass to its gradients, the whole loss, and the train
# outputs. Returns the gradients to apply.
GradientsFn = Callable[[Callable[[tf.Tensor], ByPath], tf.Tensor, Any], ByPath]


class Gradients(NamedTuple):
    """All that a trainer needs to take one step.

    Attributes:
      loss: The batch's mean loss, with the regularisers'.
      gradients: One dense tensor for each of `trainable_variables`.
      updates: New values for other variables (moving averages), by path.
    """

    loss: tf.Tensor
    gradients: list[tf.Tensor]
    updates: dict[str, tf.Tensor]


class Mean(NamedTuple):
    """A metric whose value is the sum of `total` over batches divided by the sum of `count`."""

    total: tf.Tensor
    count: tf.Tensor


class SumOfMeans(Mean):
    """A `Mean` for one batch. Over several, it is the sum of its `terms`, each pooled apart."""

    terms: list[Mean]

    def __new__(cls, whole: Mean, terms: list[Mean]) -> "SumOfMeans":
        mean = super().__new__(cls, *whole)
        mean.terms = terms
        return mean


def terms_of(mean: Mean) -> list[Mean]:
    """The means to accumulate apart and then add. A later one that counted nothing adds 0."""
    return mean.terms if isinstance(mean, SumOfMeans) else [mean]


def add_losses(loss: tf.Tensor, terms: list[tf.Tensor]) -> tf.Tensor:
    """Adds terms of any float dtype to a loss."""
    return sum((tf.cast(tf.reduce_sum(term), loss.dtype) for term in terms), loss)


def dense_gradients(tape: tf.GradientTape, loss: tf.Tensor, sources: list[Any]) -> list[tf.Tensor]:
    """The loss's gradients, with zeros for a source that it does not depend on."""
    gradients = tape.gradient(loss, sources) if sources else []
    if sources and all(gradient is None for gradient in gradients):
        raise ConfigError("The loss depends on no trainable variable, so nothing would be learned")
    return [
        tf.zeros(source.shape, source.dtype) if gradient is None else tf.convert_to_tensor(gradient)
        for source, gradient in zip(sources, gradients, strict=True)
    ]


def choose_gradients(
    choose: GradientsFn | None,
    tape: tf.GradientTape,
    loss: tf.Tensor,
    train_outputs: Any,
    variables: Mapping[str, Any],
) -> list[tf.Tensor]:
    """The loss's gradients, or those that a model's `gradients_fn` puts in their place."""

    def gradients_of(part: tf.Tensor) -> ByPath:
        found = dense_gradients(tape, part, list(variables.values()))
        return dict(zip(variables, found, strict=True))

    chosen = choose(gradients_of, loss, train_outputs) if choose else gradients_of(loss)
    return [chosen[path] for path in variables]


def as_mean(value: Any, count: Any) -> Any:
    """Turns a mean over `count` examples into a `Mean`. Other pairs are TF1 metrics, and pass."""
    if isinstance(value, Mean):
        return Mean(tf.cast(value.total, tf.float32), tf.cast(value.count, tf.float32))
    if isinstance(value, tuple):
        return value
    count = tf.cast(count, tf.float32)
    return Mean(tf.reduce_mean(tf.cast(value, tf.float32)) * count, count)


def split_by_terms(
    value: Any, size: tf.Tensor, tape: tf.GradientTape, means: list[tuple[tf.Tensor, tf.Tensor]]
) -> Any:
    """A metric in which each weighted mean counts by its own weights, and not by the batch's size.

    The slope of the metric in each mean tells that mean's share of it.
    """
    whole = as_mean(value, size)
    if not (means and tf.is_tensor(value) and value.dtype.is_floating and value.shape.rank == 0):
        return whole
    slopes = tape.gradient(value, [mean for mean, _ in means])
    terms: list[Mean] = []
    for slope, (mean, count) in zip(slopes, means, strict=True):
        if slope is not None:
            share = tf.math.multiply_no_nan(slope, mean)
            terms.append(as_mean(share, count))
            value -= tf.cast(share, value.dtype)
    return SumOfMeans(whole, [as_mean(value, size), *terms]) if terms else whole


def scalars_of(train_outputs: Any) -> dict[str, tf.Tensor]:
    """The train outputs that can be logged as scalars."""
    items = train_outputs.items() if isinstance(train_outputs, Mapping) else ()
    return {key: value for key, value in items if tf.is_tensor(value) and value.shape.rank == 0}
