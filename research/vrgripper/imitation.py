"""Meta-imitation (Finn et al., 2017), and its domain-adaptive form (Yu et al., 2018)."""

from collections.abc import Callable, Sequence
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

from tensor2robot.layers import ActionDecoder, MDNDecoder, MSEDecoder, PoseHead
from tensor2robot.meta_learning import MAMLInnerLoopGradientDescent, MAMLModel
from tensor2robot.research.vrgripper.episodes import VRGripperModel, motion

Outputs = dict[str, tf.Tensor]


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
      **kwargs: As in `VRGripperModel`.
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
        self._decoder_cls = action_decoder_cls or decoder_of(num_mixture_components)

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
        seen = [motion(x) for x in seen] if is_inner and self._adapts_on_motion else seen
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


def decoder_of(num_mixture_components: int) -> Callable[[int], ActionDecoder]:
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
      **kwargs: As in `VRGripperRegressionModel`.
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
    """MAML over either model. By default the domain-adaptive one descends its learned loss.

    Args:
      base_model: A `VRGripperRegressionModel` or a `VRGripperDomainAdaptiveModel`. None: the first.
      inner_loop: None: gradient descent, on the learned loss if the base model has one.
      **kwargs: As in `MAMLModel`.
    """

    def __init__(self, base_model: Any = None, inner_loop: Any = None, **kwargs: Any) -> None:
        base_model = base_model or VRGripperRegressionModel()
        if inner_loop is None and isinstance(base_model, VRGripperDomainAdaptiveModel):
            policy = ["tower", "head", "decoder"]
            inner_loop = MAMLInnerLoopGradientDescent(var_scope=policy, loss_output="learned_loss")
        super().__init__(base_model, inner_loop=inner_loop, **kwargs)
