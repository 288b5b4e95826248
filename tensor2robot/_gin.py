"""Gin registration for code that also runs on a robot, where gin may not be installed."""

from typing import TypeVar

T = TypeVar("T")


def configurable(target: T, module: str | None = None) -> T:
    """`gin.configurable`, or nothing without gin."""
    try:
        import gin
    except ImportError:
        return target
    return gin.configurable(target, module=module)
