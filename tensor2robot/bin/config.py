"""The flags that name gin files and bindings."""

from tensor2robot.config import add_gin_arguments, parse_gin_config

__all__ = ["add_gin_arguments", "parse_gin_config"]
