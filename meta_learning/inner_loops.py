"""The built-in inner loops: MAML and its variants, a learned loss, and a ridge head."""

import functools
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any

import gin
import keras
import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.meta_learning.distances import precise_matmul, solve_positive_definite
from tensor2robot.meta_learning.inner_loop import Condition, InnerLoop, split_head
from tensor2robot.meta_learning.structure import ModelStructure, Scope, in_scope
from tensor2robot.models import Weights
from tensor2robot.specs import flatten_spec_structure

_log = logging.getLogger(__name__)

_PENALTY, _SCALE = "ridge/log_regularization", "ridge/log_scale"
_WIDEST_SYSTEM = 4096  # Its matrix takes 64 MB.


@functools.cache
def _warn_of_unused(paths: tuple[str, ...]) -> None:
    _log.warning(
        "The inner loss does not depend on %s, so adapting leaves them as they are. If that is "
        "meant, leave them out with the inner loop's var_scope.",
        list(paths),
    )


def _rate_path(path: str) -> str:
    return f"inner_learning_rates/{path.replace('/', '_')}_inner_lr"


@gin.configurable
class MAMLInnerLoopGradientDescent(InnerLoop):
    """θ ← θ − α ∇L(θ) on the condition samples (Finn et al., 2017).

    Args:
      learning_rate: α, or its starting value.
      use_second_order: If False, the outer step treats ∇L as a constant: first-order MAML.
      var_scope: A path prefix, or a list of them. Only variables under it adapt.
      learn_inner_lr: Whether each variable has its own α, which the outer step trains.
      clip_norm: If set, ∇L is scaled down to at most this global norm.
      loss_output: If set, L is the mean of this output of the base model, such as a loss that it
        learns. Nothing then reads the condition labels.
    """

    adjustable_settings = ("use_second_order",)
    takes_tensor_index = True

    def __init__(
        self,
        learning_rate: float = 0.001,
        use_second_order: bool = True,
        var_scope: Scope = None,
        learn_inner_lr: bool = False,
        clip_norm: float | None = None,
        loss_output: str | None = None,
    ) -> None:
        if clip_norm is not None and clip_norm <= 0:
            raise ConfigError(f"clip_norm: expected None or a positive number, found {clip_norm}")
        self.learning_rate = learning_rate
        self.use_second_order = use_second_order
        self.var_scope = var_scope
        self.learn_inner_lr = learn_inner_lr
        self.clip_norm = clip_norm
        self.loss_output, self.uses_labels = loss_output, loss_output is None

    def select(self, structure: ModelStructure) -> list[str]:
        return in_scope(structure.weights, self.var_scope, "The inner loop's var_scope")

    def create_variables(self, structure: ModelStructure, num_steps: int) -> dict[str, Any]:
        if not self.learn_inner_lr:
            return {}
        start = keras.initializers.Constant(self.learning_rate)
        rates = {}
        for path in self.select(structure):
            weight = compat.tf_variable(structure.weights[path])
            shape = self._rate_shape(weight, num_steps)
            rates[_rate_path(path)] = compat.create_variable(start, shape, weight.dtype)
        return rates

    def step(self, condition: Condition, weights: Weights, learned: Weights, index: int) -> Weights:
        gradients = condition.gradients(lambda part: self._loss(part, weights, learned), weights)
        if left_out := tuple(path for path in weights if path not in gradients):
            _warn_of_unused(left_out)
        if not self.use_second_order:
            gradients = {path: tf.stop_gradient(g) for path, g in gradients.items()}
        if self.clip_norm is not None and gradients:
            # Unlike `tf.clip_by_global_norm`, this has a derivative where the norm is zero.
            squares = tf.add_n([tf.reduce_sum(g * g) for g in gradients.values()])
            scale = self.clip_norm * tf.math.rsqrt(tf.maximum(squares, self.clip_norm**2))
            gradients = {path: g * scale for path, g in gradients.items()}

        def rate(path: str) -> Any:
            if not self.learn_inner_lr:
                return self.learning_rate
            return self._rate_at(learned[_rate_path(path)], index)

        return weights | {path: weights[path] - rate(path) * g for path, g in gradients.items()}

    def _loss(self, condition: Condition, weights: Weights, learned: Weights) -> tf.Tensor:
        if self.loss_output is None:
            return condition.run(weights).loss
        outputs = condition.run(weights, with_loss=False).outputs
        return tf.reduce_mean(outputs[check_choice("loss_output", self.loss_output, outputs)])

    def _rate_shape(self, weight: tf.Variable, num_steps: int) -> Sequence[int]:
        return ()

    def _rate_at(self, rate: tf.Tensor, index: int) -> tf.Tensor:
        return rate


