"""A tower that attends to a picture's regions, where `VisionTower` attends to its pixels."""

import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.errors import check_choice
from tensor2robot.layers import configurable_layer
from tensor2robot.layers.configurable import check_sizes
from tensor2robot.layers.pretrained.feature_cache import FeatureCache, can_cache
from tensor2robot.research.regions import finding

_READOUTS = ("points", "regions")
_CACHE_BYTES = 2**28


@configurable_layer
class RegionTower(keras.layers.Layer):
    """Finds regions, gives each sine features of its colour and outline, and attends among them.

    It stands in for a `VisionTower`, and takes the same arguments when called. Finding regions is
    not learned, so in training each picture goes through that once. Regions that look alike have
    features with a large dot product from the start, and training learns what alike should mean.

    Args:
      num_regions: The most that a picture can have. Smaller ones are not seen.
      num_channels: Of a region's features, which FiLM modulates.
      num_output_maps: How many softmaxes over the regions there are.
      num_place_channels: More features, which tell where a region is.
      noise: Added to colours and outlines in training. Unlike objects differ by about 1.
      readout: "points": where each map attends, [B, 2 · maps]. "regions": the rows of
        `find_regions`, and all their features.
    """

    def __init__(
        self,
        num_regions: int = 6,
        num_channels: int = 128,
        num_output_maps: int = 4,
        num_place_channels: int = 0,
        noise: float = 0.0,
        readout: str = "points",
        **kwargs: Any,
    ) -> None:
        check_sizes("RegionTower", num_regions=num_regions, num_channels=num_channels)
        super().__init__(**kwargs)
        check_choice("RegionTower.readout", readout, _READOUTS)
        self._count = num_regions
        # One step of these sizes is about the difference between two unlike objects.
        self._gains = np.zeros(finding.NUM_COLUMNS, np.float32)
        self._gains[finding.COLOR] = 2.0
        self._gains[finding.SIZE], self._gains[finding.OUTLINE] = 2.0, 4.0
        self.metric = keras.layers.Dense(
            finding.NUM_COLUMNS, use_bias=False, kernel_initializer="identity"
        )
        self.looks = _phases(num_channels, 1.0)
        self.places = _phases(num_place_channels, 3.0) if num_place_channels else None
        has_maps = readout == "points"
        self.maps = keras.layers.Dense(num_output_maps, use_bias=False) if has_maps else None
        self._noise = noise
        self.film_size = 2 * (num_channels + num_place_channels)

    def _describe(self, images: tf.Tensor, training: Any) -> tuple[tf.Tensor, tf.Tensor]:
        is_cached = training and can_cache(images)
        find = functools.partial(finding.find_regions, count=self._count)
        regions = (
            _cache(self._count)(find, [], images) if is_cached else find(tf.stop_gradient(images))
        )
        x = regions * self._gains
        if training and self._noise:
            noise = tf.random.stateless_normal(tf.shape(x), randomness.next_seed())
            x += self._noise * np.sign(self._gains) * noise
        return regions, tf.sin(self.looks(self.metric(x)))

    def moments(self, images: tf.Tensor, training: Any = None) -> tf.Tensor:
        """[B, 2 · channels]: each channel's sum over the regions of its value times x, then y.

        Only what moves changes them.
        """
        regions, x = self._describe(images, training)
        sums = tf.matmul(regions[..., finding.PLACE], x, transpose_a=True)
        return tf.reshape(sums, [-1, 2 * x.shape[-1]])

    def call(self, images: tf.Tensor, film_params: Any = None, training: Any = None) -> Any:
        """The readout for [B, H, W, 3] `images` and `film_params`: every γ, then every β."""
        regions, x = self._describe(images, training)
        places = regions[..., finding.PLACE]
        if self.places is not None:
            x = tf.concat([x, tf.sin(self.places(places))], -1)
        if film_params is not None:
            gamma, beta = tf.split(film_params[:, None], 2, -1)
            x = tf.nn.relu((1 + gamma) * x + beta)
        if self.maps is None:
            return regions, x
        logits = self.maps(x) - 1e4 * (1 - regions[..., finding.IS_FOUND, None])
        attention = tf.nn.softmax(tf.transpose(logits, [0, 2, 1]))
        return tf.reshape(attention @ places, [-1, 2 * attention.shape[1]])


@functools.cache
def _cache(num_regions: int) -> FeatureCache:
    """Towers share it, since a model's often see the same pictures."""
    return FeatureCache(_CACHE_BYTES)


def _phases(count: int, frequency: float) -> keras.layers.Dense:
    return keras.layers.Dense(
        count,
        kernel_initializer=keras.initializers.RandomNormal(stddev=frequency),
        bias_initializer=keras.initializers.RandomUniform(-math.pi, math.pi),
    )
