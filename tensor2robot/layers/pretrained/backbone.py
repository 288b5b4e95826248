"""A pretrained network as stages, which can be cut, frozen and cached one by one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

Arrays = Mapping[str, np.ndarray]
Tensors = Mapping[str, tf.Tensor]
StageFn = Callable[[Tensors, tf.Tensor], tf.Tensor]


class Stage(keras.layers.Layer):
    """A function of weights that start as published."""

    def __init__(self, function: StageFn, arrays: Arrays, trainable: bool) -> None:
        super().__init__()
        self._function = function
        self.arrays = {
            name: self.add_weight(
                name=name,
                shape=array.shape,
                initializer=lambda shape, dtype=None, array=array, **_: tf.constant(array, dtype),
                trainable=trainable,
            )
            for name, array in arrays.items()
        }
        self.built = True

    def tensors(self) -> list[tf.Tensor]:
        """The values that `run` would read now."""
        return [tf.convert_to_tensor(self.arrays[name]) for name in sorted(self.arrays)]

    def run(self, x: tf.Tensor) -> tf.Tensor:
        values = (tf.cast(value, x.dtype) for value in self.tensors())
        return self._function(dict(zip(sorted(self.arrays), values, strict=True)), x)


class KerasStage(keras.layers.Layer):
    """A whole Keras model, whose batch norm and dropout stay as they are when predicting."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.built = True

    def tensors(self) -> list[tf.Tensor]:
        """The values that `run` would read now."""
        return [tf.convert_to_tensor(weight) for weight in self.model.weights]

    def run(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.model(x, training=False), x.dtype)


def _as_they_are(x: tf.Tensor) -> tf.Tensor:
    return x


def _average(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, list(range(1, x.shape.rank - 1))) if x.shape.rank > 2 else x


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A network, and the pictures that it takes.

    Attributes:
      create_stages: Makes its layers.
      size: The (height, width) of the pictures. None: any.
      mean: Of each channel, for pixels in [0, 1].
      std: Likewise.
      pooled: Turns the last stage's result into one vector for each picture.
      maps: Turns it into [B, H, W, C] maps.
    """

    create_stages: Callable[[], Sequence[Stage | KerasStage]]
    size: tuple[int, ...] | None
    mean: Sequence[float]
    std: Sequence[float]
    pooled: Callable[[tf.Tensor], tf.Tensor] = _average
    maps: Callable[[tf.Tensor], tf.Tensor] = _as_they_are