@gin.configurable
class MetaSGDInnerLoop(MAMLInnerLoopGradientDescent):
    """Learns a rate for every single weight: θ ← θ − α ∘ ∇L(θ) (Li et al., 2017).

    It takes the arguments of `MAMLInnerLoopGradientDescent`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.learn_inner_lr = True

    def _rate_shape(self, weight: tf.Variable, num_steps: int) -> Sequence[int]:
        return weight.shape.as_list()


@gin.configurable
class MAMLPlusPlusInnerLoop(MAMLInnerLoopGradientDescent):
    """Learns a rate for each variable and step, with a loss after each (Antoniou et al., 2019).

    Steps beyond those of training reuse the last step's rates.

    Args:
      step_weights: The weight of each step's loss in the outer loss. None: equal, summing to 1.
      **kwargs: For `MAMLInnerLoopGradientDescent`.
    """

    def __init__(self, step_weights: Sequence[float] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.learn_inner_lr = True
        self.step_weights = step_weights

    def step_loss_weights(self, num_steps: int) -> Sequence[float]:
        if self.step_weights is None:
            return [1 / num_steps] * num_steps
        if len(self.step_weights) != num_steps:
            raise ConfigError(
                f"step_weights: expected one for each of {num_steps} inner steps, "
                f"found {list(self.step_weights)}"
            )
        return self.step_weights

    def _rate_shape(self, weight: tf.Variable, num_steps: int) -> Sequence[int]:
        return (num_steps,)

    def _rate_at(self, rate: tf.Tensor, index: int) -> tf.Tensor:
        return rate[tf.minimum(index, rate.shape[0] - 1)]


@gin.configurable
class ANILInnerLoop(MAMLInnerLoopGradientDescent):
    """Adapts only the head; the body runs once however many steps there are (Raghu et al., 2020).

    Args:
      head: A layer's path. None: the last Dense layer that the model calls.
      **kwargs: For `MAMLInnerLoopGradientDescent`.
    """

    def __init__(self, head: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._head = head

    def head(self, structure: ModelStructure) -> str:
        return structure.head(self._head)

    def select(self, structure: ModelStructure) -> list[str]:
        return in_scope(super().select(structure), self.head(structure), "The head")


@gin.configurable
class ReptileInnerLoop(MAMLInnerLoopGradientDescent):
    """The outer step moves θ towards the adapted θ′: its gradient is θ − θ′ (Nichol et al., 2018).

    Give it several inner steps; with one it is ordinary joint training. The inference samples give
    the logged loss, and the gradients of variables that do not adapt.

    It takes the arguments of `MAMLInnerLoopGradientDescent`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.use_second_order = self.learn_inner_lr = False

    def redirect(self, initial: Weights, adapted: Weights) -> tuple[Weights, tf.Tensor]:
        adapted = {path: tf.stop_gradient(value) for path, value in adapted.items()}
        pull = tf.add_n([tf.nn.l2_loss(initial[path] - adapted[path]) for path in adapted])
        return adapted, pull - tf.stop_gradient(pull)  # Zero, with the gradient of the pull.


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

    def create_variables(self, structure: ModelStructure, num_steps: int) -> dict[str, Any]:
        widths, dtype = _find_loss_inputs(structure)
        variables = super().create_variables(structure, num_steps)
        sizes = (sum(widths.values()), *self.hidden_sizes)
        for number, shape in enumerate(itertools.pairwise(sizes)):
            kernel = compat.create_variable(keras.initializers.GlorotUniform(), shape, dtype)
            bias = compat.create_variable(keras.initializers.Zeros(), shape[1:], dtype)
            variables |= {f"inner_loss/{number}/kernel": kernel, f"inner_loss/{number}/bias": bias}
        return variables

    def _loss(self, condition: Condition, weights: Weights, learned: Weights) -> tf.Tensor:
        forward = condition.run(weights, with_loss=self.uses_labels)
        seen = flatten_spec_structure({"outputs": forward.outputs, "labels": condition.labels})
        widths, dtype = _find_loss_inputs(condition.structure)
        x = tf.concat([tf.cast(tf.reshape(seen[k], [-1, n]), dtype) for k, n in widths.items()], -1)
        for number in range(len(self.hidden_sizes)):
            x = tf.tanh(x) if number else x
            x = x @ learned[f"inner_loss/{number}/kernel"] + learned[f"inner_loss/{number}/bias"]
        loss = tf.reduce_mean(tf.square(x))
        return loss + forward.loss if self.uses_labels else loss


