"""Declare a model's tensors once; parsing, training, adaptation and export follow from them.

The everyday names are here. Each loads on first use, so importing the package is instant and needs
no TensorFlow.
"""

import pkgutil

import lazy_loader

__version__ = "0.1.0"


__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# The packages load on first use too, but `import *` leaves them out: `bin` would hide the built-in.
__all__ = sorted(set(_names) - {module.name for module in pkgutil.iter_modules(__path__)})
