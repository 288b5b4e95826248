"""BC-Z's network: a FiLM ResNet and a head for each part of the pose."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tensor2robot.layers import ResNet, SpatialSoftmax, configurable_layer


@configurable_layer
class MultiHeadMLP(keras.layers.Layer):
    """Takes [B, D] features, and returns a [B, waypoints, size] tensor for each of `action_sizes`.

    Args:
      action_sizes: Each gets an MLP of its own.
      num_waypoints: How many future poses to predict.
      fc_layers: The MLPs' hidden widths.
      stop_gradient_future_waypoints: Whether the waypoints after the first come from other MLPs,
        whose gradients do not reach the features.
    """

    def __init__(
        self,
        action_sizes: Sequence[int],
        num_waypoints: int = 1,
        fc_layers: Sequence[int] = (100, 100),
        stop_gradient_future_waypoints: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        later = num_waypoints - 1 if stop_gradient_future_waypoints else 0
        self._sizes, self._count = tuple(action_sizes), num_waypoints

        def mlp(outputs: int) -> Any:
            hidden = [keras.layers.Dense(width, "relu") for width in fc_layers]
            return keras.Sequential([*hidden, keras.layers.Dense(outputs)])

        self.first = [mlp(size * (num_waypoints - later)) for size in action_sizes]
        self.later = [mlp(size * later) for size in action_sizes if later]

    def call(self, features: tf.Tensor) -> list[tf.Tensor]:
        parts = [mlp(features) for mlp in self.first]
        for number, mlp in enumerate(self.later):
            parts[number] = tf.concat([parts[number], mlp(tf.stop_gradient(features))], -1)
        return [
            tf.reshape(x, [-1, self._count, n]) for x, n in zip(parts, self._sizes, strict=True)
        ]


@configurable_layer
class FilmResNetTorso(keras.layers.Layer):
    """Takes images, the task and any other condition, and returns the features for the heads.

    Args:
      resnet_cls: Makes the `ResNet`, which the condition modulates.
      num_points: 0: the features are the mean of its last maps, and the whole condition modulates
        it, as in the paper. Otherwise the task alone does, and the features are this many
        spatial-softmax points, beside the rest of the condition and a summary of the task.
      task_units: The size of that summary.
    """

    def __init__(
        self,
        resnet_cls: Callable[[], Any] = ResNet,
        num_points: int = 0,
        task_units: int = 16,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.resnet = resnet_cls()
        self.points = self.task = None
        if num_points:
            self.points = keras.Sequential([keras.layers.Dense(num_points), SpatialSoftmax()])
            self.task = keras.layers.Dense(task_units)

    def call(
        self, images: tf.Tensor, task: tf.Tensor, others: list[tf.Tensor], training: Any = None
    ) -> tf.Tensor:
        if self.points is None or self.task is None:
            condition = tf.concat([task, *others], -1)
            return self.resnet(images, embedding=condition, training=training)["final_reduce_mean"]
        maps = self.resnet(images, embedding=task, training=training)["pre_final_pool"]
        return tf.concat([self.points(maps), self.task(task), *others], -1)
