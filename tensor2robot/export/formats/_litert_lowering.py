"""Spells out, in built-in LiteRT ops, the one op that most losses' gradients need and it lacks.

When the number of samples is unknown, the gradient of even `prediction - label` asks
`BroadcastGradientArgs` which axes were broadcast.
"""

import os
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2


def lower_gradient_ops(folder: str) -> None:
    """Rewrites the SavedModel in `folder`. It still computes the same."""
    path = os.path.join(folder, tf.saved_model.SAVED_MODEL_FILENAME_PB)
    with open(path, "rb") as file:
        model = saved_model_pb2.SavedModel.FromString(file.read())
    library = model.meta_graphs[0].graph_def.library
    nodes = [n for f in library.function for n in f.node_def if n.op == "BroadcastGradientArgs"]
    if not nodes:
        return
    names = {}
    for node in nodes:
        dtype = tf.as_dtype(node.attr["T"].type) if "T" in node.attr else tf.int32
        if dtype not in names:
            library.function.append(_broadcast_axes(dtype))
            names[dtype] = library.function[-1].signature.name
        node.op = names[dtype]
        node.ClearField("attr")
    with open(path, "wb") as file:
        file.write(model.SerializeToString())


def _broadcast_axes(dtype: tf.DType) -> Any:
    """A `FunctionDef` with the inputs and outputs of `BroadcastGradientArgs`."""

    def axes(first: tf.Tensor, second: tf.Tensor) -> list[tf.Tensor]:
        rank = tf.maximum(tf.size(first), tf.size(second))
        shapes = [tf.concat([tf.ones([rank - tf.size(s)], dtype), s], 0) for s in (first, second)]
        return [tf.cast(tf.reshape(tf.where(tf.equal(s, 1)), [-1]), dtype) for s in shapes]

    shape = tf.TensorSpec([None], dtype)
    traced = tf.function(axes, autograph=False).get_concrete_function(shape, shape).function_def
    definition = type(traced).FromString(traced.SerializeToString())
    definition.signature.name = f"broadcast_axes_{dtype.name}"
    for output, name in zip(definition.signature.output_arg, ("r0", "r1"), strict=True):
        definition.ret[name] = definition.ret.pop(output.name)
        output.name = name
    return definition
