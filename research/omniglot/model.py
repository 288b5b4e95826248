"""The four-layer convolutional classifier of the few-shot literature."""

from collections.abc import Sequence
from typing import Any

import gin
import keras
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.models import AbstractT2RModel
from tensor2robot.preprocessors import NoOpPreprocessor
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct

SIZE = 28


@gin.configurable
class InkPreprocessor(NoOpPreprocessor):
    """Makes ink 1 and paper 0, and in training gives each drawing a slight affine distortion.

    Args:
      shift: The greatest, in pixels.
      distortion: The greatest change to an entry of the 2×2 matrix.
    """

    def __init__(self, shift: float = 2.0, distortion: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._shift, self._distortion = shift, distortion

    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        ink = 1 - tf.cast(features.image, tf.float32) / 255
        features.image = self._distort(ink) if mode == "train" else ink
        return features, labels

    def _distort(self, images: tf.Tensor) -> tf.Tensor:
        count, centre = tf.shape(images)[0], (SIZE - 1) / 2
        noise = tf.random.stateless_uniform([count, 2, 3], randomness.next_seed(), -1.0, 1.0)
        change = self._distortion * noise[..., :2]
        shift = self._shift * noise[..., 2:] - centre * tf.reduce_sum(change, -1, keepdims=True)
        rows = tf.reshape(tf.concat([tf.eye(2) + change, shift], -1), [-1, 6])
        moved = tf.raw_ops.ImageProjectiveTransformV3(
            images=images,
            transforms=tf.pad(rows, [[0, 0], [0, 2]]),
            output_shape=[SIZE, SIZE],
            fill_value=0.0,
            interpolation="BILINEAR",
        )
        return tf.ensure_shape(moved, images.shape)


@gin.configurable
class OmniglotModel(AbstractT2RModel):
    """Blocks of a 3×3 convolution, batch norm and ReLU, then logits as `inference_output`.

    Args:
      num_classes: The most classes that a task can have.
      filters: Each convolution's channels.
      strides: Each convolution's stride.
      embedding_norm: If set, the last block has no ReLU, and gives the head a vector this long.
      freeze_batch_norm: Whether batch norm uses its moving averages, whatever a task shows.
      average_maps: Whether the head gets the last maps' means, as in the MAML paper.
      **kwargs: As in `AbstractT2RModel`.
    """

    adjustable_settings = ("freeze_batch_norm",)

    def __init__(
        self,
        num_classes: int = 5,
        filters: Sequence[int] = (64, 64, 64, 64),
        strides: Sequence[int] = (2, 2, 2, 2),
        embedding_norm: float | None = None,
        freeze_batch_norm: bool = False,
        average_maps: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        self._blocks = list(zip(filters, strides, strict=True))
        self._norm, self._freeze_batch_norm = embedding_norm, freeze_batch_norm
        self._averages = average_maps

    @property
    def default_preprocessor_cls(self) -> Any:
        return InkPreprocessor

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        image = ExtendedTensorSpec((SIZE, SIZE, 1), tf.float32, data_format="png")
        return TensorSpecStruct(image=image)

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        return TensorSpecStruct(label=ExtendedTensorSpec((self.num_classes,), tf.float32))

    def create_network(self) -> Any:
        layers, stack = keras.layers, []
        for filters, stride in self._blocks:
            stack += [
                layers.Conv2D(filters, 3, stride, "same", use_bias=False),
                layers.BatchNormalization(trainable=not self._freeze_batch_norm),
                layers.ReLU(),
            ]
        vector = layers.GlobalAveragePooling2D() if self._averages else layers.Flatten()
        if self._norm:
            stack[-1:] = [vector, layers.UnitNormalization(), layers.Rescaling(self._norm)]
        else:
            stack.append(vector)
        head = layers.Dense(self.num_classes, use_bias=not self._norm, kernel_initializer="zeros")
        return keras.Sequential([*stack, head])

    def inference_network_fn(self, features: Any, labels: Any, mode: str, *_: Any) -> Any:
        return {"inference_output": self.network(features.image, training=mode == "train")}

    def model_train_fn(self, features: Any, labels: Any, inference_outputs: Any, *_: Any) -> Any:
        log_likelihoods = labels.label * tf.nn.log_softmax(inference_outputs["inference_output"])
        return -tf.reduce_mean(tf.reduce_sum(log_likelihoods, -1))

    def model_eval_fn(self, features: Any, labels: Any, inference_outputs: Any, *_: Any) -> Any:
        guesses = tf.argmax(inference_outputs["inference_output"], -1)
        return {"accuracy": tf.cast(guesses == tf.argmax(labels.label, -1), tf.float32)}
