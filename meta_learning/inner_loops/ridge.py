"""A head solved in closed form."""

import math
from typing import Any

import gin
import keras
import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.condition import Condition
from tensor2robot.meta_learning.inner_loops.base import InnerLoop
from tensor2robot.meta_learning.survey import Survey, in_scope
from tensor2robot.models import Weights
from tensor2robot.specs import flatten_spec_structure

_PENALTY, _SCALE = "ridge/log_regularization", "ridge/log_scale"


@gin.configurable
class RidgeInnerLoop(InnerLoop):
    """Sets the head to W = s (XᵀX + λI)⁻¹ XᵀY, and learns λ and s (R2D2; Bertinetto et al., 2019).

    X is the head's input on the condition samples, with a column of ones for its bias. Y is their
    label, one-hot if it is an integer; it is fitted before any activation that the head has. Every
    sample counts alike, whatever weights the base model's loss gives them, and a second step would
    change nothing.

    Args:
      regularization: λ's starting value.
      scale: s's starting value. About 10 suits logits.
      head: The path of a Dense layer. None: the last one that the model calls.
      label_key: Which label is Y, if there are several. None: all of a `GeneralRegressionModel`'s.

    Raises:
      ConfigError: If `regularization` or `scale` is not positive.
    """

    descends_base_loss = False

    def __init__(
        self,
        regularization: float = 1.0,
        scale: float = 1.0,
        head: str | None = None,
        label_key: str | None = None,
    ) -> None:
        if min(regularization, scale) <= 0:
            raise ConfigError(
                f"Expected a positive regularization and scale, found {regularization} and {scale}"
            )
        self._start = {_PENALTY: math.log(regularization), _SCALE: math.log(scale)}
        self._head, self._label_key = head, label_key

    def head(self, survey: Survey) -> str:
        path = survey.head(self._head)
        if not isinstance(layer := survey.layers[path], keras.layers.Dense):
            raise ConfigError(
                f"head {path!r}: expected a Dense layer, found {type(layer).__name__}"
            )
        if path == survey.last_dense and survey.labels_of_head == []:
            raise ConfigError(
                f"RidgeInnerLoop solves for a layer that outputs the labels, but {path!r} outputs "
                "a decoder's parameters. Leave action_decoder unset, or use ANILInnerLoop."
            )
        return path

    def select(self, survey: Survey) -> list[str]:
        return in_scope(survey.weights, self.head(survey), "The head")

    def create_variables(self, survey: Survey, num_steps: int) -> dict[str, Any]:
        dtype = compat.tf_variable(survey.weights[self.select(survey)[0]]).dtype
        return {
            path: compat.create_variable(keras.initializers.Constant(start), (), dtype)
            for path, start in self._start.items()
        }

    def step(self, condition: Condition, weights: Weights, learned: Weights, index: int) -> Weights:
        condition.run(weights)
        paths = {value.shape.rank: path for path, value in weights.items()}
        kernel, bias = paths[2], paths.get(1)
        (inputs, units), stored = weights[kernel].shape, weights[kernel].dtype
        # Training keeps to a dtype that accelerators have. On a robot, precision matters more.
        dtype = stored if condition.mode == "train" else tf.float64
        x = tf.cast(tf.reshape(condition.head_input, [-1, inputs]), dtype)
        if bias:
            x = tf.concat([x, tf.ones_like(x[:, :1])], -1)
        y = self._targets(condition, units, dtype)
        solution = _solve(x, y, tf.cast(tf.exp(learned[_PENALTY]), dtype))
        solution = tf.cast(solution, stored) * tf.exp(learned[_SCALE])
        return {kernel: solution[:inputs]} | ({bias: solution[inputs]} if bias else {})

    def _targets(self, condition: Condition, units: int, dtype: tf.DType) -> tf.Tensor:
        labels, keys = flatten_spec_structure(condition.labels), condition.survey.labels_of_head
        if keys and len(labels) > 1 and not (self._label_key or self._head):
            rows = [tf.reshape(labels[key], [-1, math.prod(labels[key].shape[1:])]) for key in keys]
            return tf.concat([tf.cast(x, dtype) for x in rows], -1)
        key = self._label_key or (labels.keys()[0] if len(labels) == 1 else None)
        if key is None or key not in labels:
            raise ConfigError(
                f"RidgeInnerLoop.label_key: expected one of {labels.keys()}, found {key!r}"
            )
        y = labels[key]
        if y.dtype.is_integer and units > 1:
            y = tf.one_hot(y, units)
        if math.prod(filter(None, y.shape[1:])) % units:
            raise ConfigError(
                f"The head has {units} outputs, which do not fit label {key!r} of shape "
                f"{y.shape[1:]}. Set RidgeInnerLoop's head or label_key."
            )
        return tf.cast(tf.reshape(y, [-1, units]), dtype)


def _solve(x: tf.Tensor, y: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """Ridge regression, through whichever of XXᵀ and XᵀX is smaller."""

    def solve(gram: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        identity = tf.eye(gram.shape[0] or tf.shape(gram)[0], dtype=gram.dtype)
        return tf.linalg.cholesky_solve(tf.linalg.cholesky(gram + penalty * identity), right)

    samples, inputs = x.shape
    if samples < inputs if samples is not None else inputs > 256:
        return tf.matmul(x, solve(tf.matmul(x, x, transpose_b=True), y), transpose_a=True)
    return solve(tf.matmul(x, x, transpose_a=True), tf.matmul(x, y, transpose_a=True))
