"""Specs: what a model's tensors are, and the functions that check and shape tensors by them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
