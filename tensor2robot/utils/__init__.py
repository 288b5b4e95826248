"""The TF1 library's `utils`. Like its other paths, these modules come from `_tf1_paths`."""

from tensor2robot import _tf1_paths  # noqa: F401
