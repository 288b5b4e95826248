"""Grasp2Vec's two towers (Jang et al., 2018), and their preprocessing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.layers import ResNet
from tensor2robot.models import AbstractT2RModel
from tensor2robot.preprocessors import AbstractPreprocessor, ImagePreprocessor
from tensor2robot.research.grasp2vec.losses import NPairsLoss
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct

Outputs = dict[str, tf.Tensor]

_RECORD_KEYS = {
    "pregrasp_image": "image",
    "postgrasp_image": "postgrasp_image",
    "goal_image": "present_image",
}
_PAPER_TOWER = functools.partial(ResNet, resnet_size=50, block_sizes=(3, 4, 6))


@gin.configurable
class Grasp2VecPreprocessor(ImagePreprocessor):
    """An `ImagePreprocessor` that flips. Both scenes share a crop and a flip, to be comparable.

    Args:
      input_size: The (height, width) in records, or a dict of them by feature key.
      crop_size: What to cut from that, in the same form.
      **kwargs: As in `ImagePreprocessor`.
    """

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
      **kwargs: As in `AbstractT2RModel`.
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
