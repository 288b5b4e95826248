"""Where `inspect_source` was."""

from tensor2robot.data.inspection import inspect_source

__all__ = ["inspect_source"]
