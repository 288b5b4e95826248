"""What differs between Keras 2 and Keras 3, and every private name of theirs or TensorFlow's."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

KERAS_3 = hasattr(keras, "StatelessScope")

# Attributes where Keras lists, a second time, what a layer holds, or keeps its own counters.
BOOKKEEPING = frozenset(
    [
        "_layers",
        "_trainable_variables",
        "_non_trainable_variables",
        "_trainable_weights",
        "_non_trainable_weights",
        "_self_tracked_trackables",
        "_seed_generators",
        "_metrics",
        "_inbound_nodes",
        "_outbound_nodes",
        "_train_counter",
        "_test_counter",
        "_predict_counter",
        "_steps_per_execution",
        "_self_unconditional_dependency_names",
        "_self_unconditional_checkpoint_dependencies",
    ]
)


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or (KERAS_3 and isinstance(value, keras.Variable))


def tf_variable(variable: Any) -> tf.Variable:
    """Returns the `tf.Variable` that holds a variable's value."""
    return variable if isinstance(variable, tf.Variable) else variable._value


def references(variable: Any) -> set[Any]:
    """What a tape or a graph may list a variable as: itself, or under a strategy its copies."""
    variable = tf_variable(variable)
    unwrapped = getattr(variable, "_variable", variable)  # Keras 2 wraps it for mixed precision.
    return {part.ref() for part in (variable, unwrapped, *getattr(variable, "values", ()))}


def create_variable(initializer: Any, shape: Sequence[int], dtype: tf.DType) -> Any:
    """Returns a trainable variable of the kind that this Keras's layers and optimizers use."""
    if KERAS_3:
        return keras.Variable(initializer, tuple(shape), dtype.name, autocast=False)
    return tf.Variable(lambda: initializer(tuple(shape), dtype), dtype=dtype)


def is_graph_network(layer: Any) -> bool:
    """Whether `layer` is a Sequential or functional model, whose parts are not attributes."""
    if isinstance(layer, keras.Sequential):
        return True
    return (
        isinstance(layer, keras.Function) if KERAS_3 else bool(vars(layer).get("_is_graph_network"))
    )


def own_variables(layer: Any) -> list[Any]:
    """The variables that a layer made itself, whether or not an attribute holds them."""
    kind = "variables" if KERAS_3 else "weights"
    fields = vars(layer)
    return [*fields.get(f"_trainable_{kind}", ()), *fields.get(f"_non_trainable_{kind}", ())]


def weight_penalties(layer: Any) -> list[tf.Tensor]:
    """The losses that the regularisers of a layer's own weights give."""
    if not KERAS_3:
        losses = [loss() for loss in vars(layer).get("_callable_losses", ())]
        return [loss for loss in losses if loss is not None and layer.trainable]
    regularized = [v for v in own_variables(layer) if v.trainable and v.regularizer is not None]
    return [variable.regularizer(tf_variable(variable)) for variable in regularized]


def register_mapping(cls: type) -> None:
    """Lets Keras 3 treat a dict subclass as it treats a dict. Keras 2 does already."""
    if not KERAS_3:
        return
    import optree

    def flatten(mapping: Any) -> Any:
        keys = sorted(mapping)
        return [mapping[key] for key in keys], tuple(keys), keys

    def unflatten(keys: Any, values: Any) -> Any:
        return cls(zip(keys, values, strict=True))

    optree.register_pytree_node(cls, flatten, unflatten, namespace="keras")


@contextlib.contextmanager
def swapped(swaps: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets (owner, attribute, value) triples for a while, unseen by Keras's tracking."""
    absent = object()
    saved = [(vars(owner), name, vars(owner).get(name, absent)) for owner, name, _ in swaps]
    for owner, name, value in swaps:
        vars(owner)[name] = value
    try:
        yield
    finally:
        for fields, name, value in reversed(saved):
            if value is absent:
                fields.pop(name, None)
            else:
                fields[name] = value


def keras_values(pairs: Sequence[tuple[Any, tf.Tensor]]) -> contextlib.AbstractContextManager[Any]:
    """Makes Keras 3 variables read as the given tensors. `tf.Variable`s need `swapped`."""
    pairs = [pair for pair in pairs if not isinstance(pair[0], tf.Variable)]
    return keras.StatelessScope(pairs) if pairs else contextlib.nullcontext()


def as_read_by(owner: Any, variable: tf.Variable, value: tf.Tensor) -> tf.Tensor:
    """Casts a stand-in for `variable` as mixed precision would cast the variable in Keras 2."""
    return tf.cast(value, owner.compute_dtype) if hasattr(variable, "_true_dtype") else value


def without_rebuilding(layer: Any) -> list[tuple[Any, str, Any]]:
    """The swaps that stop a Keras 2 Sequential from tracing its layers for each new batch size."""
    if KERAS_3 or not isinstance(layer, keras.Sequential) or layer._has_explicit_input_shape:
        return []
    if not hasattr(layer, "_nested_inputs"):  # It never traces them, as in an Estimator's graph.
        return []
    return [(layer, "_has_explicit_input_shape", True), (layer, "_graph_initialized", False)]


@contextlib.contextmanager
def keras3_random(next_seed: Callable[[], tf.Tensor]) -> Iterator[None]:
    """Inside, this thread's seed generators, Keras 3's global one too, draw from `next_seed`."""
    if not KERAS_3:
        yield
        return
    generators, thread = keras.random.SeedGenerator, threading.get_ident()
    original = generators.next

    def draw(generator: Any, ordered: bool = True) -> tf.Tensor:
        return next_seed() if threading.get_ident() == thread else original(generator, ordered)

    generators.next = draw
    try:
        yield
    finally:
        generators.next = original


def keras2_random(layer: Any, next_seed: Callable[[], tf.Tensor]) -> list[tuple[Any, str, Any]]:
    """The swaps that make a Keras 2 layer (dropout, noise, a cell) draw from `next_seed`."""
    generator = vars(layer).get("_random_generator")
    if generator is None:
        return []
    return [
        (generator, "_built", True),
        (generator, "_rng_type", generator.RNG_STATELESS),
        (generator, "make_seed_for_stateless_op", next_seed),
    ]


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
