"""Writes a model as a SavedModel or a LiteRT file that carries its specs and preprocessing."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
