"""Policies that adapt to a task. They need only NumPy and a predictor."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
