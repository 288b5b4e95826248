"""Declare a model's tensors once; parsing, training, adaptation and export follow from them.

The everyday names are here. Each loads on first use, so importing the package is instant and needs
no TensorFlow.
"""

import os
from typing import TYPE_CHECKING

from tensor2robot._lazy import lazy_exports

__version__ = "0.1.0"

# TensorFlow reads this once, as it loads. Its failures still reach Python as exceptions.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

if TYPE_CHECKING:
    from tensor2robot.errors import T2RError
    from tensor2robot.models import AbstractT2RModel
    from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct

__all__ = ["AbstractT2RModel", "ExtendedTensorSpec", "T2RError", "TensorSpecStruct"]

__getattr__, __dir__ = lazy_exports(__name__)
