"""What differs between Keras 2 and Keras 3, and every private name of theirs or TensorFlow's.

A new release of either can break what is here, so each function has a test of its own.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework import config as tf_config
from tensorflow.python.ops import variable_scope
from tensorflow.python.util import deprecation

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


# Variables and layers.


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or (KERAS_3 and isinstance(value, keras.Variable))


def tf_variable(variable: Any) -> tf.Variable:
    """Returns the `tf.Variable` that holds a variable's value."""
    return variable if isinstance(variable, tf.Variable) else variable._value


def without_autocast(variable: tf.Variable) -> tf.Variable:
    """The plain variable inside the wrapper of Keras 2's mixed precision, if it has one."""
    return variable._variable if hasattr(variable, "_cast_dtype") else variable


def replica_copy(variable: tf.Variable) -> tf.Variable:
    """This replica's own copy of a variable that a strategy mirrors."""
    return variable._get() if hasattr(variable, "_get") else variable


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


# Swaps, which last for one pass.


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
    return tf.cast(value, owner.compute_dtype) if hasattr(variable, "_cast_dtype") else value


def without_rebuilding(layer: Any) -> list[tuple[Any, str, Any]]:
    """The swaps that stop a Keras 2 Sequential from tracing its layers for each new batch size."""
    if KERAS_3 or not isinstance(layer, keras.Sequential) or layer._has_explicit_input_shape:
        return []
    if not hasattr(layer, "_nested_inputs"):  # It never traces them, as in an Estimator's graph.
        return []
    return [(layer, "_has_explicit_input_shape", True), (layer, "_graph_initialized", False)]


def portable_swaps(
    layers: Iterable[Any], is_inference: bool, adapts: bool, has_accelerator: bool
) -> list[tuple[Any, str, Any]]:
    """The swaps that keep a traced graph free of what only the training machine can run.

    A robot has neither cuDNN nor bfloat16 kernels, and cuDNN's ops have no second derivative.
    """
    settings: dict[str, Any] = {}
    if is_inference or adapts:
        settings["use_cudnn"] = False
    # Keras 2's other path draws other dropout masks, so training takes it only where it must.
    if is_inference or (adapts and has_accelerator):
        settings["_could_use_gpu_kernel"] = False
    swaps = []
    for layer in layers:
        own = dict(settings)
        is_keras = isinstance(layer, keras.layers.Layer)
        if is_inference and is_keras and layer.compute_dtype != layer.variable_dtype:
            own["_dtype_policy"] = keras.mixed_precision.Policy(layer.variable_dtype)
            own["_compute_dtype_object"] = tf.as_dtype(layer.variable_dtype)
            if isinstance(layer, keras.Sequential):  # Its InputLayer would still round the inputs.
                own |= {"_functional": None, "_layers": list(layer.layers)}
        swaps += [(layer, name, value) for name, value in own.items() if name in vars(layer)]
    return swaps


# Keras 3 has one method for every seed generator, so overlapping passes share one patch of it.
_patch_lock = threading.Lock()
_seed_sources: dict[int, list[Callable[[], tf.Tensor]]] = {}  # By thread, innermost last.
_patch = contextlib.ExitStack()


@contextlib.contextmanager
def keras3_random(next_seed: Callable[[], tf.Tensor]) -> Iterator[None]:
    """Inside, this thread's seed generators, Keras 3's global one too, draw from `next_seed`."""
    if not KERAS_3:
        yield
        return
    thread = threading.get_ident()
    with _patch_lock:
        if not _seed_sources:
            _patch_seed_generators()
        _seed_sources.setdefault(thread, []).append(next_seed)
    try:
        yield
    finally:
        with _patch_lock:
            _seed_sources[thread].pop()
            if not _seed_sources[thread]:
                del _seed_sources[thread]
            if not _seed_sources:
                _patch.close()


def _patch_seed_generators() -> None:
    original = keras.random.SeedGenerator.next

    def draw(generator: Any, ordered: bool = True) -> tf.Tensor:
        sources = _seed_sources.get(threading.get_ident())
        return sources[-1]() if sources else original(generator, ordered)

    keras.random.SeedGenerator.next = draw
    _patch.callback(setattr, keras.random.SeedGenerator, "next", original)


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


# Optimizers.


def learning_rate_of(optimizer: Any) -> Any:
    """An optimizer's rate as it holds it: a number, a variable, a schedule, or None."""
    if hasattr(optimizer, "_learning_rate"):
        return optimizer._learning_rate
    return getattr(optimizer, "learning_rate", None)


def optimizer_slots(optimizer: Any) -> list[Any]:
    """An optimizer's state. The rate is left out, so that a resumed run can change it."""
    variables = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    rate = getattr(optimizer, "_learning_rate", None)
    return [variable for variable in variables if variable is not rate]


