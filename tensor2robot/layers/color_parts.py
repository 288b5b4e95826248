"""An image encoder that needs no training: where each colour is."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot.layers.configurable import check_sizes, configurable_layer
from tensor2robot.layers.pretrained.feature_cache import FeatureCache, can_cache

_FLOOR = 0.03  # Added before the logarithm, so that noise in the dark stays small.
_GREY = 0.05  # Added to every channel, so that a dark pixel has no hue to speak of.
_BRIGHTNESS = 0.2  # Shading changes a surface's brightness and not its hue, so that counts little.
_FITTED_WIDTH, _START_WIDTH = 0.15, 0.3
_UNKNOWN = 1e-3  # The weight of "no part", which takes a colour that is unlike them all.
_FEW_PIXELS = 2.0  # A part that has fewer is hardly seen, and its centre fades to the middle.
_LIGHT_WIDTHS = (0.3, 0.2, 0.12, 0.08)
_LIGHT_PIXELS, _FIT_PIXELS = 300, 15_000
_NO_COLOR = 10.0  # No pixel is near it, so until `fit` every gain is 1.
_CACHE_BYTES = 2**26
# The powers of x and y in each moment.
_POWERS = (0, 0), (1, 0), (0, 1), (2, 0), (0, 2), (1, 1)
_SKEW_POWERS = (3, 0), (2, 1), (1, 2), (0, 3)


@configurable_layer
class ColorParts(keras.layers.Layer):
    """Cuts a picture into parts by colour, and says where each part is and how large.

    Each pixel is shared among a palette's nearest colours. A part becomes its centre, the square
    root of its area, its spread across and down, and its slant, all of which move smoothly with
    the objects. Before that, each channel gets the gain that best matches the picture to its usual
    colours, which undoes a change of light. `fit` finds the colours in some pictures, and training
    can refine them. With `trainable=False`, training measures each picture only once.

    >>> images = np.zeros((1, 9, 9, 3), np.float32)
    >>> images[0, :3, 6:] = 1, 0, 0
    >>> encoder = ColorParts(num_parts=2, num_palettes=1)
    >>> encoder.fit(images)
    >>> parts = encoder(images).numpy().reshape(2, 6)
    >>> parts[parts[:, 2].argmin(), :2].round(1)  # The smaller part is at the top right.
    array([ 0.6, -0.6], dtype=float32)

    Args:
      num_parts: The colours in a palette.
      num_palettes: How many palettes, found apart, each describe the picture. The output is
        [batch, num_palettes × num_parts × `numbers_per_part`].
      skew: Whether a part has its four third moments too, which tell one end from the other.
    """

    avoids_xla = True  # On a CPU, XLA takes dozens of times as long over its pixels.

    def __init__(
        self, num_parts: int = 16, num_palettes: int = 2, skew: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_sizes("ColorParts", num_parts=num_parts, num_palettes=num_palettes)
        self.num_parts, self.num_palettes = num_parts, num_palettes
        self.skew, self.numbers_per_part = skew, len(_POWERS) + skew * len(_SKEW_POWERS)
        self._cache = FeatureCache(_CACHE_BYTES)

    def build(self, input_shape: Any) -> None:
        self.colors = self.add_weight(
            name="colors",
            shape=(self.num_palettes, self.num_parts, 3),
            initializer=keras.initializers.RandomUniform(0, 1.4),
        )
        self.usual_colors = self.add_weight(
            name="usual_colors",
            shape=(self.num_parts, 3),
            initializer=keras.initializers.Constant(_NO_COLOR),
            trainable=False,
        )
        start = keras.initializers.Constant(math.log(_START_WIDTH))
        self.log_width = self.add_weight(name="log_width", shape=(), initializer=start)
        super().build(input_shape)

    def fit(self, images: np.ndarray, seed: int = 0) -> None:
        """Finds the palettes in [N, H, W, C] pictures from 0 to 1, by k-means."""
        if not self.built:
            self.build(images.shape)
        random, pixels = np.random.default_rng(seed), images.reshape(-1, images.shape[-1])

        draws = random.integers(len(pixels), size=(self.num_palettes + 1, _FIT_PIXELS))
        drawn = (pixels[draws] * np.ones(3)).astype(np.float32)
        hues = np.asarray(_to_hues(tf.constant(drawn[1:].swapaxes(1, 2))))
        self.colors.assign(np.stack([_cluster(own.T, self.num_parts, random) for own in hues]))
        self.usual_colors.assign(_cluster(np.log(drawn[0] + _FLOOR), self.num_parts, random))
        self.log_width.assign(np.float32(math.log(_FITTED_WIDTH)))

    def call(self, images: tf.Tensor, use_cache: bool = False) -> tf.Tensor:
        weights, images = self._read_weights(), tf.cast(images, tf.float32)

        def measure(images: tf.Tensor) -> tf.Tensor:
            parts = _measure_parts(images, self.skew, *weights)
            return tf.reshape(parts, [-1, self.compute_output_shape([None])[1]])

        if use_cache and not self.trainable_weights and can_cache(images):
            return self._cache(measure, weights, images)
        return measure(images)

    def share_pixels(self, images: np.ndarray) -> np.ndarray:
        """Each pixel's share in each part: [batch, height, width, palettes, parts]."""
        odds, totals = _match_colors(tf.constant(images, tf.float32), *self._read_weights())
        shape = *images.shape[:3], self.num_palettes, self.num_parts
        return np.moveaxis(np.asarray(odds) / np.asarray(totals), -1, 1).reshape(shape)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return input_shape[0], self.num_palettes * self.num_parts * self.numbers_per_part

    def _read_weights(self) -> list[tf.Tensor]:
        weights = self.colors, self.usual_colors, self.log_width
        return [tf.cast(tf.convert_to_tensor(weight), tf.float32) for weight in weights]


