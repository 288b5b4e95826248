"""BC-Z's preprocessing."""

from typing import Any

import gin
import tensorflow as tf

from tensor2robot.preprocessors import ImagePreprocessor
from tensor2robot.research.bcz.components import GRIPPER


@gin.configurable
class BCZPreprocessor(ImagePreprocessor):
    """An `ImagePreprocessor` that also prepares the gripper's label.

    Args:
      input_size: Of the recorded images. None: the model's.
      binarize_gripper: Whether the label becomes g > 0.4.
      rescale_gripper: In place of that, whether it becomes max(0, (g − 0.2) / 0.8).
      **kwargs: As in `ImagePreprocessor`.
    """

    def __init__(
        self,
        input_size: Any = (512, 640),
        binarize_gripper: bool = True,
        rescale_gripper: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size=input_size, **kwargs)
        self._binarizes, self._rescales = binarize_gripper, rescale_gripper

    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        key = f"future/{GRIPPER}"
        if labels is not None and key in labels:
            if self._rescales:
                labels[key] = tf.nn.relu((labels[key] - 0.2) / 0.8)
            elif self._binarizes:
                labels[key] = tf.cast(labels[key] > 0.4, tf.float32)
        return super()._preprocess_fn(features, labels, mode)
