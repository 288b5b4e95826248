"""Policies that are told their task by an embedding of its episodes: TEC and Watch-Try-Learn."""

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
    MDNDecoder,
    TemporalEmbedding,
    VisionTower,
    compute_embedding_contrastive_loss,
)
from tensor2robot.models import AdaptiveT2RModel, Outputs
from tensor2robot.preprocessors import AbstractPreprocessor
from tensor2robot.research.vrgripper.models import VRGripperModel, choose_decoder, subtract_mean
from tensor2robot.specs import TensorSpecStruct

_GAIN = 12.0  # An embedding has unit length, so its entries are small beside the 1 of FiLM.


@gin.configurable
class VRGripperEmbeddingModel(VRGripperModel, AdaptiveT2RModel):
    """Embeds a task's condition episodes once, and gives that to the policy at every step.

    Args:
      action_decoder_cls: Makes the action head, given its size.
      fc_embed_size: The length of an episode's embedding.
      embed_loss_weight: Of the contrastive loss between the tasks of a batch.
      ignore_embedding: A baseline: the policy is given zeros.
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
        network: dict[str, Any] = {}
        if not self._shares_tower:
            network |= self._create_tower("embedding_tower", self._embedding_tower_cls)
        network |= self._create_tower("tower", self._tower_cls)
        network |= {"head": self._head_cls(), "decoder": self._decoder_cls(size)}
        if self._uses_film and "tower" in network:
            room = network["tower"].film_size - self._embed_size
            if self._shares_tower:
                network["film"] = keras.layers.Lambda(
                    lambda x: tf.pad(_GAIN * x[:, : self._embed_size], [[0, 0], [0, room]])
                )
            else:
                network["film"] = keras.layers.Dense(network["tower"].film_size)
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
        condition, queries = features.condition, dict(features.inference.features)
        episodes = self._embed_side(dict(condition.features), mode)
        task = self._embed_task(episodes, dict(condition.features), condition.labels, mode)
        tiled = tf.tile(task[:, None], [1, tf.shape(next(iter(queries.values())))[1], 1])
        outputs = meta_learning.multi_batch_apply(self._act, 2, tiled, queries, mode)
        outputs["condition_embedding"] = episodes
        if mode != "infer" and self._embed_loss_weight:
            outputs["inference_embedding"] = self._embed_side(queries, mode)
        return outputs

    def _watch(self, features: Any, mode: str) -> list[tf.Tensor]:
        if self._shares_tower:
            seen = self._see("tower", features, mode, moments=True)
        else:
            seen = self._see("embedding_tower", features, mode)
        if not self._embeds_motion:
            return seen
        return [
            tf.nn.l2_normalize(subtract_mean(x), [1, 2], 1e-8) * math.prod(x.shape[1:]) ** 0.5
            for x in seen
        ]

    def _embed_side(self, features: Any, mode: str) -> tf.Tensor:
        count = tf.shape(next(iter(features.values())))[1]
        if mode == "infer":  # oneDNN gives the convolution of no episodes the wrong shape.
            room = [[0, 0], [0, tf.maximum(1 - count, 0)]]
            features = {k: _pad_episodes(v, room) for k, v in features.items()}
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
                inference_outputs["inference_embedding"],
                self._select_demonstrations(inference_outputs),
            )
            loss += self._embed_loss_weight * parts["embed_loss"]
        return loss, parts

    def _select_demonstrations(self, outputs: Outputs) -> tf.Tensor:
        """The embeddings of those condition episodes that show the task done well."""
        return outputs["condition_embedding"]


def _pad_episodes(tensor: tf.Tensor, room: list[Any]) -> tf.Tensor:
    """Adds zeros along the first two axes."""
    padded = tf.pad(tensor, room + [[0, 0]] * (len(tensor.shape) - 2))
    return tf.ensure_shape(padded, [tensor.shape[0], None, *tensor.shape[2:]])


@gin.configurable
class VRGripperEnvTecModel(VRGripperEmbeddingModel):
    """A task is the normalised mean of its demonstrations' embeddings, which need no actions.

    With a camera, only the frames are embedded.

    Args:
      action_decoder_cls: Makes the action head, given its size.
      num_waypoints: How many actions each step's label holds, end to end.
      predict_end_weight: Above 0, the weight of a loss on whether a step is one of the last two.
        That probability is then appended to `inference_output`.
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


@gin.configurable
class VRGripperEnvVisionTrialModel(VRGripperEmbeddingModel):
    """Condition episode 0 is the demonstration. A retrial model also reads episode 1, the trial.

    The label `success` says how the trial went. An episode that is not given is embedded as zeros,
    so a trial model's variables can warm-start a retrial model. With `share_tower`, the trial
    still has a tower of its own, of `embedding_tower_cls`.

    Args:
      retrial: Whether it reads the trial.
      num_mixture_components: Above 1, the decoder is an `MDNDecoder`.
    """

    def __init__(
        self, retrial: bool = False, num_mixture_components: int = 1, **kwargs: Any
    ) -> None:
        kwargs.setdefault("action_decoder_cls", choose_decoder(num_mixture_components))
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
        demo = _select_episode(episodes, 0)
        trial = tf.zeros_like(demo)
        if self._is_retrial:
            tried = {key: _select_episode(v, 1) for key, v in features.items()}
            steps = self._see("trial_tower", tried, mode) or self._watch(tried, mode)
            steps += self._states(tried)
            steps += [2 * _select_episode(labels["success"], 1) - 1, self._at_each_step(demo)]
            found = tf.nn.l2_normalize(self.network["trial_embedding"](tf.concat(steps, -1)), -1)
            trial = tf.where(tf.shape(episodes)[1] > 1, found, trial)
        return tf.concat([demo, trial], -1)

    def _select_demonstrations(self, outputs: Outputs) -> tf.Tensor:
        return outputs["condition_embedding"][:, :1]


def _select_episode(tasks: tf.Tensor, number: int) -> tf.Tensor:
    """That episode of each of [N, C, ...] tasks, or zeros if C is too small."""
    return tf.reduce_sum(tasks[:, number : number + 1], 1)


@gin.configurable
class VRGripperEnvSimpleTrialModel(VRGripperEnvVisionTrialModel):
    """The same from state: its one feature is `full_state_pose`, of `state_size` numbers."""

    def __init__(self, state_size: int = 32, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._state_size = state_size

    def _episode_feature_specification(self, mode: str) -> TensorSpecStruct:
        return TensorSpecStruct(full_state_pose=self._steps(self._state_size, "full_state_pose"))
