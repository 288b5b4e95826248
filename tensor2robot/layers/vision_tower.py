"""Images to a short vector."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tensor2robot.errors import ConfigError, SpecError, check_choice
from tensor2robot.layers.configurable import configurable_layer
from tensor2robot.layers.film import film
from tensor2robot.layers.normalizers import create_normalizer
from tensor2robot.layers.spatial_softmax import SpatialSoftmax, attention_rows, pixel_positions

_READOUTS = ("points", "features", "maps")
_ACTIVATIONS = {"relu": tf.nn.relu, "sin": tf.sin}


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
      **kwargs: For the Keras layer.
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
        return maps if self.readout == "maps" else _attended(maps, x)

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


def _attended(maps: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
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
