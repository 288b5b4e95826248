"""Predictors: NumPy in, NumPy out. With LiteRT or ONNX they need neither TensorFlow nor gin."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
