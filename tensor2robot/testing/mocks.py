"""A small model, and data that it can learn."""

from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

from tensor2robot.data import AbstractInputGenerator
from tensor2robot.data.input_generators import Params
from tensor2robot.models import AbstractT2RModel
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct


@gin.configurable
class MockT2RModel(AbstractT2RModel):
    """Predicts a `logit` for whether the position `x` is valid, by a hinge loss on the label `y`.

    Args:
      multi_dataset: Whether the position is the sum of `x1` and `x2`, from two data sets.
      **kwargs: For `AbstractT2RModel`.
    """

    def __init__(self, multi_dataset: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._datasets = {"x1": "dataset1", "x2": "dataset2"} if multi_dataset else {"x": None}

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        return TensorSpecStruct(
            (key, ExtendedTensorSpec((3,), tf.float32, "measured_position", dataset_key=dataset))
            for key, dataset in self._datasets.items()
        )

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        dataset = next(iter(self._datasets.values()))
        spec = ExtendedTensorSpec((1,), tf.float32, "valid_position", dataset_key=dataset)
        return TensorSpecStruct(y=spec)

    def create_network(self) -> Any:
        layers = []
        for size in (32, 16, 8):
            layers += [
                keras.layers.Dense(size, "elu"),
                keras.layers.BatchNormalization(momentum=0.9),
            ]
        return keras.Sequential([*layers, keras.layers.Dense(1)])

    def inference_network_fn(
        self, features: Any, labels: Any, mode: str, config: Any = None, params: Params = None
    ) -> dict[str, tf.Tensor]:
        position = sum(features[key] for key in self._datasets)
        return {"logit": self.network(position, training=mode == "train")}

    def model_train_fn(
        self, features: Any, labels: Any, inference_outputs: Any, *args: Any, **kwargs: Any
    ) -> tf.Tensor:
        return tf.reduce_mean(tf.nn.relu(1 - (2 * labels.y - 1) * inference_outputs["logit"]))

    def model_eval_fn(
        self, features: Any, labels: Any, inference_outputs: Any, *args: Any, **kwargs: Any
    ) -> dict[str, tf.Tensor]:
        is_right = tf.equal(inference_outputs["logit"] > 0, labels.y > 0.5)
        return {"accuracy": tf.reduce_mean(tf.cast(is_right, tf.float32))}


@gin.configurable
class MockInputGenerator(AbstractInputGenerator):
    """Batches of `create_numpy_data`, for a `MockT2RModel`.

    Args:
      multi_dataset: As the model has it.
      **kwargs: For `AbstractInputGenerator`.
    """

    def __init__(self, multi_dataset: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._keys = ("x1", "x2") if multi_dataset else ("x",)

    def create_numpy_data(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns 64 positions in (0.2, 1) labelled 1, then 64 in (-1, -0.2) labelled 0."""
        rng = np.random.RandomState(1234)
        positions = np.concatenate([rng.uniform(0.2, 1, (64, 3)), rng.uniform(-1, -0.2, (64, 3))])
        return positions.astype(np.float32), np.repeat(np.array([[1], [0]], np.float32), 64, axis=0)

    def create_dataset(self, mode: str, params: Params = None) -> tf.data.Dataset:
        request, (positions, labels) = self.resolve_params(mode, params), self.create_numpy_data()

        def gather(rows: tf.Tensor) -> tuple[TensorSpecStruct, TensorSpecStruct]:
            features = TensorSpecStruct(dict.fromkeys(self._keys, tf.gather(positions, rows)))
            return features, TensorSpecStruct(y=tf.gather(labels, rows))

        def draw(step: tf.Tensor) -> tf.Tensor:
            seed = tf.stack([tf.constant(request.seed, tf.int64), step])
            return tf.random.stateless_uniform([request.batch_size], seed, 0, len(labels), tf.int64)

        if request.is_training:
            return tf.data.Dataset.range(request.start_step, 2**62).map(draw).map(gather)
        rows = tf.data.Dataset.range(len(labels))
        return rows.batch(request.batch_size, request.drop_remainder).map(gather)
