"""Gradient descent on a loss that is itself learned."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import gin
import keras
import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.condition import Condition
from tensor2robot.meta_learning.inner_loops.gradient_descent import MAMLInnerLoopGradientDescent
from tensor2robot.meta_learning.survey import Survey
from tensor2robot.models import Weights
from tensor2robot.specs import flatten_spec_structure


@gin.configurable
class LearnedLossInnerLoop(MAMLInnerLoopGradientDescent):
    """Descends the mean of ‖f(outputs, labels)‖², where the outer step trains the small network f.

    f sees every float output and label of a sample, or of a time step in a sequence. To let it see
    a model's inner features, return them from `inference_network_fn`.

    Args:
      hidden_sizes: The widths of f's layers, with tanh between them.
      use_labels: If True, the base model's loss is added. If False, nothing reads the condition
        labels, so the model adapts from observations alone (Yu et al., 2018).
      **kwargs: For `MAMLInnerLoopGradientDescent`.

    Raises:
      ConfigError: If `use_second_order` is off.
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
        widths, dtype = _inputs(survey)
        variables = super().create_variables(survey, num_steps)
        sizes = (sum(widths.values()), *self.hidden_sizes)
        for number, shape in enumerate(itertools.pairwise(sizes)):
            kernel = compat.create_variable(keras.initializers.GlorotUniform(), shape, dtype)
            bias = compat.create_variable(keras.initializers.Zeros(), shape[1:], dtype)
            variables |= {f"inner_loss/{number}/kernel": kernel, f"inner_loss/{number}/bias": bias}
        return variables

    def _loss(self, condition: Condition, weights: Weights, learned: Weights) -> tf.Tensor:
        forward = condition.run(weights, with_loss=self.uses_labels)
        seen = flatten_spec_structure({"outputs": forward.outputs, "labels": condition.labels})
        widths, dtype = _inputs(condition.survey)
        x = tf.concat([tf.cast(tf.reshape(seen[k], [-1, n]), dtype) for k, n in widths.items()], -1)
        for number in range(len(self.hidden_sizes)):
            x = tf.tanh(x) if number else x
            x = x @ learned[f"inner_loss/{number}/kernel"] + learned[f"inner_loss/{number}/bias"]
        loss = tf.reduce_mean(tf.square(x))
        return loss + forward.loss if self.uses_labels else loss


def _inputs(survey: Survey) -> tuple[dict[str, int], tf.DType]:
    """The widths of what f sees of each sample, or of each time step if there are any."""
    floats = {key: spec for key, spec in survey.specs.items() if spec.dtype.is_floating}
    depths = {key: spec.shape.as_list().count(None) for key, spec in floats.items()}
    chosen = {key: floats[key] for key, depth in depths.items() if depth == max(depths.values())}
    is_double = any(spec.dtype == tf.float64 for spec in chosen.values())
    widths = {key: math.prod(filter(None, spec.shape)) for key, spec in chosen.items()}
    return widths, tf.float64 if is_double else tf.float32
