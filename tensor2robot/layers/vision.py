"""Images to vectors: a spatial softmax, a tower with its head, and residual networks."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot.errors import ConfigError, SpecError, check_choice
from tensor2robot.layers.configurable import configurable_layer

_NORMALIZERS = {
    None: lambda: keras.layers.Activation("linear"),
    "layer": lambda: keras.layers.GroupNormalization(groups=1),
    "channels": keras.layers.LayerNormalization,
    "batch": keras.layers.BatchNormalization,
}
_READOUTS = ("points", "features", "maps")
_ACTIVATIONS = {"relu": tf.nn.relu, "sin": tf.sin}
_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}


def create_normalizer(name: str | None) -> Any:
    """Statistics are over an example ("layer"), one position ("channels") or a "batch"."""
    return _NORMALIZERS[check_choice("normalizer", name, _NORMALIZERS)]()


def film(maps: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
    """(1 + γ) x + β, for [B, H, W, C] maps and [B, C] parameters (Perez et al., 2018)."""
    return (1 + gamma)[:, None, None] * maps + beta[:, None, None]


def pixel_positions(maps: tf.Tensor) -> tf.Tensor:
    """The (x, y) of each pixel of [B, H, W, C] maps, row by row, from −1 to 1: [H · W, 2]."""
    _, height, width, _ = maps.shape
    grid = np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height))
    return tf.constant(np.stack(grid, -1).reshape(-1, 2), maps.dtype)


def attention_rows(maps: tf.Tensor) -> tf.Tensor:
    """Each channel's softmax over its pixels: [B · C, H · W]."""
    _, height, width, _ = maps.shape
    return tf.nn.softmax(tf.reshape(tf.transpose(maps, [0, 3, 1, 2]), [-1, height * width]))


class SpatialSoftmax(keras.layers.Layer):
    """The expected image position of each channel: Σ softmax(map)ᵢⱼ · (xⱼ, yᵢ).

    [B, H, W, C] maps give [B, 2C] points, interleaved as x₁, y₁, x₂, …. Both coordinates run from
    −1 to 1, x along the width and y down the height.

    >>> maps = np.zeros((1, 3, 3, 1), np.float32)
    >>> maps[0, 0, 2] = 100
    >>> SpatialSoftmax()(maps).numpy()
    array([[ 1., -1.]], dtype=float32)
    """

    def call(self, maps: tf.Tensor) -> tf.Tensor:
        return tf.reshape(attention_rows(maps) @ pixel_positions(maps), [-1, 2 * maps.shape[-1]])

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return input_shape[0], 2 * input_shape[-1]


