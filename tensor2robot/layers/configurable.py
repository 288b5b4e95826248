"""The settings of layers: gin for them, checks on them, and copies made from them."""

import functools
import inspect
import numbers
from typing import Any, TypeVar

import gin

from tensor2robot.errors import ConfigError

_Layer = TypeVar("_Layer")


def configurable_layer(cls: type[_Layer]) -> type[_Layer]:
    """`gin.configurable` for a Keras layer, whose signature Keras 3 must still be able to read.

    Its instances remember their arguments, so that a model can make more like them.
    """
    create: Any = cls.__init__

    @functools.wraps(create)
    def remembering(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        kind: type[_Layer] = type(self)
        if kind.__init__ is wrapped.__init__:  # A subclass may take other arguments.
            vars(self)["_create_again"] = functools.partial(kind, *args, **kwargs)

    # Gin reads it too, to tell which arguments a call gives by position.
    signature = vars(remembering)["__signature__"] = inspect.signature(create)
    cls.__init__ = remembering  # type: ignore[method-assign]
    wrapped: Any = gin.configurable(cls)
    wrapped.__init__.__signature__ = signature
    return wrapped


def fresh_copy(layer: Any) -> Any:
    """Returns a new layer with the settings of `layer`, as each graph of an Estimator needs."""
    create = vars(layer).get("_create_again")
    return create() if create else type(layer).from_config(layer.get_config())


def check_sizes(owner: str, least: int = 1, **sizes: Any) -> None:
    """Raises `ConfigError` unless each of `owner`'s arguments is a whole number from `least`."""
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < least:
            raise ConfigError(
                f"{owner}.{name}: expected a whole number of {least} or more, found {size!r}"
            )


def check_rates(owner: str, **rates: Any) -> None:
    """Raises `ConfigError` unless each of `owner`'s arguments is a probability below 1."""
    for name, rate in rates.items():
        if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < 1:
            raise ConfigError(f"{owner}.{name}: expected from 0 to below 1, found {rate!r}")
