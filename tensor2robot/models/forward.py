"""One pass through a model as a pure function of its weights, its inputs and the seed."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError
from tensor2robot.models import normalization
from tensor2robot.models.normalization import BatchStatistics
from tensor2robot.models.weights import ModelWeights
from tensor2robot.specs.structure import map_with_paths

# Runs in place of a layer's `call`, which it gets as its first argument.
LayerHook = Callable[..., Any]


@dataclasses.dataclass
class Forward:
    """What a pass gave.

    Attributes:
      outputs: From `inference_network_fn`.
      statistics: What batch norm used; see `BatchStatistics.recorded`.
      layer_losses: What layers gave to `add_loss`, such as activity regularisers.
      loss: From `model_train_fn`, if that ran.
      train_outputs: From `model_train_fn`.
    """

    outputs: dict[str, tf.Tensor]
    statistics: dict[str, tf.Tensor]
    layer_losses: list[tf.Tensor]
    loss: Any = None
    train_outputs: Any = None


@contextlib.contextmanager
def pure_layers(
    weights: ModelWeights,
    values: Mapping[str, tf.Tensor],
    statistics: BatchStatistics,
    hooks: Mapping[str, LayerHook],
    trains_on_cpu: bool,
) -> Iterator[list[tf.Tensor]]:
    """Inside, layers read `values` and keep no state. Yields the list that `add_loss` fills."""
    losses: list[tf.Tensor] = []
    swaps: list[tuple[Any, str, Any]] = []
    for path, layer in weights.layers.items():
        if not isinstance(layer, keras.layers.Layer) or not layer.built:
            continue
        swaps += compat.without_rebuilding(layer)
        swaps += compat.keras2_random(layer, randomness.next_seed)
        swaps.append((layer, "add_loss", lambda loss, **_: losses.extend(tf.nest.flatten(loss))))
        call = layer.call
        if isinstance(layer, keras.layers.BatchNormalization):
            _check_batch_norm(path, layer)
            call = functools.partial(statistics.normalize, path, layer)
        elif trains_on_cpu and normalization.is_plain_layer_norm(layer):
            call = functools.partial(normalization.apply_layer_norm, layer, call)
        if path in hooks:
            call = functools.partial(hooks[path], call)
        if isinstance(call, functools.partial):
            swaps.append((layer, "call", tf.autograph.experimental.do_not_convert(call)))
    with (
        compat.swapped(swaps),
        compat.keras3_random(randomness.next_seed),
        weights.substituted(values),
        weights.tf1.scope(values, statistics),
    ):
        yield losses


def _check_batch_norm(path: str, layer: Any) -> None:
    for option in ("renorm", "synchronized", "virtual_batch_size"):
        if getattr(layer, option, None):
            raise ConfigError(f"{path}: batch norm with {option} is not supported; leave it unset")
    if type(layer).call.__module__.partition(".")[0] not in ("keras", "tf_keras"):
        raise ConfigError(
            f"{path}: batch norm is computed as a pure function, so {type(layer).__name__}.call "
            "would never run. Make it a layer that holds a BatchNormalization, not a subclass."
        )


def copy_containers(*structures: Any) -> list[Any]:
    """New containers of the same tensors, so that a method which assigns to them harms no other."""
    return [map_with_paths(lambda _, leaf: leaf, structure) for structure in structures]


def call_with_accepted(function: Callable[..., Any], **arguments: Any) -> Any:
    """Calls an overridable method with those of `arguments` that it declares."""
    parameters = inspect.signature(function).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    return function(**arguments)


def call_network_fn(
    function: Any, required: str, features: Any, mode: str, config: Any, params: Any
) -> dict[str, tf.Tensor]:
    """Calls a model's `a_func` or `q_func`, which must return the key `required`."""
    outputs = call_with_accepted(
        function,
        features=features,
        mode=mode,
        config=config,
        params=params,
        scope=function.__name__,
        reuse=tf.compat.v1.AUTO_REUSE,
    )
    return check_outputs(outputs, function.__qualname__, required)


def check_outputs(outputs: Any, source: str, required: str | None = None) -> dict[str, tf.Tensor]:
    """Returns a method's result as a dict, or says why it is not one."""
    if isinstance(outputs, tuple) and len(outputs) == 2 and isinstance(outputs[0], Mapping):
        outputs = outputs[0]  # TF1's (outputs, update_ops). The pass gathers the updates itself.
    if not isinstance(outputs, Mapping):
        raise ConfigError(f"{source} must return a dict of tensors, found {type(outputs).__name__}")
    if required and required not in outputs:
        raise ConfigError(f"{source} must return the key {required!r}, found {list(outputs)}")
    return outputs.copy() if isinstance(outputs, dict) else dict(outputs)


def widen_outputs(outputs: dict[str, Any], weights: ModelWeights) -> dict[str, Any]:
    """Under mixed precision, losses and exports still get float32."""
    layers = [layer for layer in weights.layers.values() if isinstance(layer, keras.layers.Layer)]
    if all(layer.compute_dtype == layer.variable_dtype for layer in layers):
        return outputs
    halves = (tf.float16, tf.bfloat16)
    return map_with_paths(
        lambda _, x: tf.cast(x, tf.float32) if getattr(x, "dtype", None) in halves else x, outputs
    )


def checked_loss(result: Any, source: str) -> tuple[tf.Tensor, Any]:
    """Splits what `model_train_fn` returned into the loss and the train outputs."""
    loss, rest = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not tf.is_tensor(loss):
        raise ConfigError(
            f"{source} must return a loss or (loss, train_outputs), found {type(loss).__name__}"
        )
    if loss.shape.rank:
        raise ConfigError(
            f"{source} must return a scalar loss, found shape {loss.shape}; use tf.reduce_mean"
        )
    return loss if loss.dtype == tf.float64 else tf.cast(loss, tf.float32), rest
