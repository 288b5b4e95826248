"""The network that finds the object and the goal in a picture. The simulator's state teaches it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

from tensor2robot.data import GeneratorInputGenerator
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.models import Outputs, RegressionModel
from tensor2robot.research.metaworld.few_shot.training_data import Recording
from tensor2robot.research.metaworld.pixels import camera, scene
from tensor2robot.research.metaworld.pixels.eyes import CELLS, STRIDE, Eyes, squares
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct

_BLUR, _SHIFT = 2.0, 12  # In pixels: of a label, and the most that training moves a picture.


class PointFinder(RegressionModel):
    """A small U-Net that gives two heat maps. Its export also has each cell's `features`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        return TensorSpecStruct(image=ExtendedTensorSpec(camera.SHAPE, tf.uint8))

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        return TensorSpecStruct(pixels=ExtendedTensorSpec((2, 2), tf.float32))

    def create_network(self) -> Any:
        layers, width = keras.layers, self._width

        def conv(x: Any, channels: int, stride: int = 1) -> Any:
            x = layers.Conv2D(channels, 3, stride, "same", use_bias=False)(x)
            return layers.ReLU()(layers.BatchNormalization(momentum=0.95)(x))

        def raised(coarse: Any, fine: Any) -> Any:
            return fine + layers.UpSampling2D()(layers.Conv2D(fine.shape[-1], 1)(coarse))

        image = keras.Input(camera.SHAPE)
        fine = conv(layers.Conv2D(width, 6, STRIDE, "same", activation="relu")(image), width)
        middle = conv(conv(fine, 2 * width, 2), 2 * width)
        coarse = conv(conv(conv(middle, 2 * width, 2), 2 * width), 2 * width)
        x = conv(raised(conv(raised(coarse, middle), 2 * width), fine), width)
        return keras.Model(image, [layers.Conv2D(2, 1)(x), x])

    def a_func(self, features: Any, mode: str, params: Any = None) -> Outputs:
        image = tf.cast(features.image, tf.float32) / 48 - 2
        maps, features = self.network(image, training=mode == "train")
        logits = tf.transpose(tf.reshape(maps, [-1, len(CELLS), 2]), [0, 2, 1])
        return {"inference_output": logits, "features": features}

    def loss_fn(
        self, labels: Any, inference_outputs: Outputs, mode: str, params: Any = None
    ) -> Any:
        wanted = tf.nn.softmax(-squares(labels.pixels) / (2 * _BLUR**2))
        found = tf.nn.log_softmax(inference_outputs["inference_output"])
        return -tf.reduce_mean(tf.reduce_sum(wanted * found, -1))

    def create_export_outputs_fn(
        self, features: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> Outputs:
        cells = tf.concat([inference_outputs["features"], _colors(features.image)], -1)
        return inference_outputs | {
            "features": tf.reshape(cells, [-1, len(CELLS), cells.shape[-1]])
        }


def _colors(image: tf.Tensor) -> tf.Tensor:
    """A histogram of 3 × 3 × 3 colours around each cell. The network has learnt to ignore many."""
    levels = tf.nn.avg_pool2d(tf.cast(image, tf.float32), 2, 2, "VALID") / 127.5
    red, green, blue = (
        tf.nn.relu(1 - tf.abs(channel - np.ravel(bins).astype(np.float32)))
        for channel, bins in zip(tf.split(levels, 3, -1), np.indices([3] * 3), strict=True)
    )
    shares = tf.nn.avg_pool2d(red * green * blue, 4, STRIDE // 2, "SAME")
    return 4 * tf.sqrt(shares)


@gin.configurable
def train_eyes(
    task_types: Sequence[Recording], folder: Path, seed: int, width: int = 24, recolor: float = 0.5
) -> Eyes:
    """Trains a `PointFinder` on the training types' pictures, shifted and recoloured.

    Args:
      task_types: Recorded in `FilmedEnv`s.
      folder: For the model and its export.
      seed: The run's.
      width: The channels of the network's finest maps.
      recolor: The share of pictures whose colour channels are shuffled, so that a new object is
        found by more than its colour.

    Returns:
      Eyes on its export.
    """
    labels = [[scene.true_pixels(e.states) for e in (*k.demos, *k.noisy)] for k in task_types]

    def samples(seed: int) -> Iterator[tuple[Any, Any]]:
        rng = np.random.default_rng(seed)
        while True:
            task_type = int(rng.integers(len(task_types)))
            episode = rng.integers(len(labels[task_type]))
            # Early pictures count most, since the hand has yet to find the object.
            step = int(len(labels[task_type][episode]) * rng.random() ** 1.5)
            image, shift = (
                task_types[task_type].frames[episode][step],
                rng.integers(-_SHIFT, _SHIFT + 1, 2),
            )
            if rng.random() < recolor:
                image = image[..., rng.permutation(3)]
            pixels = labels[task_type][episode][step] + shift
            yield {"image": np.roll(image, shift, (1, 0))}, {"pixels": pixels}

    data = GeneratorInputGenerator(samples)
    return Eyes(runs.learn(PointFinder(width), data, folder, seed))
