"""A regression policy, a critic and a MAML policy for `PoseToyEnv`."""

from collections.abc import Sequence
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

from tensor2robot.layers import SpatialSoftmax
from tensor2robot.meta_learning import MAMLModel
from tensor2robot.models import CriticModel, RegressionModel, mean_squared_error
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct

IMAGE = ExtendedTensorSpec((64, 64, 3), tf.float32, name="state/image", data_format="jpeg")
REWARD = ExtendedTensorSpec((1,), tf.float32, name="reward")
IGNORED_REWARD = -1.0


def _create_tower(channels: int) -> Any:
    """An image to the positions of `channels` features in it."""
    layers = keras.layers
    return keras.Sequential(
        [
            layers.Rescaling(4.0, offset=-2.0),
            layers.Conv2D(channels, 4, strides=2, activation="relu"),
            layers.Conv2D(channels, 3),
            SpatialSoftmax(),
        ]
    )


def _create_mlp(hidden_sizes: Sequence[int], outputs: int) -> Any:
    hidden = [keras.layers.Dense(size, activation="elu") for size in hidden_sizes]
    return keras.Sequential([*hidden, keras.layers.Dense(outputs)])


@gin.configurable
class PoseEnvRegressionModel(RegressionModel):
    """Predicts `target_pose` from the image, through a spatial softmax of `channels` points.

    A sample's squared error is weighted by max(0, 1 + reward): fully for a perfect demonstration,
    and not at all for one that missed by a metre.
    """

    def __init__(
        self, channels: int = 16, hidden_sizes: Sequence[int] = (64, 64), **kwargs: Any
    ) -> None:
        super().__init__(action_size=2, **kwargs)
        self._channels, self._hidden_sizes = channels, hidden_sizes

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        return TensorSpecStruct(state=IMAGE)

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        pose = ExtendedTensorSpec((2,), tf.float32, name="target_pose")
        return TensorSpecStruct(target_pose=pose, reward=REWARD)

    def create_network(self) -> dict[str, Any]:
        return {"tower": _create_tower(self._channels), "head": _create_mlp(self._hidden_sizes, 2)}

    def a_func(self, features: Any, mode: str, params: Any = None) -> dict[str, tf.Tensor]:
        return {"inference_output": self.network["head"](self.network["tower"](features.state))}

    def loss_fn(self, labels: Any, inference_outputs: Any, mode: str, params: Any = None) -> Any:
        weights = tf.maximum(labels.reward - IGNORED_REWARD, 0)
        return mean_squared_error(
            labels.target_pose, inference_outputs["inference_output"], weights
        )

    def pack_features(self, state: np.ndarray, context: Any = None, timestep: int = 0) -> Any:
        """Returns the image `state` as a predictor's input. `context` and `timestep` are unused."""
        return self.pack_state_to_feature_spec(np.asarray(state)[None])


@gin.configurable
class PoseEnvContinuousMCModel(CriticModel):
    """Predicts the reward for naming a pose, so that CEM can search for the best one."""

    def __init__(
        self, channels: int = 16, hidden_sizes: Sequence[int] = (100, 100), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._channels, self._hidden_sizes = channels, hidden_sizes

    def get_state_specification(self) -> TensorSpecStruct:
        return TensorSpecStruct(image=IMAGE)

    def get_action_specification(self) -> TensorSpecStruct:
        return TensorSpecStruct(pose=ExtendedTensorSpec((2,), tf.float32, name="pose"))

    def create_network(self) -> dict[str, Any]:
        return {"tower": _create_tower(self._channels), "head": _create_mlp(self._hidden_sizes, 1)}

    def q_func(self, features: Any, mode: str, params: Any = None) -> dict[str, tf.Tensor]:
        points, poses = self.network["tower"](features.state.image), features.action.pose
        is_tiled = poses.shape.rank == 3
        if is_tiled:
            points = tf.repeat(points[:, None], poses.shape[1], axis=1)
        inputs = tf.concat([points, poses], -1)
        values = self.network["head"](tf.reshape(inputs, [-1, inputs.shape[-1]]))
        return {"q_predicted": tf.reshape(values, [-1, poses.shape[1] if is_tiled else 1])}


@gin.configurable
class PoseEnvRegressionModelMAML(MAMLModel):
    """`MAMLModel` over `PoseEnvRegressionModel`, which can also pack a policy's history."""

    def __init__(self, base_model: Any = None, **kwargs: Any) -> None:
        super().__init__(base_model or PoseEnvRegressionModel(), **kwargs)

    def pack_features(
        self, state: np.ndarray, prev_episode_data: Any = None, timestep: int = 0
    ) -> TensorSpecStruct:
        """Packs an image and past episodes, of (observation, action, reward, ...), as one task.

        Each action is taken as a demonstration. With none, one of zero weight stands in.
        """
        demos = [step[:3] for episode in prev_episode_data or () for step in episode]
        images, poses, rewards = zip(*(demos or [(state, [0, 0], IGNORED_REWARD)]), strict=True)
        labels = {
            "target_pose": np.array([poses], np.float32),
            "reward": np.array(rewards, np.float32).reshape(1, -1, 1),
        }
        return TensorSpecStruct(
            condition={"features": {"state": np.array([images])}, "labels": labels},
            inference={"features": {"state": np.array([[state]])}},
        )
