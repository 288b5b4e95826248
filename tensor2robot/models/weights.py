"""A model's layers and variables, by paths that depend on neither Keras's counters nor version.

A path joins the names on the way down from the network:

- in a Sequential or functional model, the name that the layer was given, or else its class and its
  count there: `dense`, `dense_1`;
- elsewhere, the attribute, index or key that holds the layer or variable: `tower/0/kernel`.
"""

import collections
import contextlib
import contextvars
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError
from tensor2robot.models.normalization import BatchStatistics
from tensor2robot.specs.structure import map_with_paths

_open_pass: contextvars.ContextVar[tuple["VariableStore", BatchStatistics] | None]
_open_pass = contextvars.ContextVar("the open pass", default=None)
_step: contextvars.ContextVar[tf.Tensor | None] = contextvars.ContextVar("the step", default=None)
_routed_classes: set[type] = set()


@contextlib.contextmanager
def provide_global_step(step: tf.Tensor) -> Iterator[None]:
    """Inside, `get_or_create_global_step()` gives `step`, as it does in an Estimator's graph."""
    token = _step.set(step)
    try:
        yield
    finally:
        _step.reset(token)


class VariableStore:
    """Makes each variable once, by its scoped name, and hands it to every later pass."""

    def __init__(self) -> None:
        self.variables: dict[str, tf.Variable] = {}
        self.regularizers: dict[str, Callable[[Any], Any]] = {}
        self.momenta: dict[str, float] = {}  # Of the batch-norm layers, by path.
        self._scope_counts: dict[str, int] = {}
        self._scopes_of_inference: dict[str, int] = {}

    @contextlib.contextmanager
    def scope(self, values: Mapping[str, tf.Tensor], statistics: BatchStatistics) -> Iterator[None]:
        """Inside, `get_variable` returns `values[name]` if there is one, else the variable."""

        def getter(getter: Any, name: str, *_: Any, **options: Any) -> Any:
            variable = self._get(name, options)
            return values.get(name, variable)

        _route_layers()
        token = _open_pass.set((self, statistics))
        outer_counts = self._scope_counts
        try:
            with compat.root_variable_scope(getter) as self._scope_counts:
                yield
        finally:
            self._scope_counts = outer_counts
            _open_pass.reset(token)

    def start_loss(self, after_inference: bool) -> None:
        """Gives a loss's layers the same default names, whether or not the network ran first."""
        if after_inference:
            self._scopes_of_inference = dict(self._scope_counts)
        else:
            self._scope_counts.update(self._scopes_of_inference)

    def penalties(self) -> list[tf.Tensor]:
        """The losses that the variables' regularisers give."""
        losses = [penalty(self.variables[name]) for name, penalty in self.regularizers.items()]
        return [loss for loss in losses if loss is not None]

    def _get(self, name: str, options: dict[str, Any]) -> tf.Variable:
        if tf.compat.v1.GraphKeys.GLOBAL_STEP in (options.get("collections") or ()):
            if (step := _step.get()) is not None:
                return step
            # Outside training there is no step, and it must not become a weight.
            with tf.init_scope():
                return tf.Variable(0, dtype=tf.int64, trainable=False)
        if name not in self.variables:
            self._create(name, options)
        variable, shape = self.variables[name], tf.TensorShape(options.get("shape"))
        if not shape.is_compatible_with(variable.shape):
            raise ConfigError(
                f"get_variable({name!r}): expected the shape {variable.shape} that it was made "
                f"with, found {shape}. Give each variable or layer a name of its own."
            )
        return variable

    def _create(self, name: str, options: dict[str, Any]) -> None:
        _route_layers()  # Their package may have loaded during this pass.
        if regularizer := options.get("regularizer"):
            self.regularizers[name] = regularizer
        unset = dict.fromkeys(("regularizer", "reuse", "partitioner", "caching_device"))
        with tf.init_scope():
            options = options | unset | {"use_resource": True}
            self.variables[name] = compat.create_scoped_variable(name, options)


def _route_layers() -> None:
    """Has `tf.compat.v1.layers` keep no state during a pass. At other times they are unchanged.

    They are made anew by each call, so there is no instance to swap attributes on.
    """
    for base, dropout, batch_norm in compat.find_legacy_layers():
        if base not in _routed_classes:
            _routed_classes.add(base)
            _route(base, "add_weight", _add_weight)
            _route(dropout, "call", _dropout)
            _route(batch_norm, "call", _batch_norm)