def apply_without_summing(optimizer: Any, pairs: list[tuple[tf.Tensor, Any]]) -> None:
    """Keras clips each replica's gradients and then sums them. This has it only clip."""
    if KERAS_3:
        with swapped([(optimizer, "_all_reduce_sum_gradients", list)]):
            optimizer.apply_gradients(pairs)
    else:
        optimizer.apply_gradients(pairs, skip_gradients_aggregation=True)


# Variable scopes and `tf.compat.v1.layers`.


@contextlib.contextmanager
def root_variable_scope(getter: Callable[..., Any]) -> Iterator[dict[str, int]]:
    """Inside, `getter` answers `get_variable`. Yields the counts behind names like `dense_1`."""
    scopes = variable_scope.get_variable_scope_store()
    outer = scopes.current_scope, scopes.variable_scopes_count
    scopes.current_scope = tf.compat.v1.VariableScope(False, custom_getter=getter)
    scopes.variable_scopes_count = {}
    try:
        yield scopes.variable_scopes_count
    finally:
        scopes.current_scope, scopes.variable_scopes_count = outer


def create_scoped_variable(name: str, options: Mapping[str, Any]) -> tf.Variable:
    """`get_variable` in a store of its own, or two models in one graph would meet by name."""
    return variable_scope._VariableStore().get_variable(name, **options)


def find_legacy_layers() -> list[tuple[type, type, type]]:
    """The `Layer`, `Dropout` and `BatchNormalization` of `tf.compat.v1.layers`, once it loads."""
    found = []
    for package in ("keras.src.legacy_tf_layers", "tf_keras.src.legacy_tf_layers"):
        modules = [sys.modules.get(f"{package}.{n}") for n in ("base", "core", "normalization")]
        if all(modules):
            base, core, normalization = map(vars, modules)
            found.append((base["Layer"], core["Dropout"], normalization["BatchNormalization"]))
    return found


def dropout_noise_shape(layer: Any, inputs: tf.Tensor) -> Any:
    """The shape of a Keras 2 dropout layer's mask."""
    return layer._get_noise_shape(inputs)


# Graphs.


def is_inside_xla() -> bool:
    """Whether the ops being traced will be compiled with XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_deterministic() -> bool:
    """Whether `enable_op_determinism` is on."""
    return bool(tf_config.is_op_determinism_enabled())


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` with its Python control flow over tensors turned into graph ops."""
    context = tf.__internal__.autograph.control_status_ctx()
    enabled = type(context)(type(context.status).ENABLED)
    return tf.__internal__.autograph.tf_convert(function, enabled)


def eager_mode() -> contextlib.AbstractContextManager[Any]:
    """Runs ops at once, even while a graph is being built."""
    return tf.__internal__.eager_context.eager_mode()


@functools.cache
def _scratch_graph() -> tf.Graph:
    return tf.Graph()


@contextlib.contextmanager
def outside_graph() -> Iterator[None]:
    """Leaves an Estimator's graph, which may be finalized, for eager execution."""
    with _scratch_graph().as_default(), eager_mode():
        yield


def restore_eager_layer_classes() -> None:
    """Keras 2 gives a layer's class another base when one is made in a graph. This undoes that."""
    from keras.src.engine import base_layer, base_layer_v1, training, training_v1
    from keras.src.utils.version_utils import swap_class

    for new, old in ((base_layer.Layer, base_layer_v1.Layer), (training.Model, training_v1.Model)):
        for cls in old.__subclasses__():
            swap_class(cls, new, old, use_v2=True)


def silence_deprecations() -> contextlib.AbstractContextManager[Any]:
    """TensorFlow would say of each of some forty Estimator classes that it is deprecated."""
    return deprecation.silence()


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


def vectorize_inline() -> contextlib.AbstractContextManager[None]:
    """Inside, `tf.vectorized_map` under XLA makes no function of its own.

    That function's gradient would be compiled anew at every step.
    """
    from tensorflow.python.ops.parallel_for import control_flow_ops

    return swapped([(control_flow_ops, "_is_under_xla_context", bool)])


def named_inputs(concrete: Any) -> dict[str, tf.Tensor]:
    """A concrete function's inputs by their true names. Loading renames `a/b` to `a_b`."""
    return dict(zip(concrete._arg_keywords, concrete.inputs, strict=False))


def call_flat(concrete: Any, inputs: list[tf.Tensor], captured: list[tf.Tensor]) -> Any:
    """Calls a concrete function without matching keywords to parameters."""
    return concrete._call_flat(inputs, captured)


def resources_of(concrete: Any) -> list[Any]:
    """The objects, such as lookup tables, behind the tensors that a concrete function captures."""
    captured = concrete.captured_inputs
    return [
        tensor._parent_trackable() for tensor in captured if hasattr(tensor, "_parent_trackable")
    ]
