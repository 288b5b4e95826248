"""The grasping critic, fitted to whether each episode succeeded."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.models import CriticModel, log_loss
from tensor2robot.preprocessors import AbstractPreprocessor, ImagePreprocessor
from tensor2robot.research.qtopt.network import GraspingNetwork
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct

_ACTION_SIZES = {
    "world_vector": 3,
    "vertical_rotation": 2,
    "close_gripper": 1,
    "open_gripper": 1,
    "terminate_episode": 1,
    "gripper_closed": 1,
    "height_to_bottom": 1,
}


def vector_specs(sizes: Mapping[str, int]) -> TensorSpecStruct:
    """A float spec for each name, in alphabetical order, with that name as its record key."""
    return TensorSpecStruct(
        (name, ExtendedTensorSpec((sizes[name],), tf.float32, name=name)) for name in sorted(sizes)
    )


def joined(state: Any, actions: tf.Tensor) -> tf.Tensor:
    """[B or 1, A, size] actions, each after the state's vectors: [B, A, more]."""
    ones = tf.ones([tf.shape(state["image"])[0], actions.shape[1], 1])
    vectors = [state[key][:, None] for key in sorted(state) if key != "image"]
    return tf.concat([ones * part for part in (*vectors, actions)], -1)


@gin.configurable
class GraspingCritic(CriticModel):
    """Predicts the probability of success, `q_predicted`. The defaults are the paper's records.

    Args:
      image_size: After preprocessing.
      action_sizes: The length of each part of an action, by its record key.
      state_sizes: Likewise, of what is sensed beside the image.
      network_cls: Makes the `GraspingNetwork`.
      loss_function: As in `CriticModel`.
      **kwargs: As in `CriticModel`.
    """

    def __init__(
        self,
        image_size: Sequence[int] = (472, 472),
        action_sizes: Mapping[str, int] = _ACTION_SIZES,
        state_sizes: Mapping[str, int] | None = None,
        network_cls: Callable[[], Any] = GraspingNetwork,
        loss_function: Callable[..., tf.Tensor] = log_loss,
        **kwargs: Any,
    ) -> None:
        super().__init__(loss_function=loss_function, **kwargs)
        self._image_size, self._network_cls = image_size, network_cls
        self._action_sizes, self._state_sizes = action_sizes, state_sizes or {}

    def get_state_specification(self) -> TensorSpecStruct:
        specs, shape = vector_specs(self._state_sizes), (*self._image_size, 3)
        specs.image = ExtendedTensorSpec(shape, tf.float32, name="image_1", data_format="jpeg")
        return specs

    def get_action_specification(self) -> TensorSpecStruct:
        return vector_specs(self._action_sizes)

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        return TensorSpecStruct(reward=ExtendedTensorSpec((1,), tf.float32, name="grasp_success"))

    def create_network(self) -> dict[str, Any]:
        return {"q": self._network_cls()}

    def q_func(self, features: Any, mode: str, params: Any = None) -> dict[str, tf.Tensor]:
        actions = tf.concat([features.action[key] for key in sorted(self._action_sizes)], -1)
        vectors = joined(features.state, actions if len(actions.shape) == 3 else actions[:, None])
        logits = self.network["q"](features.state.image, vectors, training=mode == "train")
        return {"q_predicted": tf.sigmoid(logits)}


@gin.configurable
class Grasping44E2EOpenCloseTerminateGripperStatusHeightToBottom(GraspingCritic):
    """The TF1 library's critic: a `GraspingCritic` on crops of 512 × 640 images."""

    @property
    def default_preprocessor_cls(self) -> Callable[..., AbstractPreprocessor]:
        crop = tuple(self._image_size)
        return functools.partial(ImagePreprocessor, input_size=(512, 640), crop_size=crop)
