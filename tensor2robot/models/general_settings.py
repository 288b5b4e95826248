"""Checks a `GeneralRegressionModel`'s arguments, as gin or Python gives them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras

from tensor2robot.errors import ConfigError
from tensor2robot.layers import PretrainedEncoder
from tensor2robot.layers.configurable import check_sizes, fresh_copy

NAME = "GeneralRegressionModel"


def widths(argument: str, given: Any) -> list[int]:
    """A list of layers' widths, of which a lone number is one."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    widths = list(given) if is_list else [] if given is None else [given]
    for width in widths:
        check_sizes(NAME, **{argument: width})
    return widths


def check_functions(activation: Any, loss_function: Any) -> None:
    try:
        keras.activations.get(activation)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{NAME}.activation: expected a Keras activation, such as 'relu' or 'tanh'; found "
            f"{activation!r}"
        ) from error
    if not callable(loss_function):
        raise ConfigError(
            f"{NAME}.loss_function: expected a function, found {loss_function!r}. In gin, write "
            "@mean_squared_error"
        )


def factory(argument: str, given: Any) -> Callable[[], keras.layers.Layer] | None:
    """A layer is only a pattern: every model, and every graph of an Estimator, gets a copy."""
    if isinstance(given, keras.layers.Layer):
        if given.weights and not isinstance(given, PretrainedEncoder):
            raise ConfigError(
                f"{NAME}.{argument} has weights already, which the model's copy would lose. Pass "
                "a new layer, or wrap a trained vision model in PretrainedEncoder."
            )
        return functools.partial(fresh_copy, given)
    if given is not None and not callable(given):
        raise ConfigError(
            f"{NAME}.{argument}: expected a layer or a function that makes one, found {given!r}. "
            "In gin, write the likes of @PretrainedEncoder() or @TransformerTrunk()"
        )
    return given