@configurable_layer
class VisionTower(keras.layers.Layer):
    """Blocks of convolution, norm, FiLM and ReLU, then a 1×1 convolution and a spatial softmax.

    It takes [B, H, W, C] images in [0, 1] and, optionally, [B, `film_size`] FiLM parameters: every
    block's γ, then every block's β. The defaults are those of Finn et al. (2017).

    Args:
      filter_size: Of the unpadded convolutions: one size, or one for each block.
      strides: One for each block.
      num_channels: Of the blocks: one number, or one for each.
      num_output_maps: The channels of the last convolution.
      normalizer: One name, or one for each block: "layer" (over all of an example), "channels" (at
        each pixel), "batch" or None.
      normalize_maps: Whether a norm and a ReLU follow the last convolution too.
      tilt_gain: Above 0, each map gains a learned slope of about this size, so that it can prefer a
        side of the image.
      readout: "points": where each map attends, [B, 2 · maps]. "features": what it attends to, as
        a mean of the last block, [B, maps · channels]. "maps": the maps themselves.
      weight_regularization: The L2 penalty on kernels.
      activation: One name, or one for each block: "relu" or "sin". A first block of sines gives
        Fourier features, whose dot product is greatest between like colours from the start.
    """

    def __init__(
        self,
        filter_size: int | Sequence[int] = 3,
        strides: Sequence[int] = (2, 2, 1, 1, 1),
        num_channels: int | Sequence[int] = 32,
        num_output_maps: int = 32,
        normalizer: str | Sequence[str | None] | None = "layer",
        normalize_maps: bool = True,
        tilt_gain: float = 0.0,
        readout: str = "points",
        weight_regularization: float = 1e-5,
        activation: str | Sequence[str] = "relu",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.readout = check_choice("VisionTower.readout", readout, _READOUTS)
        sizes = _for_each_block("filter_size", filter_size, strides)
        channels = _for_each_block("num_channels", num_channels, strides)
        norms = _for_each_block("normalizer", normalizer, strides)
        penalty = keras.regularizers.L2(weight_regularization) if weight_regularization else None

        names = _for_each_block("activation", activation, strides)
        self._activations = tuple(check_choice("activation", n, _ACTIVATIONS) for n in names)
        conv = functools.partial(keras.layers.Conv2D, kernel_regularizer=penalty)
        blocks = zip(channels, sizes, strides, norms, names, strict=True)
        self.convs = [conv(*shape, **_starting_values(norm, name)) for *shape, norm, name in blocks]
        self.norms = [create_normalizer(norm) for norm in norms]
        self.maps = conv(num_output_maps, 1, 1, use_bias=False)
        self.maps_norm = create_normalizer(norms[-1]) if normalize_maps else None
        self.tilt = keras.layers.Dense(num_output_maps, use_bias=False) if tilt_gain else None
        self.softmax = SpatialSoftmax() if readout == "points" else None
        self.film_size, self._tilt_gain = 2 * sum(channels), tilt_gain

    def call(self, images: tf.Tensor, film_params: Any = None, training: Any = None) -> tf.Tensor:
        """Returns the readout for `images` and `film_params`. `training` is for batch norm."""
        x = 4 * images - 2
        blocks = zip(
            self.convs, self.norms, self._split(film_params), self._activations, strict=True
        )
        for conv, norm, modulation, activation in blocks:
            x = norm(conv(x), training=training)
            x = _ACTIVATIONS[activation](film(x, *modulation) if modulation else x)
        maps = self.maps(x)
        if self.maps_norm is not None:
            maps = tf.nn.relu(self.maps_norm(maps, training=training))
        if self.tilt is not None:
            slopes = self.tilt(self._tilt_gain * pixel_positions(maps))
            maps += tf.reshape(slopes, maps.shape[1:])
        if self.softmax is not None:
            return self.softmax(maps)
        return maps if self.readout == "maps" else _pool_by_attention(maps, x)

    def _split(self, film_params: Any) -> list[Any]:
        """Each block's (γ, β), or None."""
        if film_params is None:
            return [None] * len(self.convs)
        if list(film_params.shape[1:]) != [self.film_size]:
            raise SpecError(
                f"VisionTower: expected FiLM parameters of shape [batch, {self.film_size}], "
                f"found {film_params.shape}"
            )
        parts = tf.split(film_params, [conv.filters for conv in self.convs] * 2, -1)
        return list(zip(parts[: len(self.convs)], parts[len(self.convs) :], strict=True))


def _starting_values(normalizer: str | None, activation: str) -> dict[str, Any]:
    uniform = keras.initializers.RandomUniform
    if activation == "sin":
        frequencies = keras.initializers.VarianceScaling(3.0)
        return {"kernel_initializer": frequencies, "bias_initializer": uniform(-math.pi, math.pi)}
    # Without a bias, a colour and a paler shade of it would look alike after a norm at each pixel.
    return {"use_bias": normalizer in (None, "channels"), "bias_initializer": uniform(-0.5, 0.5)}


def _pool_by_attention(maps: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
    _, height, width, count = maps.shape
    weights = tf.reshape(attention_rows(maps), [-1, count, height * width])
    pooled = weights @ tf.reshape(features, [-1, height * width, features.shape[-1]])
    return tf.reshape(pooled, [-1, count * features.shape[-1]])


def _for_each_block(name: str, value: Any, strides: Sequence[int]) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * len(strides)
    if len(values) != len(strides) or not values:
        raise ConfigError(
            f"VisionTower.{name}: expected one value, or one for each of the strides "
            f"{list(strides)}; found {value!r}"
        )
    return values


@configurable_layer
class PoseHead(keras.layers.Layer):
    """Appends a learned vector to [..., D] inputs, and applies dense layers with norm and ReLU.

    Under MAML, that vector lets a gradient step set the first layer's bias independently of its
    kernel: the bias transformation of Finn et al. (2017).

    Args:
      num_outputs: Of a last, linear layer. None: there is none, as before an `ActionDecoder`.
      hidden_dim: The width of the other layers.
      num_layers: How many of those there are.
      normalizer: "channels" (layer norm over the last axis), "batch" or None.
      bias_transform_size: The length of the learned vector.
    """

    def __init__(
        self,
        num_outputs: int | None = None,
        hidden_dim: int = 100,
        num_layers: int = 2,
        normalizer: str | None = "channels",
        bias_transform_size: int = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._size = bias_transform_size
        self.hidden = [keras.layers.Dense(hidden_dim) for _ in range(num_layers)]
        self.norms = [create_normalizer(normalizer) for _ in range(num_layers)]
        self.linear = None if num_outputs is None else keras.layers.Dense(num_outputs)

    def build(self, input_shape: Any) -> None:
        if self._size:
            start = keras.initializers.Constant(0.01)
            self.bias_transform = self.add_weight(name="b", shape=(self._size,), initializer=start)

    def call(self, x: tf.Tensor, training: Any = None) -> tf.Tensor:
        """Returns the last layer's output for `x`. `training` is for batch norm."""
        if self._size:
            x = tf.concat([x, tf.ones_like(x[..., :1]) * self.bias_transform], -1)
        for dense, norm in zip(self.hidden, self.norms, strict=True):
            x = tf.nn.relu(norm(dense(x), training=training))
        return x if self.linear is None else self.linear(x)


@configurable_layer
class ResNet(keras.layers.Layer):
    """A pre-activation residual network (He et al., 2016), with FiLM.

    It takes [B, H, W, C] images in [0, 1] and, optionally, a [B, E] `embedding` to modulate by.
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
