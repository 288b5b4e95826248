"""Task-embedded control (James et al., 2018)."""

from collections.abc import Callable
from typing import Any

import gin
import keras
import tensorflow as tf

from tensor2robot.layers import ActionDecoder, MDNDecoder
from tensor2robot.research.vrgripper.embedding import Outputs, VRGripperEmbeddingModel
from tensor2robot.specs import TensorSpecStruct


@gin.configurable
class VRGripperEnvTecModel(VRGripperEmbeddingModel):
    """A task is the normalised mean of its demonstrations' embeddings, which need no actions.

    With a camera, only the frames are embedded.

    Args:
      action_decoder_cls: Makes the action head, given its size.
      num_waypoints: How many actions each step's label holds, end to end.
      predict_end_weight: Above 0, the weight of a loss on whether a step is one of the last two.
        That probability is then appended to `inference_output`.
      **kwargs: As in `VRGripperEmbeddingModel`.
    """

    adapts_with_labels = False

    def __init__(
        self,
        action_decoder_cls: Callable[[int], ActionDecoder] = MDNDecoder,
        num_waypoints: int = 1,
        predict_end_weight: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(action_decoder_cls=action_decoder_cls, **kwargs)
        self._waypoints, self._end_weight = num_waypoints, predict_end_weight

    def _episode_label_specification(self, mode: str) -> TensorSpecStruct:
        size = self._waypoints * self.action_size
        return TensorSpecStruct(action=self._steps(size, "action_world"))

    def create_network(self) -> dict[str, Any]:
        end = {"end": keras.layers.Dense(1)} if self._end_weight else {}
        return super().create_network() | {"embedding": self._create_embedding(), **end}

    def _embed_episodes(self, features: Any, mode: str) -> tf.Tensor:
        steps = self._watch(features, mode) or self._states(features)
        return tf.nn.l2_normalize(self.network["embedding"](tf.concat(steps, -1)), -1)

    def _embed_task(self, episodes: tf.Tensor, features: Any, labels: Any, mode: str) -> tf.Tensor:
        return tf.nn.l2_normalize(tf.reduce_sum(episodes, 1), -1)

    def _decode(self, hidden: tf.Tensor) -> Outputs:
        outputs = super()._decode(hidden)
        if self._end_weight:
            logits = outputs["end_logits"] = self.network["end"](hidden)
            action = outputs["inference_output"]
            outputs["inference_output"] = tf.concat([action, tf.sigmoid(logits)], -1)
        return outputs

    def model_train_fn(
        self, features: Any, labels: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> tuple[tf.Tensor, Outputs]:
        loss, parts = super().model_train_fn(features, labels, inference_outputs)
        if self._end_weight:
            logits = inference_outputs["end_logits"][..., 0]
            is_end = tf.ones_like(logits) * ([0] * (self.episode_length - 2) + [1, 1])
            losses = tf.nn.sigmoid_cross_entropy_with_logits(is_end, logits)
            parts["end_loss"] = tf.reduce_mean(losses)
            loss += self._end_weight * parts["end_loss"]
        return loss, parts
