"""Gradient descent on a loss that is itself learned."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import gin
import keras
import tensorflow as tf

from tensor2robot import _keras
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.condition import Condition, Weights
from tensor2robot.meta_learning.inner_loops.gradient_descent import MAMLInnerLoopGradientDescent
from tensor2robot.meta_learning.survey import Survey
from tensor2robot.specs import flatten_spec_structure


@gin.configurable
class LearnedLossInnerLoop(MAMLInnerLoopGradientDescent):
    """Descends the mean of ‖f(outputs, labels)‖², where the outer step trains the small network f.

    f sees every float output and label of a sample. To let it see a model's inner features, return
    them from `inference_network_fn`.

    Args:
      hidden_sizes: The widths of f's layers, with tanh between them.
      use_labels: If True, the base model's loss is added. If False, nothing reads the condition
        labels, so the model adapts from observations alone (Yu et al., 2018).
    """

    descends_base_loss = False

    def __init__(
        self, hidden_sizes: Sequence[int] = (32, 8), use_labels: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not self.use_second_order:
            raise ConfigError("A learned loss trains only through the second order; leave that on")
        self.hidden_sizes = tuple(hidden_sizes)
        self.uses_labels = use_labels

    def create_variables(self, survey: Survey, num_steps: int) -> dict[str, Any]:
        inputs = self._inputs(survey.outputs, survey.labels)
        variables = super().create_variables(survey, num_steps)
        sizes = (inputs.shape[-1], *self.hidden_sizes)
        for number, shape in enumerate(itertools.pairwise(sizes)):
            kernel = _keras.create_variable(keras.initializers.GlorotUniform(), shape, inputs.dtype)
            bias = _keras.create_variable(keras.initializers.Zeros(), shape[1:], inputs.dtype)
            variables |= {f"inner_loss/{number}/kernel": kernel, f"inner_loss/{number}/bias": bias}
        return variables

    def _inputs(self, outputs: Any, labels: Any) -> tf.Tensor:
        seen = {"outputs": outputs, "labels": labels if self.uses_labels else None}
        values = [v for v in flatten_spec_structure(seen).values() if v.dtype.is_floating]
        dtype = tf.float64 if values[0].dtype == tf.float64 else tf.float32
        rows = [tf.reshape(v, [-1, math.prod(v.shape[1:])]) for v in values if v.shape.rank]
        return tf.concat([tf.cast(row, dtype) for row in rows], -1)

    def _loss(self, condition: Condition, weights: Weights, learned: Weights) -> tf.Tensor:
        forward = condition.run(weights, with_loss=self.uses_labels)
        x = self._inputs(forward.outputs, condition.labels)
        for number in range(len(self.hidden_sizes)):
            x = tf.tanh(x) if number else x
            x = x @ learned[f"inner_loss/{number}/kernel"] + learned[f"inner_loss/{number}/bias"]
        loss = tf.reduce_mean(tf.square(x))
        return loss + forward.loss if self.uses_labels else loss