def _find_loss_inputs(structure: ModelStructure) -> tuple[dict[str, int], tf.DType]:
    """The widths of what f sees of each sample, or of each time step if there are any."""
    floats = {key: spec for key, spec in structure.specs.items() if spec.dtype.is_floating}
    depths = {key: spec.shape.as_list().count(None) for key, spec in floats.items()}
    chosen = {key: floats[key] for key, depth in depths.items() if depth == max(depths.values())}
    is_double = any(spec.dtype == tf.float64 for spec in chosen.values())
    widths = {key: math.prod(filter(None, spec.shape)) for key, spec in chosen.items()}
    return widths, tf.float64 if is_double else tf.float32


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

    def head(self, structure: ModelStructure) -> str:
        path = structure.head(self._head)
        layer = structure.layers[path]
        if not isinstance(layer, keras.layers.Dense):
            raise ConfigError(
                f"head {path!r}: expected a Dense layer, found {type(layer).__name__}"
            )
        if path == structure.last_dense and structure.labels_of_head == []:
            raise ConfigError(
                f"RidgeInnerLoop solves for a layer that outputs the labels, but {path!r} outputs "
                "a decoder's parameters. Leave action_decoder unset, or use ANILInnerLoop."
            )
        return path

    def select(self, structure: ModelStructure) -> list[str]:
        return in_scope(structure.weights, self.head(structure), "The head")

    def create_variables(self, structure: ModelStructure, num_steps: int) -> dict[str, Any]:
        dtype = compat.tf_variable(structure.weights[self.select(structure)[0]]).dtype
        return {
            path: compat.create_variable(keras.initializers.Constant(start), (), dtype)
            for path, start in self._start.items()
        }

    def step(self, condition: Condition, weights: Weights, learned: Weights, index: int) -> Weights:
        condition.run(weights)
        stored = next(iter(weights.values())).dtype
        # Training keeps to a dtype that accelerators have. On a robot, precision matters more.
        dtype = stored if condition.mode == "train" else tf.float64
        x, y = self._inputs_and_targets(condition, weights, dtype)
        solution = _regress(x, y, tf.cast(tf.exp(learned[_PENALTY]), dtype))
        return split_head(tf.cast(solution, stored) * tf.exp(learned[_SCALE]), weights)

    def linear_system(
        self, condition: Condition, weights: Weights, learned: Weights
    ) -> tuple[tf.Tensor, tf.Tensor] | None:
        x, y = self._inputs_and_targets(condition, weights, next(iter(weights.values())).dtype)
        if x.shape[1] > _WIDEST_SYSTEM:
            return None
        gram, rhs = (
            _regularize(tf.transpose(x), tf.exp(learned[_PENALTY])),
            precise_matmul(tf.transpose(x), y),
        )
        return gram, rhs * tf.exp(learned[_SCALE])

    def _inputs_and_targets(
        self, condition: Condition, weights: Weights, dtype: tf.DType
    ) -> tuple[tf.Tensor, tf.Tensor]:
        inputs, units = next(w.shape for w in weights.values() if w.shape.rank == 2)
        x = tf.cast(tf.reshape(condition.head_input, [-1, inputs]), dtype)
        if len(weights) > 1:
            x = tf.concat([x, tf.ones_like(x[:, :1])], -1)
        return x, self._targets(condition, units, dtype)

    def _targets(self, condition: Condition, units: int, dtype: tf.DType) -> tf.Tensor:
        labels, keys = flatten_spec_structure(condition.labels), condition.structure.labels_of_head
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


def _regress(x: tf.Tensor, y: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """Ridge regression, through whichever of XXᵀ and XᵀX is smaller."""
    samples, inputs = x.shape
    has_fewer_samples = inputs > 256 if samples is None else samples < inputs
    transposed = tf.transpose(x)
    if has_fewer_samples:
        return precise_matmul(transposed, solve_positive_definite(_regularize(x, penalty), y))
    return solve_positive_definite(_regularize(transposed, penalty), precise_matmul(transposed, y))


def _regularize(rows: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """The rows' Gram matrix, with `penalty` added to its diagonal."""
    order = tf.range(rows.shape[0] or tf.shape(rows)[0])
    identity = tf.cast(tf.equal(order[:, None], order), rows.dtype)
    return precise_matmul(rows, tf.transpose(rows)) + penalty * identity
