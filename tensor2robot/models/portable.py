"""Keeps a traced graph free of what only the training machine can run."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from tensor2robot.models.compilation import has_accelerator


def swaps(layers: Iterable[Any], mode: str, adapts: bool) -> list[tuple[Any, str, Any]]:
    """The (layer, attribute, value) triples to hold during a pass, for Keras 2 and 3 alike.

    A robot has neither cuDNN nor bfloat16 kernels, and cuDNN's ops have no second derivative.
    """
    settings: dict[str, Any] = {}
    if mode == "infer" or adapts:
        settings["use_cudnn"] = False
    # Keras 2's other path draws other dropout masks, so training takes it only where it must.
    if mode == "infer" or (adapts and has_accelerator()):
        settings["_could_use_gpu_kernel"] = False
    found = []
    for layer in layers:
        own = dict(settings)
        if mode == "infer" and _is_mixed(layer):
            own["_dtype_policy"] = keras.mixed_precision.Policy(layer.variable_dtype)
            own["_compute_dtype_object"] = tf.as_dtype(layer.variable_dtype)
            if isinstance(layer, keras.Sequential):  # Its InputLayer would still round the inputs.
                own |= {"_functional": None, "_layers": list(layer.layers)}
        found += [(layer, name, value) for name, value in own.items() if name in vars(layer)]
    return found


def _is_mixed(layer: Any) -> bool:
    return isinstance(layer, keras.layers.Layer) and layer.compute_dtype != layer.variable_dtype
