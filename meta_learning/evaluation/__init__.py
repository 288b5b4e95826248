"""Scoring a model on recorded tasks that it has not trained on, beside controls."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
