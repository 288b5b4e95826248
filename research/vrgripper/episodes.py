"""Episodes of one length as samples: their specs, preprocessing and encoding."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.layers import PoseHead, VisionTower
from tensor2robot.meta_learning import expand_batch_dims, merge_first_n_dims
from tensor2robot.models import AbstractT2RModel
from tensor2robot.preprocessors import AbstractPreprocessor, ImagePreprocessor
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct


def motion(steps: tf.Tensor) -> tf.Tensor:
    """[B, T, D] values less their mean over time. Whatever stands still in a scene cancels."""
    return steps - tf.reduce_mean(steps, 1, keepdims=True)


@gin.configurable
class DefaultVRGripperPreprocessor(ImagePreprocessor):
    """An `ImagePreprocessor` with the sizes of the papers' records.

    Args:
      src_img_res: The (height, width) in records. None: the model's own.
      crop_size: The (height, width) to cut from that. None: no crop.
      **kwargs: As in `ImagePreprocessor`.
    """

    def __init__(
        self,
        src_img_res: Sequence[int] | None = (220, 300),
        crop_size: Sequence[int] | None = (200, 280),
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size=src_img_res, crop_size=crop_size, **kwargs)


@gin.configurable
class VRGripperModel(AbstractT2RModel):
    """The base of models whose sample is an episode of T steps.

    A subclass may describe its own episodes in the two `_episode_*_specification` methods. The
    feature `image` goes through a tower; every other feature is a [T, size] vector.

    Args:
      action_size: The length of an action.
      gripper_pose_size: The length of the feature `gripper_pose`, which may hold any state.
      episode_length: T.
      image_size: After preprocessing. None: there is no image.
      tower_cls: Makes the policy's `VisionTower`.
      head_cls: Makes its `PoseHead`.
      image_format: In records: "jpeg", or "png", which keeps the colours of small objects.
    """

    def __init__(
        self,
        action_size: int = 7,
        gripper_pose_size: int = 14,
        episode_length: int = 40,
        image_size: Sequence[int] | None = (100, 100),
        tower_cls: Callable[..., Any] = VisionTower,
        head_cls: Callable[..., Any] = PoseHead,
        image_format: str = "jpeg",
        **kwargs: Any,
    ) -> None:
        if episode_length < 2:
            raise ConfigError(f"episode_length: expected 2 or more, found {episode_length}")
        super().__init__(**kwargs)
        self.action_size, self.episode_length = action_size, episode_length
        self._pose_size, self._image_size = gripper_pose_size, image_size
        self._tower_cls, self._head_cls = tower_cls, head_cls
        self._image_format = image_format

    def _episode_feature_specification(self, mode: str) -> TensorSpecStruct:
        """One episode's features, each [T, ...]."""
        specs = TensorSpecStruct(gripper_pose=self._steps(self._pose_size, "world_pose_gripper"))
        if self._image_size:
            shape = (self.episode_length, *self._image_size, 3)
            specs.image = ExtendedTensorSpec(
                shape, tf.float32, name="image0", data_format=self._image_format
            )
        return specs

    def _episode_label_specification(self, mode: str) -> TensorSpecStruct:
        """One episode's labels, with `action` among them."""
        return TensorSpecStruct(action=self._steps(self.action_size, "action_world"))

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        return self._episode_feature_specification(mode)

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        return self._episode_label_specification(mode)

    @property
    def default_preprocessor_cls(self) -> Callable[..., AbstractPreprocessor]:
        return DefaultVRGripperPreprocessor

    def _steps(self, size: int, name: str) -> ExtendedTensorSpec:
        return ExtendedTensorSpec((self.episode_length, size), tf.float32, name=name)

    def _create_tower(self, name: str, tower_cls: Callable[..., Any]) -> dict[str, Any]:
        has_image = "image" in self._episode_feature_specification("train")
        return {name: tower_cls()} if has_image else {}

    def _see(
        self, name: str, features: Any, mode: str, film: Any = None, moments: bool = False
    ) -> list[tf.Tensor]:
        """What that tower makes of each frame, [B, T, size], in a list that is empty with none."""
        if name not in self.network:
            return []
        if film is not None:
            film = merge_first_n_dims(self._at_each_step(film), 2)
        frames = merge_first_n_dims(features["image"], 2)
        tower = self.network[name]
        look = tower.moments if moments else functools.partial(tower, film_params=film)
        seen = look(frames, training=mode == "train")
        return [expand_batch_dims(seen, [tf.shape(features["image"])[0], self.episode_length])]

    def _states(self, features: Any) -> list[tf.Tensor]:
        return [features[key] for key in sorted(features) if key != "image"]

    def _at_each_step(self, vectors: tf.Tensor) -> tf.Tensor:
        return tf.tile(vectors[:, None], [1, self.episode_length, 1])
