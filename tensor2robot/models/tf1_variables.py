"""TF1-style code in a model: `get_variable`, `variable_scope` and `tf.compat.v1.layers`.

Such code asks for its variables by name in every pass. A custom getter answers, so a pass can be
given other weights, as MAML's inner loop needs.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError
from tensor2robot.models.batch_norm import BatchStatistics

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
