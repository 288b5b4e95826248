"""A map inside a graph that costs little for each element, and runs its elements side by side."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def map_side_by_side(
    function: Callable[[tf.Tensor], Any], elements: tf.Tensor, threads_per_op: int = 1
) -> Any:
    """Stacks `function`'s results over axis 0. It has no gradient, and XLA cannot compile it.

    Unlike a while loop's, its ops can be kept from splitting their work over cores that other
    elements already fill.
    """
    element = tf.TensorSpec(elements.shape[1:], elements.dtype)
    traced = tf.function(function, autograph=False).get_concrete_function(element)
    traced.add_to_graph()
    stacked = tf.raw_ops.MapDefun(
        arguments=[elements],
        captured_inputs=traced.captured_inputs,
        output_types=[output.dtype for output in traced.outputs],
        output_shapes=[output.shape for output in traced.outputs],
        f=traced,
        max_intra_op_parallelism=threads_per_op,
    )
    return tf.nest.pack_sequence_as(traced.structured_outputs, stacked)
