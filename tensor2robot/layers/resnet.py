"""Pre-activation residual networks (He et al., 2016), with FiLM."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.layers.configurable import configurable_layer
from tensor2robot.layers.film import film

_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}


@configurable_layer
class ResNet(keras.layers.Layer):
    """Takes [B, H, W, C] images in [0, 1] and, optionally, a [B, E] `embedding` to modulate by.

    It returns a dict of `initial_conv`, `initial_max_pool`, `block_layer1` onwards,
    `pre_final_pool` (the last maps, after norm and ReLU) and their mean, `final_reduce_mean`.

    Each block has its own linear map from the embedding to γ and β, which follow its last batch
    norm. They start at zero, so a network warm-started from one without them computes the same.

    Args:
      resnet_size: 18, 34, 50, 101, 152 or 200. From 50, the blocks are bottlenecks.
      num_filters: Of the stem and the first stage. Each later stage doubles them.
      kernel_size: Of the stem.
      block_sizes: The number of blocks in each stage, in place of those of `resnet_size`.
      block_strides: Each stage's stride.
      weight_decay: The L2 penalty on kernels.
      momentum: Of batch norm's moving averages.
      **kwargs: For the Keras layer.

    Raises:
      ConfigError: If the size is unknown, or a stage has no block or no stride.
    """

    def __init__(
        self,
        resnet_size: int = 50,
        num_filters: int = 64,
        kernel_size: int = 7,
        block_sizes: Sequence[int] | None = None,
        block_strides: Sequence[int] = (1, 2, 2, 2),
        weight_decay: float = 0.0,
        momentum: float = 0.997,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        sizes = block_sizes or _BLOCKS[check_choice("ResNet.resnet_size", resnet_size, _BLOCKS)]
        if len(block_strides) < len(sizes) or min(sizes) < 1:
            raise ConfigError(
                "ResNet: expected 1 or more blocks and a stride for each stage, found the blocks "
                f"{list(sizes)} and the strides {list(block_strides)}"
            )
        parts = _Parts(weight_decay, momentum)
        self.stem = parts.conv(num_filters, kernel_size, 2)
        self.pool = keras.layers.MaxPooling2D(3, 2, "same")
        self.stages = [
            [
                ResidualBlock(parts, num_filters << stage, None if n else stride, resnet_size >= 50)
                for n in range(size)
            ]
            for stage, (size, stride) in enumerate(zip(sizes, block_strides, strict=False))
        ]
        self.norm = parts.norm()

    def call(
        self, images: tf.Tensor, embedding: Any = None, training: Any = None
    ) -> dict[str, tf.Tensor]:
        """Returns the end points for `images` and an `embedding`. `training` is for batch norm."""
        found = {"initial_conv": self.stem(4 * images - 2)}
        x = found["initial_max_pool"] = self.pool(found["initial_conv"])
        for number, stage in enumerate(self.stages, start=1):
            for block in stage:
                x = block(x, embedding=embedding, training=training)
            found[f"block_layer{number}"] = x
        maps = tf.nn.relu(self.norm(x, training=training))
        return found | {"pre_final_pool": maps, "final_reduce_mean": tf.reduce_mean(maps, [1, 2])}


class _Parts:
    """Makes a network's convolutions and norms, all with the same settings."""

    def __init__(self, weight_decay: float, momentum: float) -> None:
        self._penalty = keras.regularizers.L2(weight_decay) if weight_decay else None
        self._momentum = momentum

    def conv(self, filters: int, size: int, stride: int) -> Any:
        options = {"use_bias": False, "kernel_regularizer": self._penalty}
        return keras.layers.Conv2D(filters, size, stride, "same", **options)

    def norm(self) -> Any:
        return keras.layers.BatchNormalization(momentum=self._momentum, epsilon=1e-5)


class ResidualBlock(keras.layers.Layer):
    """A stage's first block has a `stride`, and projects its shortcut."""

    def __init__(
        self, parts: _Parts, filters: int, stride: int | None, is_bottleneck: bool
    ) -> None:
        super().__init__()
        shapes = [(filters, 3, stride or 1), (filters, 3, 1)]
        if is_bottleneck:
            shapes = [(filters, 1, 1), shapes[0], (4 * filters, 1, 1)]
        self.norms = [parts.norm() for _ in shapes]
        self.convs = [parts.conv(*shape) for shape in shapes]
        self.projection = parts.conv(shapes[-1][0], 1, stride) if stride else None
        self.film = keras.layers.Dense(2 * filters, kernel_initializer="zeros")

    def build(self, input_shape: Any) -> None:
        """Parts build as they are first called, and `film` may never be."""

    def call(self, inputs: tf.Tensor, embedding: Any = None, training: Any = None) -> tf.Tensor:
        x = tf.nn.relu(self.norms[0](inputs, training=training))
        shortcut = inputs if self.projection is None else self.projection(x)
        x = self.convs[0](x)
        for number in range(1, len(self.convs)):
            x = self.norms[number](x, training=training)
            if embedding is not None and number == len(self.convs) - 1:
                x = film(x, *tf.split(self.film(embedding), 2, -1))
            x = self.convs[number](tf.nn.relu(x))
        return shortcut + x
