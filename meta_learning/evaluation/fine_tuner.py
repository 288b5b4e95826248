"""Fine-tuning with Adam, on a copy of a model's weights."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tensor2robot.models import AbstractT2RModel
from tensor2robot.models.results import dense_gradients
from tensor2robot.predictors.checks import Arrays
from tensor2robot.specs import TensorSpecStruct, flatten_spec_structure

Tensors = dict[str, tf.Tensor]

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8


class FineTuner:
    """Fine-tunes all of a model, from its present weights. Dropout is off and batch norm frozen.

    Args:
      t2r_model: It does not change.
      batch_size: The most samples in a step.
    """

    def __init__(self, t2r_model: AbstractT2RModel, batch_size: int = 64) -> None:
        self._model, self._batch_size = t2r_model, batch_size

    def fine_tune(
        self, features: Arrays, labels: Arrays, learning_rate: float, num_steps: int
    ) -> Callable[[Arrays], Arrays]:
        """Fits a copy of the weights to some samples, with Adam.

        Args:
          features: In the data's own units, with one row for each sample.
          labels: Likewise.
          learning_rate: Adam's.
          num_steps: How many steps it takes.

        Returns:
          A function from a batch of features to the fine-tuned model's predictions.
        """
        rate, steps = tf.constant(learning_rate, "float32"), tf.constant(num_steps)
        weights = self._descend(features, labels, rate, steps)

        def predict(batch: Arrays) -> Arrays:
            return {key: value.numpy() for key, value in self._predict(weights, batch).items()}

        return predict

    @functools.cached_property
    def _descend(self) -> Any:
        model = self._model

        def descend(
            features: Tensors, labels: Tensors, rate: tf.Tensor, steps: tf.Tensor
        ) -> Tensors:
            batch = model.preprocessor.preprocess(_struct(features), _struct(labels), "eval")
            sides = [dict(flatten_spec_structure(side)) for side in batch]
            size = tf.shape(next(iter(sides[0].values())))[0]
            variables = model.named_trainable_variables

            def step(number: tf.Tensor, weights: Any, means: Any, squares: Any) -> Any:
                order = tf.argsort(tf.random.stateless_uniform([size], [0, number]))
                drawn = tf.nest.map_structure(
                    lambda x: tf.gather(x, order[: self._batch_size]), sides
                )
                with tf.GradientTape() as tape:
                    tape.watch(weights)
                    values = dict(zip(variables, weights, strict=True))
                    packed = model.pure.check(drawn[0], drawn[1], "eval")
                    loss = model.pure.apply(*packed, "eval", weights=values).loss
                gradients = dense_gradients(tape, loss, weights)
                moved = [
                    _adam(*parts, rate, number + 1)
                    for parts in zip(weights, means, squares, gradients, strict=True)
                ]
                return number + 1, *map(list, zip(*moved, strict=True))

            start = list(model.pure.read(variables).values())
            zeros = [tf.zeros_like(weight) for weight in start]
            end = tf.while_loop(
                lambda n, *_: n < steps, step, (tf.constant(0), start, zeros, zeros)
            )
            return dict(zip(variables, end[1], strict=True))

        return tf.function(descend, autograph=False, reduce_retracing=True)

    @functools.cached_property
    def _predict(self) -> Any:
        model = self._model

        def predict(weights: Tensors, features: Tensors) -> Tensors:
            prepared, _ = model.preprocessor.preprocess(_struct(features), None, "infer")
            prepared, _ = model.pure.check(prepared, None, "infer")
            outputs = model.pure.apply(prepared, None, "infer", weights=weights).outputs
            outputs = model.preprocessor.postprocess(model.pure.export_outputs(prepared, outputs))
            return dict(flatten_spec_structure(outputs))

        return tf.function(predict, autograph=False, reduce_retracing=True)


def _struct(tensors: Tensors) -> TensorSpecStruct:
    return TensorSpecStruct(tensors.items())


def _adam(
    weight: tf.Tensor,
    mean: tf.Tensor,
    square: tf.Tensor,
    gradient: tf.Tensor,
    rate: tf.Tensor,
    count: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """One step on tensors, since a Keras optimizer would change the pre-trained variables."""
    rate, count = tf.cast(rate, weight.dtype), tf.cast(count, weight.dtype)
    mean = _BETA_1 * mean + (1 - _BETA_1) * gradient
    square = _BETA_2 * square + (1 - _BETA_2) * tf.square(gradient)
    change = mean / (1 - _BETA_1**count) / (tf.sqrt(square / (1 - _BETA_2**count)) + _EPSILON)
    return weight - rate * change, mean, square