# Below, pixels lie along the last axis, which makes every op several times quicker.


@tf.function(autograph=False)  # An export calls it from many graphs, and so traces it only once.
def _measure_parts(images: tf.Tensor, skew: bool, *weights: tf.Tensor) -> tf.Tensor:
    height, width = images.shape[1:3]
    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j].reshape(2, -1)
    basis = tf.constant(
        np.stack([x**i * y**j for i, j in _POWERS + skew * _SKEW_POWERS]), tf.float32
    )
    odds, totals = _match_colors(images, *weights)
    sums = tf.matmul(odds, basis / totals, transpose_b=True)
    area, moments = sums[..., :1], sums[..., 1:] / (sums[..., :1] + _FEW_PIXELS)
    centers = moments[..., :2]
    spreads = tf.sqrt(tf.nn.relu(moments[..., 2:4] - centers * centers) + 1e-4)
    slant = moments[..., 4:5] - centers[..., :1] * centers[..., 1:]
    slant *= tf.math.rsqrt(tf.reduce_sum(spreads * spreads, -1, keepdims=True))
    numbers = [centers, 2 * tf.sqrt(area / (height * width) + 1e-6), spreads, slant]
    return tf.concat([*numbers, _measure_skew(sums)] if skew else numbers, -1)


def _measure_skew(sums: tf.Tensor) -> tf.Tensor:
    """The third moments about a part's centre, in units of its size. A faint part's fade."""
    area = sums[..., :1]
    _, x, y, xx, yy, xy, xxx, xxy, xyy, yyy = tf.split(sums / (area + 1e-6), 10, -1)
    moments = [
        xxx - 3 * x * xx + 2 * x * x * x,
        xxy - y * xx - 2 * x * xy + 2 * x * x * y,
        xyy - x * yy - 2 * y * xy + 2 * x * y * y,
        yyy - 3 * y * yy + 2 * y * y * y,
    ]
    scale = tf.math.rsqrt(tf.nn.relu(xx - x * x + yy - y * y) / 2 + 1e-3)
    return tf.tanh(tf.concat(moments, -1) * scale * scale * scale) * area / (area + _FEW_PIXELS)


