"""An inner step that keeps no activations for the outer gradient, and is taken again for it."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot.meta_learning.condition import Condition
from tensor2robot.models import Weights

TakeStep = Callable[[Condition, Weights, Weights], Weights]


def recomputed(
    step: TakeStep,
    condition: Condition,
    weights: Weights,
    learned: Weights,
    others: Mapping[str, Any],
) -> Weights:
    """Returns `step(condition, weights, learned)`. `others` are the variables that do not adapt.

    `tf.recompute_grad` will not do: it stops every tape, and a step has one of its own.
    """
    again, same_draws = condition.fork(), randomness.saved_scope()
    variables = [compat.tf_variable(variable) for variable in others.values()]
    stepped = tf.nest.map_structure(tf.stop_gradient, step(condition, weights, learned))
    given = [dict(weights), dict(learned)]

    @tf.custom_gradient
    def attached(*_: tf.Tensor) -> Any:
        def backward(*upstream: tf.Tensor) -> list[tf.Tensor | None]:
            with tf.control_dependencies(upstream):  # Or every step would be redone at once.
                inputs = tf.nest.map_structure(tf.identity, given)
            with tf.GradientTape() as tape, same_draws():
                tape.watch(inputs)
                outputs = step(again.fork(), *inputs)
            sources = [*tf.nest.flatten(inputs), *variables]
            return tape.gradient(tf.nest.flatten(outputs), sources, list(upstream))

        return [tf.identity(x) for x in tf.nest.flatten(stepped)], backward

    values = [*tf.nest.flatten(given), *map(tf.convert_to_tensor, variables)]
    return tf.nest.pack_sequence_as(stepped, attached(*values))
