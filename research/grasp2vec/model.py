"""Grasp2Vec (Jang et al., 2018): two towers, and losses that make φ(pre) − φ(post) ≈ ψ(goal)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

from tensor2robot.layers import ResNet, configurable_layer, triplet_semihard_loss
from tensor2robot.models import AbstractT2RModel, Outputs, weighted_mean
from tensor2robot.preprocessors import AbstractPreprocessor, ImagePreprocessor
from tensor2robot.research.regions import RegionTower
from tensor2robot.research.regions.finding import IS_FOUND, PLACE
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct


@configurable_layer
class RegionMaps(keras.layers.Layer):
    """Embeds each region of a picture in `size` numbers, and spreads those over the cells around.

    The mean of the maps is the sum of the embeddings, as Grasp2Vec's arithmetic would have it.
    """

    def __init__(self, size: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tower, self.embedding = RegionTower(readout="regions"), keras.layers.Dense(size)

    def call(self, images: tf.Tensor, training: Any = None) -> dict[str, tf.Tensor]:
        regions, features = self.tower(images, training=training)
        embeddings = tf.nn.l2_normalize(self.embedding(features), -1)
        return {"pre_final_pool": spread(regions, embeddings, *images.shape[1:3])}


def spread(regions: tf.Tensor, values: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Maps with a cell for every fourth pixel, and [B, K, C] `values` at their regions' places."""
    x, y = tf.unstack(regions[:, None, :, PLACE], axis=-1)
    rows, columns = (
        tf.nn.softmax(-tf.square((np.linspace(-1, 1, n, dtype=np.float32)[:, None] - z) * n / 2), 1)
        * n
        for z, n in ((y, (height + 3) // 4), (x, (width + 3) // 4))
    )
    weights = rows[:, :, None] * columns[:, None] * regions[:, None, None, :, IS_FOUND]
    cells = tf.reshape(weights, [-1, rows.shape[1] * columns.shape[1], regions.shape[1]]) @ values
    return tf.reshape(cells, [-1, rows.shape[1], columns.shape[1], values.shape[-1]])


@gin.configurable
def NPairsLoss(
    pregrasp: tf.Tensor,
    goal: tf.Tensor,
    postgrasp: tf.Tensor,
    non_negativity_constraint: bool = False,
    scale: float = 1.0,
    regularization: float = 0.0005,
    cosine_scale: float | None = None,
) -> tf.Tensor:
    """The cross-entropy of picking each difference's own goal from the batch, and the reverse.

    Args:
      pregrasp: The scenes' embeddings before the grasps, [B, size].
      goal: The grasped objects'.
      postgrasp: The scenes' after.
      non_negativity_constraint: Whether the differences pass through a ReLU.
      scale: The logits are this times the dot products.
      regularization: Each direction adds this times the two mean squared norms.
      cosine_scale: Adds the same cross-entropy of this multiple of the cosines, since retrieval
        ranks by cosine and heat maps by dot product.
    """
    change = tf.nn.relu(pregrasp - postgrasp) if non_negativity_constraint else pregrasp - postgrasp
    loss = _matching_loss(change, goal, scale)
    if cosine_scale is not None:
        rows, columns = tf.nn.l2_normalize(change, -1), tf.nn.l2_normalize(goal, -1)
        loss += _matching_loss(rows, columns, cosine_scale)
    return loss + 2 * regularization * tf.reduce_mean(tf.reduce_sum(change**2 + goal**2, -1))


def _matching_loss(rows: tf.Tensor, columns: tf.Tensor, scale: float) -> tf.Tensor:
    logits = scale * tf.matmul(rows, columns, transpose_b=True)
    own = tf.linalg.diag_part(logits)
    return sum(tf.reduce_mean(tf.reduce_logsumexp(logits, axis) - own) for axis in (0, 1))


@gin.configurable
def TripletLoss(
    pregrasp: tf.Tensor, goal: tf.Tensor, postgrasp: tf.Tensor, margin: float = 3.0
) -> tf.Tensor:
    """`triplet_semihard_loss` over the normalised differences and goals."""
    embeddings = tf.nn.l2_normalize(tf.concat([pregrasp - postgrasp, goal], 0), -1)
    return triplet_semihard_loss(tf.tile(tf.range(tf.shape(goal)[0]), [2]), embeddings, margin)


@gin.configurable
def L2ArithmeticLoss(
    pregrasp: tf.Tensor, goal: tf.Tensor, postgrasp: tf.Tensor, mask: Any = None
) -> tf.Tensor:
    """The mean of ‖pre − goal − post‖², over the examples whose `mask` is 1."""
    return weighted_mean(tf.reduce_sum(tf.square(pregrasp - goal - postgrasp), -1), mask)


@gin.configurable
def CosineArithmeticLoss(
    pregrasp: tf.Tensor, goal: tf.Tensor, postgrasp: tf.Tensor, mask: Any = None
) -> tf.Tensor:
    """The mean of 1 − cos(pre − post, goal), over the examples whose `mask` is 1."""
    change, goal = (tf.nn.l2_normalize(x, -1) for x in (pregrasp - postgrasp, goal))
    return weighted_mean(1 - tf.reduce_sum(change * goal, -1), mask)


_RECORD_KEYS = {
    "pregrasp_image": "image",
    "postgrasp_image": "postgrasp_image",
    "goal_image": "present_image",
}
_PAPER_TOWER = functools.partial(ResNet, resnet_size=50, block_sizes=(3, 4, 6))


@gin.configurable
class Grasp2VecPreprocessor(ImagePreprocessor):
    """An `ImagePreprocessor` that flips. Both scenes share a crop and a flip, to be comparable."""

    def __init__(
        self, input_size: Any = (512, 640), crop_size: Any = (472, 472), **kwargs: Any
    ) -> None:
        flips: dict[str, Any] = {"flip_left_right": True, "flip_up_down": True}
        super().__init__(input_size=input_size, crop_size=crop_size, **(flips | kwargs))


@gin.configurable
class Grasp2VecModel(AbstractT2RModel):
    """Embeds scenes and grasped objects, with no labels.

    It outputs `{pre,post,goal}_spatial`, a tower's last maps; `{pre,post,goal}_vector`, their
    means; and `heatmap`, the goal's dot product with each place of the scene before the grasp.

    Args:
      scene_size: The (height, width) of the images before and after a grasp.
      goal_size: Of the image of what was grasped.
      embedding_loss_fn: Takes the three vectors: pre, goal and post.
      tower_cls: Makes each of the two towers. None: ResNet-50 up to its third stage.
      sparsity_weight: Of a loss on the scene's mean activation. Differences of scenes leave the
        background's embedding free; this takes it to zero, so that heat maps peak on objects.
      image_format: In records: "jpeg", or "png", which keeps the colours of small objects.
    """

    def __init__(
        self,
        scene_size: Sequence[int] = (472, 472),
        goal_size: Sequence[int] = (472, 472),
        embedding_loss_fn: Callable[..., tf.Tensor] = NPairsLoss,
        tower_cls: Callable[[], Any] | None = None,
        sparsity_weight: float = 0.0,
        image_format: str = "jpeg",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._sparsity_weight, self._format = sparsity_weight, image_format
        self.scene_size, self.goal_size = scene_size, goal_size
        self._loss_fn, self._tower_cls = embedding_loss_fn, tower_cls or _PAPER_TOWER

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        specs = TensorSpecStruct()
        for key, name in _RECORD_KEYS.items():
            shape = (*(self.goal_size if key == "goal_image" else self.scene_size), 3)
            specs[key] = ExtendedTensorSpec(shape, tf.float32, name=name, data_format=self._format)
        return specs

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        return TensorSpecStruct()

    @property
    def default_preprocessor_cls(self) -> Callable[..., AbstractPreprocessor]:
        return Grasp2VecPreprocessor

    def create_network(self) -> dict[str, Any]:
        return {"scene": self._tower_cls(), "goal": self._tower_cls()}

    def inference_network_fn(
        self, features: Any, labels: Any, mode: str, config: Any = None, params: Any = None
    ) -> Outputs:
        def maps(tower: str, images: tf.Tensor) -> tf.Tensor:
            return self.network[tower](images, training=mode == "train")["pre_final_pool"]

        scenes = tf.concat([features.pregrasp_image, features.postgrasp_image], 0)
        pre, post = tf.split(maps("scene", scenes), 2)
        spatial = {"pre": pre, "post": post, "goal": maps("goal", features.goal_image)}
        outputs = {f"{name}_spatial": x for name, x in spatial.items()}
        outputs |= {f"{name}_vector": tf.reduce_mean(x, [1, 2]) for name, x in spatial.items()}
        return outputs | {"heatmap": tf.reduce_sum(pre * outputs["goal_vector"][:, None, None], -1)}

    def model_train_fn(
        self, features: Any, labels: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> tf.Tensor:
        pre, goal, post = (inference_outputs[f"{name}_vector"] for name in ("pre", "goal", "post"))
        return self._loss_fn(pre, goal, post) + self._sparsity_weight * tf.reduce_mean(pre)
