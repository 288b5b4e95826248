"""MAML, and the learners that differ from it only in their rates, scope or outer step."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import gin
import keras
import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.meta_learning.condition import Condition
from tensor2robot.meta_learning.inner_loops.base import InnerLoop
from tensor2robot.meta_learning.survey import Scope, Survey, in_scope
from tensor2robot.models import Weights

RATES = "inner_learning_rates"


@functools.cache
def _announce(paths: tuple[str, ...]) -> None:
    logging.getLogger("tensor2robot").warning(
        "The inner loss does not depend on %s, so adapting leaves them as they are. If that is "
        "meant, leave them out with the inner loop's var_scope.",
        list(paths),
    )


def _rate_path(path: str) -> str:
    return f"{RATES}/{path.replace('/', '_')}_inner_lr"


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

    Raises:
      ConfigError: If `clip_norm` is not positive.
    """

    adjustable_settings = ("use_second_order",)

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

    def select(self, survey: Survey) -> list[str]:
        return in_scope(survey.weights, self.var_scope, "The inner loop's var_scope")

    def create_variables(self, survey: Survey, num_steps: int) -> dict[str, Any]:
        start = keras.initializers.Constant(self.learning_rate)
        rates = {}
        for path in self.select(survey) if self.learn_inner_lr else ():
            weight = compat.tf_variable(survey.weights[path])
            shape = self._rate_shape(weight, num_steps)
            rates[_rate_path(path)] = compat.create_variable(start, shape, weight.dtype)
        return rates

    def step(self, condition: Condition, weights: Weights, learned: Weights, index: int) -> Weights:
        gradients = condition.gradients(lambda part: self._loss(part, weights, learned), weights)
        if left_out := tuple(path for path in weights if path not in gradients):
            _announce(left_out)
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

    Args:
      **kwargs: For `MAMLInnerLoopGradientDescent`.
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
        return rate[min(index, rate.shape[0] - 1)]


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

    def head(self, survey: Survey) -> str:
        return survey.head(self._head)

    def select(self, survey: Survey) -> list[str]:
        return in_scope(super().select(survey), self.head(survey), "The head")


@gin.configurable
class ReptileInnerLoop(MAMLInnerLoopGradientDescent):
    """The outer step moves θ towards the adapted θ′: its gradient is θ − θ′ (Nichol et al., 2018).

    Give it several inner steps; with one it is ordinary joint training. The inference samples give
    the logged loss, and the gradients of variables that do not adapt.

    Args:
      **kwargs: For `MAMLInnerLoopGradientDescent`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.use_second_order = self.learn_inner_lr = False

    def redirect(self, initial: Weights, adapted: Weights) -> tuple[Weights, tf.Tensor]:
        adapted = {path: tf.stop_gradient(value) for path, value in adapted.items()}
        pull = tf.add_n([tf.nn.l2_loss(initial[path] - adapted[path]) for path in adapted])
        return adapted, pull - tf.stop_gradient(pull)  # Zero, with the gradient of the pull.
