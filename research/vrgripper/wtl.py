"""Watch, Try, Learn (Zhou et al., 2020)."""

from typing import Any

import gin
import tensorflow as tf

from tensor2robot.layers import TemporalEmbedding
from tensor2robot.research.vrgripper.embedding import Outputs, VRGripperEmbeddingModel
from tensor2robot.research.vrgripper.imitation import decoder_of
from tensor2robot.specs import TensorSpecStruct


@gin.configurable
class VRGripperEnvVisionTrialModel(VRGripperEmbeddingModel):
    """Condition episode 0 is the demonstration. A retrial model also reads episode 1, the trial.

    The label `success` says how the trial went. An episode that is not given is embedded as zeros,
    so a trial model's variables can warm-start a retrial model. With `share_tower`, the trial
    still has a tower of its own, of `embedding_tower_cls`.

    Args:
      retrial: Whether it reads the trial.
      num_mixture_components: Above 1, the decoder is an `MDNDecoder`.
      **kwargs: As in `VRGripperEmbeddingModel`.
    """

    def __init__(
        self, retrial: bool = False, num_mixture_components: int = 1, **kwargs: Any
    ) -> None:
        kwargs.setdefault("action_decoder_cls", decoder_of(num_mixture_components))
        super().__init__(**kwargs)
        self._is_retrial = retrial

    def _episode_label_specification(self, mode: str) -> TensorSpecStruct:
        specs = super()._episode_label_specification(mode)
        specs.success = self._steps(1, "success")
        return specs

    def create_network(self) -> dict[str, Any]:
        network = super().create_network() | {"embedding": self._create_embedding()}
        if self._is_retrial:
            network["trial_embedding"] = TemporalEmbedding(self._embed_size)
        if self._is_retrial and self._shares_tower:
            network["trial_tower"] = self._embedding_tower_cls()
        return network

    def _embed_episodes(self, features: Any, mode: str) -> tf.Tensor:
        steps = self._watch(features, mode) + ([] if self._shares_tower else self._states(features))
        return tf.nn.l2_normalize(self.network["embedding"](tf.concat(steps, -1)), -1)

    def _embed_task(self, episodes: tf.Tensor, features: Any, labels: Any, mode: str) -> tf.Tensor:
        demo = _episode(episodes, 0)
        trial = tf.zeros_like(demo)
        if self._is_retrial:
            tried = {key: _episode(v, 1) for key, v in features.items()}
            steps = self._see("trial_tower", tried, mode) or self._watch(tried, mode)
            steps += self._states(tried)
            steps += [2 * _episode(labels["success"], 1) - 1, self._at_each_step(demo)]
            found = tf.nn.l2_normalize(self.network["trial_embedding"](tf.concat(steps, -1)), -1)
            trial = tf.where(tf.shape(episodes)[1] > 1, found, trial)
        return tf.concat([demo, trial], -1)

    def _demonstrated(self, outputs: Outputs) -> tf.Tensor:
        return outputs["condition_embedding"][:, :1]


def _episode(tasks: tf.Tensor, number: int) -> tf.Tensor:
    """That episode of each of [N, C, ...] tasks, or zeros if C is too small."""
    return tf.reduce_sum(tasks[:, number : number + 1], 1)


@gin.configurable
class VRGripperEnvSimpleTrialModel(VRGripperEnvVisionTrialModel):
    """The same from state: its one feature is `full_state_pose`, of `state_size` numbers.

    Args:
      state_size: The length of that feature.
      **kwargs: As in `VRGripperEnvVisionTrialModel`.
    """

    def __init__(self, state_size: int = 32, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._state_size = state_size

    def _episode_feature_specification(self, mode: str) -> TensorSpecStruct:
        return TensorSpecStruct(full_state_pose=self._steps(self._state_size, "full_state_pose"))
