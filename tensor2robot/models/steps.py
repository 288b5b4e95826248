"""What a trainer computes on one batch: gradients, metrics and summaries."""

from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot.models.losses import recorded_means
from tensor2robot.models.pure_model import PureModel
from tensor2robot.models.results import (
    Gradients,
    Mean,
    SumOfMeans,
    as_mean,
    chosen_gradients,
    scalars_of,
)
from tensor2robot.models.types import Batch


def gradients(pure: PureModel, features: Batch, labels: Batch) -> Gradients:
    """The training loss, its gradients and the new moving averages."""
    variables = {p: compat.tf_variable(v) for p, v in pure.model.named_trainable_variables.items()}
    batch, choose = pure.check(features, labels, "train"), pure.model.gradients_fn
    tape = tf.GradientTape(persistent=choose is not None)
    with tape, randomness.fold_scope(randomness.replica_index()):
        forward = pure.apply(*batch, "train")
        loss = pure.total_loss(forward)
    pure.warn_of_strays(tape)
    found = chosen_gradients(choose, tape, loss, forward.train_outputs, variables)
    return Gradients(loss, found, pure.moving_average_updates(forward.statistics))


def metrics(pure: PureModel, features: Batch, labels: Batch) -> dict[str, Any]:
    """`loss` and the results of `model_eval_fn`, each as a `Mean`."""
    features, labels = pure.check(features, labels, "eval")
    tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
    with tape, recorded_means(tape) as means:
        forward = pure.apply(features, labels, "eval")
        own = pure.model.model_eval_fn(
            features, labels, forward.outputs, forward.loss, forward.train_outputs, "eval", None, {}
        )
        values = {"loss": pure.total_loss(forward), **(own or {})}
    size = tf.shape(next(x for x in tf.nest.flatten(features) if x is not None))[0]
    return {name: _by_terms(value, size, tape, means) for name, value in values.items()}


def _by_terms(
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


def summaries(pure: PureModel, features: Batch, labels: Batch) -> dict[str, tf.Tensor]:
    """Runs `add_summaries`, and returns the scalar train outputs."""
    batch, params = pure.check(features, labels, "train"), {"use_summaries": True}
    forward = pure.apply(*batch, "train", params)
    pure.model.add_summaries(
        *batch, forward.outputs, forward.loss, forward.train_outputs, "train", None, params
    )
    return scalars_of(forward.train_outputs)
