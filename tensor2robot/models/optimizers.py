"""Optimizers and learning-rate schedules.

A model's `create_optimizer_fn` is any function that returns a Keras optimizer. Those here work on
both engines. Wherever they take a learning rate, it may be a number, a Keras schedule, or a
function of no arguments that returns either. `global_clipnorm` scales the gradients down to at most
that joint norm.
"""

import dataclasses
import inspect
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import gin
import keras
import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError

_Schedule: Any = keras.optimizers.schedules.LearningRateSchedule


class _PiecewiseLinear(_Schedule):
    def __init__(self, boundaries: Sequence[float], values: Sequence[float], name: str) -> None:
        self.boundaries, self.values, self.name = list(boundaries), list(values), name

    def __call__(self, step: Any) -> tf.Tensor:
        boundaries = tf.constant(self.boundaries, tf.float64)
        values = tf.constant(self.values, tf.float64)
        covered = (tf.cast(step, tf.float64) - boundaries[:-1]) / (boundaries[1:] - boundaries[:-1])
        rises = tf.clip_by_value(covered, 0, 1) * (values[1:] - values[:-1])
        return tf.cast(values[0] + tf.reduce_sum(rises), tf.float32, name=self.name)

    def get_config(self) -> dict[str, Any]:
        return {"boundaries": self.boundaries, "values": self.values, "name": self.name}


@gin.configurable
def piecewise_linear(
    boundaries: Sequence[float], values: Sequence[float], name: str | None = None
) -> Any:
    """A schedule through the points (boundaries[i], values[i]), flat before and after them.

    >>> float(piecewise_linear([0, 100], [0.0, 1.0])(25))
    0.25
    """
    if len(boundaries) != len(values) or not len(values):
        raise ConfigError(
            "piecewise_linear: expected as many boundaries as values, and at least one; found "
            f"{len(boundaries)} and {len(values)}"
        )
    if any(left >= right for left, right in itertools.pairwise(boundaries)):
        raise ConfigError(f"piecewise_linear: expected rising boundaries, found {boundaries}")
    return _PiecewiseLinear(boundaries, values, name or "piecewise_linear")


@gin.configurable
def exponential_decay(
    initial_value: float = 1e-4,
    decay_steps: int = 10000,
    decay_rate: float = 0.9,
    staircase: bool = True,
) -> Any:
    """initial_value · decay_rate^(step / decay_steps). `staircase` floors the power."""
    if decay_steps <= 0:
        raise ConfigError(f"decay_steps: expected a positive number, found {decay_steps}")
    schedules = keras.optimizers.schedules
    return schedules.ExponentialDecay(float(initial_value), decay_steps, decay_rate, staircase)


@gin.configurable
def create_constant_learning_rate(initial_learning_rate: float = 1e-4) -> float:
    """Returns `initial_learning_rate`, as a rate that stays as it is."""
    return initial_learning_rate


@gin.configurable
def create_exp_decaying_learning_rate(
    initial_learning_rate: float = 1e-4,
    decay_steps: int = 10000,
    decay_rate: float = 0.9,
    staircase: bool = True,
) -> Any:
    """A learning rate that follows `exponential_decay`."""
    return exponential_decay(initial_learning_rate, decay_steps, decay_rate, staircase)


def _create(kind: str, rate: Any, global_clipnorm: float | None, **options: Any) -> Any:
    if callable(rate) and not isinstance(rate, _Schedule):
        rate = rate()
    if isinstance(rate, numbers.Real) and float(rate) >= 0:
        rate = float(rate)
    elif not isinstance(rate, _Schedule):
        raise ConfigError(f"Expected a learning rate of 0 or more, or a schedule; found {rate!r}")
    if global_clipnorm is not None:
        if global_clipnorm <= 0:
            raise ConfigError(f"global_clipnorm: expected above 0, found {global_clipnorm}")
        options["global_clipnorm"] = global_clipnorm
    in_graph = not compat.KERAS_3 and not tf.compat.v1.executing_eagerly_outside_functions()
    family = keras.optimizers.legacy if in_graph else keras.optimizers
    return getattr(family, kind)(learning_rate=rate, **options)


@gin.configurable
def default_create_optimizer_fn(
    learning_rate: Any = 1e-4, global_clipnorm: float | None = None
) -> Any:
    """Returns an Adam optimizer."""
    return _create("Adam", learning_rate, global_clipnorm, epsilon=1e-8)


@gin.configurable
def create_adam_optimizer(
    learning_rate_fn: Any = create_constant_learning_rate,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    global_clipnorm: float | None = None,
) -> Callable[[], Any]:
    """Returns a `create_optimizer_fn` for Adam."""
    options = {"beta_1": beta1, "beta_2": beta2, "epsilon": epsilon}
    return lambda: _create("Adam", learning_rate_fn, global_clipnorm, **options)


@gin.configurable
def create_gradient_descent_optimizer(
    learning_rate_fn: Any = create_constant_learning_rate, global_clipnorm: float | None = None
) -> Callable[[], Any]:
    """Returns a `create_optimizer_fn` for plain gradient descent."""
    return lambda: _create("SGD", learning_rate_fn, global_clipnorm)


@gin.configurable
def create_momentum_optimizer(
    learning_rate_fn: Any = create_constant_learning_rate,
    momentum: float = 0.9,
    global_clipnorm: float | None = None,
) -> Callable[[], Any]:
    """Returns a `create_optimizer_fn` for gradient descent with momentum."""
    return lambda: _create("SGD", learning_rate_fn, global_clipnorm, momentum=float(momentum))


@dataclasses.dataclass(frozen=True)
class Optimization:
    """An optimizer, and the decay of the weights' moving averages if the run keeps them."""

    optimizer: Any
    average_decay: float | None = None

    def next_average(self, average: Any, value: Any, step: Any) -> tf.Tensor:
        """A moving average after the update of `step`, which counts from 0."""
        step = tf.cast(step, average.dtype)
        decay = tf.minimum(tf.cast(self.average_decay, step.dtype), (1 + step) / (10 + step))
        return average + (1 - decay) * (value - average)


@gin.configurable
def create_moving_average_optimizer(optimizer: Any, average_decay: float = 0.999) -> Optimization:
    """Has the trainer keep moving averages of the weights, for evaluation and export.

    A `create_optimizer_fn` may return this in place of `optimizer`, and `use_avg_model_params`
    calls it. The decay at step t is at most (1 + t) / (10 + t), so that a short run's averages
    forget the initial weights.
    """
    if not 0 <= average_decay < 1:
        raise ConfigError(f"average_decay: expected at least 0 and below 1, found {average_decay}")
    return Optimization(optimizer, average_decay)


def create_optimization(model: Any) -> Optimization:
    """What a model asks its trainer to optimize with."""
    made = model.create_optimizer_fn
    # Twice, since gin's `@create_adam_optimizer` is as natural as `@create_adam_optimizer()`.
    for _ in range(2):
        if callable(made):
            from_tf1 = "use_summaries" in inspect.signature(made).parameters
            made = made(use_summaries=False) if from_tf1 else made()
    optimizer = made.optimizer if isinstance(made, Optimization) else made
    if not hasattr(optimizer, "apply_gradients"):
        raise ConfigError(
            f"create_optimizer_fn must return a Keras optimizer, found {type(optimizer).__name__}"
        )
    if isinstance(made, Optimization):
        return made
    if model.use_avg_model_params:
        return create_moving_average_optimizer(optimizer)
    return Optimization(optimizer)
