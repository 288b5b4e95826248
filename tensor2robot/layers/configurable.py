"""Gin for Keras layers."""

import inspect
from typing import Any, TypeVar

import gin

_Layer = TypeVar("_Layer")


def configurable_layer(cls: type[_Layer]) -> type[_Layer]:
    """`gin.configurable`, keeping the constructor's signature in sight: Keras 3 reads it."""
    signature = inspect.signature(cls.__init__)
    wrapped: Any = gin.configurable(cls)
    wrapped.__init__.__signature__ = signature
    return wrapped
