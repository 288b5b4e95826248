"""The base of policies that are told their task by an embedding of its episodes."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any

import gin
import keras
import tensorflow as tf

from tensor2robot import meta_learning
from tensor2robot.layers import (
    ActionDecoder,
    TemporalEmbedding,
    VisionTower,
    compute_embedding_contrastive_loss,
)
from tensor2robot.models import AdaptiveT2RModel
from tensor2robot.preprocessors import AbstractPreprocessor
from tensor2robot.research.vrgripper.episodes import VRGripperModel, motion
from tensor2robot.specs import TensorSpecStruct

Outputs = dict[str, tf.Tensor]

_GAIN = 12.0  # An embedding has unit length, so its entries are small beside the 1 of FiLM.


@gin.configurable
class VRGripperEmbeddingModel(VRGripperModel, AdaptiveT2RModel):
    """Embeds a task's condition episodes once, and gives that to the policy at every step.

    Args:
      action_decoder_cls: Makes the action head, given its size.
      fc_embed_size: The length of an episode's embedding.
      embed_loss_weight: Of the contrastive loss between the tasks of a batch.
      ignore_embedding: A control: the policy is given zeros.
      use_film: Whether the embedding modulates the policy's tower too.
      embedding_tower_cls: Makes the tower that looks at the condition episodes.
      embed_motion: Whether that tower's outputs lose their mean over the episode, and are scaled to
        unit size. The embedding is then of what moved, and starts to learn far sooner.
      meta_preprocessor_cls: `MAMLPreprocessorV2` for a task generator, or
        `FixedLenMetaExamplePreprocessor` for MetaExample records.
      share_tower: Whether the policy's own tower, a `RegionTower`, looks at the demonstrations. An
        embedding is then its features of what moved ahead, and FiLM scales each channel by its own
        entry. With no weights between the two, matching carries over to unseen objects.
        `fc_embed_size` must be the tower's `num_channels`.
    """

    def __init__(
        self,
        action_decoder_cls: Callable[[int], ActionDecoder],
        fc_embed_size: int = 32,
        embed_loss_weight: float = 0.0,
        ignore_embedding: bool = False,
        use_film: bool = False,
        embedding_tower_cls: Callable[..., Any] = VisionTower,
        embed_motion: bool = False,
        meta_preprocessor_cls: Callable[..., Any] = meta_learning.MAMLPreprocessorV2,
        share_tower: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._decoder_cls, self._embed_size = action_decoder_cls, fc_embed_size
        self._embed_loss_weight, self._ignores = embed_loss_weight, ignore_embedding
        self._uses_film, self._embedding_tower_cls = use_film, embedding_tower_cls
        self._embeds_motion, self._meta_preprocessor_cls = embed_motion, meta_preprocessor_cls
        self._shares_tower = share_tower

    @abc.abstractmethod
    def _embed_episodes(self, features: Any, mode: str) -> tf.Tensor:
        """[B, T, ...] episodes to [B, `fc_embed_size`], of unit length."""

    @abc.abstractmethod
    def _embed_task(self, episodes: tf.Tensor, features: Any, labels: Any, mode: str) -> tf.Tensor:
        """[N, C, ...] condition episodes, and their embeddings, to [N, size]. C may be 0."""

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        specs = self._episode_feature_specification(mode), self._episode_label_specification(mode)
        return meta_learning.create_maml_feature_spec(*specs)

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        return meta_learning.create_maml_label_spec(self._episode_label_specification(mode))

    @functools.cached_property
    def sample_preprocessor(self) -> AbstractPreprocessor:
        return (self.preprocessor_cls or self.default_preprocessor_cls)(
            model_feature_specification_fn=self._episode_feature_specification,
            model_label_specification_fn=self._episode_label_specification,
        )

    @functools.cached_property
    def preprocessor(self) -> AbstractPreprocessor:
        return self._meta_preprocessor_cls(base_preprocessor=self.sample_preprocessor)

    @property
    def serving_preprocessor(self) -> AbstractPreprocessor:
        return meta_learning.MAMLPreprocessorV2(self.sample_preprocessor)

    def create_network(self) -> dict[str, Any]:
        size = self._episode_label_specification("train")["action"].shape[-1]
        network = {
            **(
                {}
                if self._shares_tower
                else self._create_tower("embedding_tower", self._embedding_tower_cls)
            ),
            **self._create_tower("tower", self._tower_cls),
            "head": self._head_cls(),
            "decoder": self._decoder_cls(size),
        }
        if self._uses_film and "tower" in network:
            room = network["tower"].film_size - self._embed_size
            network["film"] = (
                keras.layers.Lambda(
                    lambda x: tf.pad(_GAIN * x[:, : self._embed_size], [[0, 0], [0, room]])
                )
                if self._shares_tower
                else keras.layers.Dense(network["tower"].film_size)
            )
        return network

    def _create_embedding(self) -> keras.layers.Layer:
        """The layer from a demonstration's [B, T, size] steps to its embedding."""
        if self._shares_tower:  # The last frame's moments along y.
            return keras.layers.Lambda(
                lambda x: tf.reshape(x[:, -1], [-1, 2, self._embed_size])[:, 1]
            )
        return TemporalEmbedding(self._embed_size)

    def adapt_fn(self, features: Any, labels: Any = None) -> Outputs:
        features, labels = ({k: v[None] for k, v in (s or {}).items()} for s in (features, labels))
        episodes = self._embed_side(features, "infer")
        return {"embedding": self._embed_task(episodes, features, labels, "infer")[0]}

    def act_fn(self, state: Outputs, features: Any) -> Outputs:
        size = tf.shape(next(iter(features.values())))[0]
        outputs = self._act(tf.tile(state["embedding"][None], [size, 1]), features, "infer")
        return {"inference_output": outputs["inference_output"]}

    def inference_network_fn(
        self, features: Any, labels: Any, mode: str, config: Any = None, params: Any = None
    ) -> Outputs:
        shown, asked = features.condition, dict(features.inference.features)
        episodes = self._embed_side(dict(shown.features), mode)
        task = self._embed_task(episodes, dict(shown.features), shown.labels, mode)
        tiled = tf.tile(task[:, None], [1, tf.shape(next(iter(asked.values())))[1], 1])
        outputs = meta_learning.multi_batch_apply(self._act, 2, tiled, asked, mode)
        outputs["condition_embedding"] = episodes
        if mode != "infer" and self._embed_loss_weight:
            outputs["inference_embedding"] = self._embed_side(asked, mode)
        return outputs

    def _watch(self, features: Any, mode: str) -> list[tf.Tensor]:
        if self._shares_tower:
            seen = self._see("tower", features, mode, moments=True)
        else:
            seen = self._see("embedding_tower", features, mode)
        if not self._embeds_motion:
            return seen
        return [
            tf.nn.l2_normalize(motion(x), [1, 2], 1e-8) * math.prod(x.shape[1:]) ** 0.5
            for x in seen
        ]

    def _embed_side(self, features: Any, mode: str) -> tf.Tensor:
        count = tf.shape(next(iter(features.values())))[1]
        if mode == "infer":  # oneDNN gives the convolution of no episodes the wrong shape.
            room = [[0, 0], [0, tf.maximum(1 - count, 0)]]
            features = {k: _padded(v, room) for k, v in features.items()}
        embeddings = meta_learning.multi_batch_apply(self._embed_episodes, 2, features, mode)
        return embeddings[:, :count] if mode == "infer" else embeddings

    def _act(self, embedding: tf.Tensor, features: Any, mode: str) -> Outputs:
        embedding = 0 * embedding if self._ignores else embedding
        film = self.network["film"](embedding) if "film" in self.network else None
        inputs = [*self._see("tower", features, mode, film), *self._states(features)]
        inputs.append(self._at_each_step(embedding))
        return self._decode(self.network["head"](tf.concat(inputs, -1), training=mode == "train"))

    def _decode(self, hidden: tf.Tensor) -> Outputs:
        params = self.network["decoder"](hidden)
        return {"inference_output": self.network["decoder"].action(params), "dist_params": params}

    def model_train_fn(
        self, features: Any, labels: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> tuple[tf.Tensor, Outputs]:
        loss = self.network["decoder"].loss(inference_outputs["dist_params"], labels.action)
        parts = {"bc_loss": loss}
        if self._embed_loss_weight:
            parts["embed_loss"] = compute_embedding_contrastive_loss(
                inference_outputs["inference_embedding"], self._demonstrated(inference_outputs)
            )
            loss += self._embed_loss_weight * parts["embed_loss"]
        return loss, parts

    def _demonstrated(self, outputs: Outputs) -> tf.Tensor:
        """The embeddings of those condition episodes that show the task done well."""
        return outputs["condition_embedding"]


def _padded(tensor: tf.Tensor, room: list[Any]) -> tf.Tensor:
    """Adds zeros along the first two axes."""
    padded = tf.pad(tensor, room + [[0, 0]] * (len(tensor.shape) - 2))
    return tf.ensure_shape(padded, [tensor.shape[0], None, *tensor.shape[2:]])