def _route(cls: type, name: str, in_pass: Callable[..., Any]) -> None:
    original = getattr(cls, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if _open_pass.get() is None:
            return original(*args, **kwargs)
        return in_pass(original, *args, **kwargs)

    setattr(cls, name, tf.autograph.experimental.do_not_convert(method))


def _add_weight(original: Any, layer: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    store, _ = _open_pass.get()  # type: ignore[misc]
    _refuse(layer, "activity_regularizer")
    regularizer = kwargs.pop("regularizer", None)
    weight = original(layer, name, *args, **kwargs)
    if regularizer and (path := f"{layer.scope_name}/{name}") in store.variables:
        store.regularizers[path] = regularizer
    return weight


def _dropout(_: Any, layer: Any, inputs: tf.Tensor, training: Any = False) -> tf.Tensor:
    if not training:
        return inputs
    return tf.nn.experimental.stateless_dropout(
        inputs,
        layer.rate,
        randomness.next_seed(),
        noise_shape=compat.dropout_noise_shape(layer, inputs),
    )


def _batch_norm(
    _: Any, layer: Any, inputs: tf.Tensor, training: Any = False, mask: Any = None
) -> tf.Tensor:
    store, statistics = _open_pass.get()  # type: ignore[misc]
    _refuse(layer, "renorm", "virtual_batch_size", "adjustment")
    store.momenta[layer.scope_name] = layer.momentum
    return statistics.normalize(layer.scope_name, layer, inputs, training, mask)


def _refuse(layer: Any, *options: str) -> None:
    for option in options:
        if getattr(layer, option, None):
            raise ConfigError(
                f"{layer.scope_name}: tf.compat.v1.layers with {option} are not supported; leave "
                "it unset"
            )


def _is_module(value: Any) -> bool:
    return isinstance(value, keras.layers.Layer | tf.Module)


def parts(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The layers and variables in `value`, which may be a nest of lists and dicts."""
    if _is_module(value) or compat.is_variable(value):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from parts(child, _join(path, str(key)))


def _join(*names: str) -> str:
    return "/".join(name for name in names if name)


def _named_layers(network: Any) -> Iterator[tuple[str, Any]]:
    def kind(layer: Any) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(layer).__name__)

    def is_given(layer: Any) -> bool:
        stem = re.sub(r"_\d+$", "", layer.name).replace("_", "")
        return stem not in (type(layer).__name__.lower().replace("_", ""), "model")

    counts: collections.Counter[str] = collections.Counter()
    for layer in network.layers:
        if is_given(layer):
            yield layer.name, layer
        else:
            name = kind(layer).lower().lstrip("_")
            yield f"{name}_{counts[name]}" if counts[name] else name, layer
            counts[name] += 1


class ModelWeights:
    """Finds what a model holds, and lets tensors stand in for its variables."""

    def __init__(self, model: Any, network: Any) -> None:
        self.network = network
        self.tf1 = VariableStore()
        self._model = model
        self.refresh()

    def refresh(self) -> None:
        """Looks again, after a pass that may have built layers."""
        self.layers: dict[str, Any] = {}
        self.variables: dict[str, Any] = {}
        self._owners: dict[str, tuple[Any, ...]] = {}
        self._attributes: list[tuple[Any, str]] = []
        self._seen: set[int] = set()
        if _is_module(self.network):
            self._visit(self.network, "", ())
        else:
            self._attributes.append((self, "network"))
            for path, part in parts(self.network, ""):
                self._visit(part, path or "network", ())
        self._visit_attributes(self._model, "", ())
        for name, variable in self.tf1.variables.items():
            self._visit(variable, name, ())

    def _visit(self, part: Any, path: str, owners: tuple[Any, ...]) -> None:
        if id(part) in self._seen:
            return
        self._seen.add(id(part))
        found = self.layers if _is_module(part) else self.variables
        if path in found:
            raise ConfigError(f"Two parts of the network have the path {path!r}; rename one")
        found[path] = part
        if not _is_module(part):
            self._owners[path] = owners
            return
        owners = (*owners, part)
        if compat.is_graph_network(part):
            for name, layer in _named_layers(part):
                self._visit(layer, _join(path, name), owners)
        else:
            self._visit_attributes(part, path, owners)
        for index, variable in enumerate(compat.own_variables(part)):
            self._visit(variable, _join(path, f"weight_{index}"), owners)

    def _visit_attributes(self, owner: Any, path: str, owners: tuple[Any, ...]) -> None:
        for name, value in list(vars(owner).items()):
            found = [] if name in compat.BOOKKEEPING else list(parts(value, name.lstrip("_")))
            if any(isinstance(part, tf.Variable) for _, part in found):
                self._attributes.append((owner, name))
            for child, part in found:
                self._visit(part, _join(path, child), owners)

    def is_trainable(self, path: str) -> bool:
        """Whether a variable, and every layer above it, is trainable."""
        chain = (self.variables[path], *self._owners[path])
        return all(getattr(link, "trainable", True) for link in chain)

    def penalties(self) -> list[tf.Tensor]:
        """The losses that weight regularisers give."""
        own = [p for layer in self.layers.values() for p in compat.weight_penalties(layer)]
        return own + self.tf1.penalties()

    @contextlib.contextmanager
    def substituted(self, values: Mapping[str, tf.Tensor]) -> Iterator[None]:
        """Inside, layers read `values[path]` in place of each variable. Gradients flow to them."""
        pairs = [(self.variables[path], value) for path, value in values.items()]
        by_id = {id(variable): value for variable, value in pairs}

        def stand_in(owner: Any, name: str) -> tuple[Any, str, Any]:
            def leaf(_: str, held: Any) -> Any:
                replace = isinstance(held, tf.Variable) and id(held) in by_id
                return compat.as_read_by(owner, held, by_id[id(held)]) if replace else held

            return owner, name, map_with_paths(leaf, _untracked(vars(owner)[name]))

        swaps = [stand_in(*attribute) for attribute in self._attributes] if values else []
        with compat.swapped(swaps), compat.keras_values(pairs):
            yield


def _untracked(value: Any) -> Any:
    """Plain lists and dicts in place of the wrappers that Keras and TensorFlow track them with."""
    if isinstance(value, list):
        return [_untracked(child) for child in value]
    if isinstance(value, dict) and not hasattr(value, "to_dict"):
        return {key: _untracked(child) for key, child in value.items()}
    return value
