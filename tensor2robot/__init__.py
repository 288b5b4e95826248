"""Declare a model's tensors once; parsing, training, adaptation and export follow from them.

The everyday names are here. Each loads on first use, so importing the package is instant and needs
no TensorFlow.
"""

import os
import pkgutil

import lazy_loader

__version__ = "0.1.0"

# TensorFlow reads this once, as it loads. Its failures still reach Python as exceptions.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# TensorFlow's pool for tensors on the CPU. Without it, malloc hands each step's large tensors back
# to the system, and a convolutional step can spend half of its time in page faults.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**22))  # By default it stops at 64 GB.


__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# The packages load on first use too, but `import *` leaves them out: `bin` would hide the built-in.
__all__ = sorted(set(_names) - {module.name for module in pkgutil.iter_modules(__path__)})
