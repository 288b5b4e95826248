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
    return _map(traced, elements, threads_per_op)


def call_as_traced(traced: Any, argument: tf.Tensor, threads_per_op: int) -> Any:
    """Calls a concrete function without TensorFlow's rewriting of its graph, where that can be.

    The rewriting swaps in oneDNN's convolutions, which take over twice as long on a few small
    pictures. But on a CPU they alone can take channels first.
    """
    if any(op.node_def.attr["data_format"].s[:2] == b"NC" for op in traced.graph.get_operations()):
        return traced(argument)
    return tf.nest.map_structure(lambda x: x[0], _map(traced, argument[None], threads_per_op))


def _map(traced: Any, elements: tf.Tensor, threads_per_op: int) -> Any:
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
