"""The symmetries of a wrist camera and a parallel gripper, as data augmentation."""

from typing import Any

import gin
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.preprocessors import ImagePreprocessor, flip_examples


@gin.configurable
class MirroringPreprocessor(ImagePreprocessor):
    """In training, mirrors half of `GraspEnv`'s transitions across, and half up and down."""

    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        if mode == "train":
            size = tf.shape(features["state/image"])[0]
            flips = tf.random.stateless_uniform([size, 2], randomness.next_seed()) < 0.5
            for key in ("state/image", "next_state/image"):
                for flip, axis in zip(tf.unstack(flips, axis=1), (2, 1), strict=True):
                    features[key] = flip_examples(features[key], flip, axis)
            signs = tf.where(flips, -1.0, 1.0)
            features["action/world_vector"] *= tf.pad(signs, [[0, 0], [0, 1]], constant_values=1)
            features["action/vertical_rotation"] *= tf.reduce_prod(signs, 1, keepdims=True)
        return super()._preprocess_fn(features, labels, mode)
