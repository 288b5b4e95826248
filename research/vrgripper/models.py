"""Models of whole episodes: meta-imitation (Finn et al., 2017) and DAML (Yu et al., 2018)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.layers import ActionDecoder, MDNDecoder, MSEDecoder, PoseHead, VisionTower
from tensor2robot.meta_learning import (
    MAMLInnerLoopGradientDescent,
    MAMLModel,
    expand_batch_dims,
    merge_first_n_dims,
)
from tensor2robot.models import AbstractT2RModel, Outputs
from tensor2robot.preprocessors import AbstractPreprocessor, ImagePreprocessor
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct


def subtract_mean(steps: tf.Tensor) -> tf.Tensor:
    """[B, T, D] values less their mean over time. Whatever stands still in a scene cancels."""
    return steps - tf.reduce_mean(steps, 1, keepdims=True)


@gin.configurable
class DefaultVRGripperPreprocessor(ImagePreprocessor):
    """An `ImagePreprocessor` with the sizes of the papers' records. A size of None skips a step."""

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


@gin.configurable
class VRGripperRegressionModel(VRGripperModel):
    """Clones behaviour step by step: tower and pose, then a head, then an action decoder.

    Args:
      use_gripper_input: Whether a policy with a camera is given the pose too.
      output_mean: With `output_stddev`, the units in which the decoder works.
      output_stddev: One number, or one for each dimension of the action.
      outer_loss_multiplier: Scales the loss, except in an inner loop.
      num_mixture_components: Above 1, the decoder is an `MDNDecoder`.
      action_decoder_cls: In place of that choice: makes the decoder, given the action's size.
      two_head: Whether an inner loop has a decoder of its own, straight on the feature points.
      adapt_on_motion: Whether an inner loop sees those points less their mean over the episode. Its
        gradient then comes from what moved, and meta-training starts to learn far sooner.
    """

    def __init__(
        self,
        use_gripper_input: bool = True,
        output_mean: float | Sequence[float] = 0.0,
        output_stddev: float | Sequence[float] = 1.0,
        outer_loss_multiplier: float = 1.0,
        num_mixture_components: int = 1,
        action_decoder_cls: Callable[[int], ActionDecoder] | None = None,
        two_head: bool = False,
        adapt_on_motion: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._has_two_heads, self._adapts_on_motion = two_head, adapt_on_motion
        self._uses_pose, self._multiplier = use_gripper_input, outer_loss_multiplier
        self._mean, self._stddev = (np.asarray(v, np.float32) for v in (output_mean, output_stddev))
        self._decoder_cls = action_decoder_cls or choose_decoder(num_mixture_components)

    def create_network(self) -> dict[str, Any]:
        policy = {"head": self._head_cls(), "decoder": self._decoder_cls(self.action_size)}
        if self._has_two_heads:
            policy["inner_decoder"] = self._decoder_cls(self.action_size)
        return self._create_tower("tower", self._tower_cls) | policy

    def inference_network_fn(
        self, features: Any, labels: Any, mode: str, config: Any = None, params: Any = None
    ) -> Outputs:
        is_inner = bool((params or {}).get("is_inner_loop"))
        seen = self._see("tower", features, mode)
        seen = [subtract_mean(x) for x in seen] if is_inner and self._adapts_on_motion else seen
        states = self._poses(features, seen, is_inner) if self._uses_pose or not seen else []
        if is_inner and self._has_two_heads:
            decoded = self.network["inner_decoder"](tf.concat(seen or states, -1))
        else:
            hidden = self.network["head"](tf.concat(seen + states, -1), training=mode == "train")
            decoded = self.network["decoder"](hidden)
        action = self._mean + self._stddev * self._decoder(params).action(decoded)
        points = {"feature_points": seen[0]} if seen else {}
        return {"inference_output": action, "dist_params": decoded, **points}

    def _poses(self, features: Any, seen: list[tf.Tensor], is_inner: bool) -> list[tf.Tensor]:
        return self._states(features)

    def _decoder(self, params: Any) -> ActionDecoder:
        is_inner = self._has_two_heads and (params or {}).get("is_inner_loop")
        return self.network["inner_decoder" if is_inner else "decoder"]

    def model_train_fn(
        self,
        features: Any,
        labels: Any,
        inference_outputs: Outputs,
        mode: str,
        config: Any = None,
        params: Any = None,
    ) -> tf.Tensor:
        targets = (labels.action - self._mean) / self._stddev
        loss = self._decoder(params).loss(inference_outputs["dist_params"], targets)
        return loss if (params or {}).get("is_inner_loop") else self._multiplier * loss


def choose_decoder(num_mixture_components: int) -> Callable[[int], ActionDecoder]:
    """Squared error for one component, and a mixture density for more."""
    if num_mixture_components == 1:
        return MSEDecoder
    return lambda size: MDNDecoder(size, num_mixture_components)


@gin.configurable
class VRGripperDomainAdaptiveModel(VRGripperRegressionModel):
    """Also outputs `learned_loss`, which an inner loop descends to adapt from video alone.

    That is the summed squares of convolutions over time, of the feature points and of two heads'
    actions. In an inner loop the demonstration's poses are not read.

    Args:
      predict_con_gripper_pose: Whether a prediction stands in for those poses, rather than zeros.
      learned_loss_conv1d_layers: The channels of the convolutions. The last is one step wide.
      learned_loss_kernel_size: The width of the others.
    """

    def __init__(
        self,
        predict_con_gripper_pose: bool = False,
        learned_loss_conv1d_layers: Sequence[int] = (10, 10, 6),
        learned_loss_kernel_size: int = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._predicts_pose = predict_con_gripper_pose
        self._channels, self._kernel_size = learned_loss_conv1d_layers, learned_loss_kernel_size

    def create_network(self) -> dict[str, Any]:
        layers, (*hidden, last) = keras.layers, self._channels
        convs = [
            layer
            for size in hidden
            for layer in (
                layers.Conv1D(size, self._kernel_size, padding="same", activation="relu"),
                layers.LayerNormalization(),
            )
        ]
        learned = {
            "head": self._head_cls(num_outputs=self.action_size),
            "convs": keras.Sequential([*convs, layers.Dense(last)]),
        }
        if self._predicts_pose:
            learned["pose"] = PoseHead(self._pose_size, 40, 1, bias_transform_size=0)
        return super().create_network() | {"learned_loss": learned}

    def inference_network_fn(
        self, features: Any, labels: Any, mode: str, config: Any = None, params: Any = None
    ) -> Outputs:
        outputs = super().inference_network_fn(features, labels, mode, config, params)
        learned, points = self.network["learned_loss"], outputs["feature_points"]
        signs = tf.concat([learned["head"](points), points, outputs["inference_output"]], -1)
        return outputs | {"learned_loss": tf.reduce_sum(learned["convs"](signs) ** 2, [1, 2])}

    def _poses(self, features: Any, seen: list[tf.Tensor], is_inner: bool) -> list[tf.Tensor]:
        if is_inner and self._predicts_pose:
            return [self.network["learned_loss"]["pose"](seen[0])]
        return [tf.zeros_like(pose) if is_inner else pose for pose in self._states(features)]


@gin.configurable
class VRGripperEnvRegressionModelMAML(MAMLModel):
    """MAML over either model. By default the domain-adaptive one descends its learned loss."""

    def __init__(self, base_model: Any = None, inner_loop: Any = None, **kwargs: Any) -> None:
        base_model = base_model or VRGripperRegressionModel()
        if inner_loop is None and isinstance(base_model, VRGripperDomainAdaptiveModel):
            policy = ["tower", "head", "decoder"]
            inner_loop = MAMLInnerLoopGradientDescent(var_scope=policy, loss_output="learned_loss")
        super().__init__(base_model, inner_loop=inner_loop, **kwargs)
