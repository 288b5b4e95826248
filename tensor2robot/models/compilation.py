"""Whether a model's step runs faster under XLA."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

# On a CPU, XLA runs these about ten times slower than TensorFlow's own kernels do, or not at all.
_SLOW_UNDER_XLA = ("Conv", "Pool", "While", "PyFunc", "Where", "Unique", "String", "Resize", "Crop")
_LOOP_ON_A_GPU = "CudnnRNN"  # A pass that adapts has a While in its place.


def op_that_avoids_xla(function: Callable[[], Any]) -> str | None:
    """Traces `function` and names an op in it that is better off without XLA on a CPU, if any."""
    return first_op(
        function, lambda op: any(slow in op for slow in (*_SLOW_UNDER_XLA, _LOOP_ON_A_GPU))
    )


def first_op(function: Callable[[], Any], is_wanted: Callable[[str], bool]) -> str | None:
    """Traces `function` and returns the first wanted type of op in it, if any."""
    graph = tf.function(function, autograph=False).get_concrete_function().graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return next((node.op for node in nodes if is_wanted(node.op)), None)


def has_static_numeric_shapes(batch: Any) -> bool:
    """Whether XLA would compile once for batches like this one, given as tensors or specs."""
    leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
    return all(
        leaf.dtype != tf.string and tf.TensorShape(leaf.shape)[1:].is_fully_defined()
        for leaf in leaves
    )


def has_accelerator() -> bool:
    """Whether TensorFlow sees a GPU or a TPU."""
    return any(device.device_type in ("GPU", "TPU") for device in tf.config.get_visible_devices())
