"""Going between an Estimator's graphs and eager execution, with one model object in both."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot.errors import ConfigError
from tensor2robot.models import AbstractT2RModel
from tensor2robot.models.weights import parts


@functools.cache
def _scratch_graph() -> tf.Graph:
    return tf.Graph()


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Leaves an Estimator's graph, which may be finalized, for eager execution."""
    with _scratch_graph().as_default(), tf.__internal__.eager_context.eager_mode():
        yield


@contextlib.contextmanager
def built_in_graph(model: AbstractT2RModel) -> Iterator[None]:
    """Inside, the model has variables of the default graph. Afterwards it works eagerly again."""
    # `create_network` may also keep layers in attributes, which building again overwrites.
    held = [
        (owner, name, value)
        for owner in _models_in(model)
        for name, value in vars(owner).items()
        if any(parts(value, name))
    ]
    try:
        with compat.swapped(held):
            _build(model)
            yield
    finally:
        _use_eager_layer_classes()


def _models_in(model: AbstractT2RModel) -> list[AbstractT2RModel]:
    wrapped = [value for value in vars(model).values() if isinstance(value, AbstractT2RModel)]
    return [model, *(found for inner in wrapped for found in _models_in(inner))]


def _build(model: AbstractT2RModel) -> None:
    try:
        model.build()
    except RuntimeError as error:
        if "EagerTensor" not in str(error) and "only supported inside of tf.func" not in str(error):
            raise
        raise ConfigError(
            f"{type(model).__name__} holds a layer, a variable or a tensor that was made outside "
            "create_network. An Estimator builds a new graph for each call: make layers and "
            "variables there, and keep constants as NumPy arrays."
        ) from error


def _use_eager_layer_classes() -> None:
    """Keras 2 gives a layer's class another base when one is made in a graph. This undoes that."""
    from keras.src.engine import base_layer, base_layer_v1, training, training_v1
    from keras.src.utils.version_utils import swap_class

    for new, old in ((base_layer.Layer, base_layer_v1.Layer), (training.Model, training_v1.Model)):
        for cls in old.__subclasses__():
            swap_class(cls, new, old, use_v2=True)


def graph_variable(variable: Any) -> tf.Variable:
    """The plain variable, without mixed precision's wrapper."""
    return variable._variable if hasattr(variable, "_true_dtype") else variable


@contextlib.contextmanager
def without_deprecation_notes() -> Iterator[None]:
    """TensorFlow would say of each of some forty Estimator classes that it is deprecated."""
    from tensorflow.python.util import deprecation

    with deprecation.silence():
        yield