def _match_colors(
    images: tf.Tensor, colors: tf.Tensor, usual_colors: tf.Tensor, log_width: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The [batch, palettes, parts, pixels] odds of each part, and their total with "no part"."""
    count, channels = images.shape[1] * images.shape[2], images.shape[3]
    pixels = tf.transpose(tf.reshape(images, [-1, count, channels]), [0, 2, 1])
    pixels = tf.concat([pixels] * (3 // channels), 1)
    hues = _to_hues(pixels * _find_gains(pixels, usual_colors))
    odds = _compare_colors(hues, tf.reshape(colors, [-1, 3]), tf.exp(log_width))
    odds = tf.reshape(odds, [-1, *colors.shape[:2], count])
    return odds, tf.reduce_sum(odds, 2, keepdims=True) + _UNKNOWN


def _to_hues(pixels: tf.Tensor) -> tf.Tensor:
    """[batch, 3, pixels] colours at one brightness, with a little of their own."""
    pixels += _GREY
    square = tf.reduce_mean(pixels * pixels, 1, keepdims=True)
    return pixels * tf.math.rsqrt(square) + _BRIGHTNESS / 2 * tf.math.log(square)


def _compare_colors(points: tf.Tensor, colors: tf.Tensor, width: Any) -> tf.Tensor:
    """The [batch, K, N] Gaussians between [batch, 3, N] points and [K, 3] colours."""
    # −|x − c|² / 2w² as one product with (x, |x|², 1), which is far quicker than broadcasting.
    squares = tf.reduce_sum(colors * colors, 1, keepdims=True)
    rows = tf.concat([2 * colors, -tf.ones_like(squares), -squares], 1) / (2 * width * width)
    own = tf.reduce_sum(points * points, 1, keepdims=True)
    logits = tf.matmul(rows[None], tf.concat([points, own, tf.ones_like(own)], 1))
    return tf.exp(tf.maximum(logits, -30.0))  # Any smaller number would be slow to multiply.


def _find_gains(pixels: tf.Tensor, colors: tf.Tensor) -> tf.Tensor:
    """The [batch, 3, 1] gains that bring some of the pixels nearest to the usual colours."""
    step = max(1, pixels.shape[2] // _LIGHT_PIXELS) | 1  # Odd, so as to take no single column.
    some, gains = pixels[:, :, ::step], tf.ones_like(pixels[:, :, :1])
    for width in _LIGHT_WIDTHS:
        lit = some * gains
        logs = tf.math.log(lit + _FLOOR)
        odds = _compare_colors(logs, colors, width)
        total = tf.reduce_sum(odds, 1, keepdims=True)
        gaps = (tf.matmul(tf.transpose(colors)[None], odds) - total * logs) / (total + 0.01)
        slopes = total / (total + 0.01) * lit / (lit + _FLOOR)
        curvature = tf.reduce_sum(slopes * slopes, 2, keepdims=True) + 1
        gains *= tf.exp(tf.reduce_sum(gaps * slopes, 2, keepdims=True) / curvature)
    return tf.stop_gradient(gains)


def _cluster(points: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """k-means++, whose seeds favour rare colours, and only a few steps, which keep them."""
    centers = [points[random.integers(len(points))]]
    nearest = np.full(len(points), np.inf)
    for _ in range(count - 1):
        nearest = np.minimum(nearest, np.square(points - centers[-1]).sum(1) + 1e-12)
        centers.append(points[random.choice(len(points), p=nearest / nearest.sum())])
    found = np.array(centers)
    for _ in range(4):
        owners = (np.square(found).sum(1) - 2 * points @ found.T).argmin(1)
        for owner in np.unique(owners):
            found[owner] = points[owners == owner].mean(0)
    return found
