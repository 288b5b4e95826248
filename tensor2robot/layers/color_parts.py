"""An image encoder that needs no training: where each colour is."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor2robot.layers.configurable import check_sizes, configurable_layer

_FLOOR = 0.03  # Added before the logarithm, so that noise in the dark stays small.
# Shading changes a surface's brightness and not its hue, so brightness counts half.
_METRIC = (np.eye(3) - 1 / 6).astype(np.float32)
_FITTED_WIDTH, _START_WIDTH = 0.1, 0.3
_UNKNOWN = 1e-3  # The weight of "no part", which takes a colour that is unlike them all.
_FEW_PIXELS = 2.0  # A part that has fewer is hardly seen, and its centre fades to the middle.
_LIGHT_WIDTHS = (0.3, 0.2, 0.12, 0.12)
_LIGHT_PIXELS, _FIT_PIXELS = 300, 15_000
NUMBERS_PER_PART = 5


@configurable_layer
class ColorParts(keras.layers.Layer):
    """Cuts a picture into parts by colour, and says where each part is and how large.

    Each pixel is shared among a palette's nearest colours. A part becomes its centre, the square
    root of its area, and its spread across and down, all of which move smoothly with the objects.
    Before that, each channel gets the gain that best matches the picture to the palette, which
    undoes a change of light. `fit` finds the colours in some pictures. Training can refine them.

    >>> images = np.zeros((1, 9, 9, 3), np.float32)
    >>> images[0, :3, 6:] = 1, 0, 0
    >>> encoder = ColorParts(num_parts=2, num_palettes=1)
    >>> encoder.fit(images)
    >>> parts = encoder(images).numpy().reshape(2, 5)
    >>> parts[parts[:, 2].argmin(), :2].round(1)  # The smaller part is at the top right.
    array([ 0.6, -0.6], dtype=float32)

    Args:
      num_parts: The colours in a palette.
      num_palettes: How many palettes, found apart, each describe the picture. The output is
        [batch, num_palettes × num_parts × 5].
    """

    def __init__(self, num_parts: int = 16, num_palettes: int = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_sizes("ColorParts", num_parts=num_parts, num_palettes=num_palettes)
        self.num_parts, self.num_palettes = num_parts, num_palettes

    def build(self, input_shape: Any) -> None:
        self.colors = self.add_weight(
            name="colors",
            shape=(self.num_palettes, self.num_parts, 3),
            initializer=keras.initializers.RandomUniform(math.log(0.1), 0),
        )
        start = keras.initializers.Constant(math.log(_START_WIDTH))
        self.log_width = self.add_weight(name="log_width", shape=(), initializer=start)
        super().build(input_shape)

    def fit(self, images: np.ndarray, seed: int = 0) -> None:
        """Finds the palettes in [N, H, W, C] pictures from 0 to 1, by k-means."""
        if not self.built:
            self.build(images.shape)
        random, pixels = np.random.default_rng(seed), images.reshape(-1, images.shape[-1])
        palettes = []
        for _ in range(self.num_palettes):
            drawn = pixels[random.integers(len(pixels), size=_FIT_PIXELS)] * np.ones(3, np.float32)
            palettes.append(_cluster(np.log(drawn + _FLOOR) @ _METRIC, self.num_parts, random))
        self.colors.assign((np.stack(palettes) @ np.linalg.inv(_METRIC)).astype(np.float32))
        self.log_width.assign(np.float32(math.log(_FITTED_WIDTH)))

    def call(self, images: tf.Tensor) -> tf.Tensor:
        height, width = images.shape[1:3]
        y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j].reshape(2, -1)
        basis = tf.constant(np.stack([np.ones_like(x), x, y, x * x, y * y], 1), tf.float32)
        sums = tf.matmul(self.share_pixels(images), basis[None], transpose_a=True)
        area, moments = sums[..., :1], sums[..., 1:] / (sums[..., :1] + _FEW_PIXELS)
        centers = moments[..., :2]
        spreads = tf.sqrt(tf.nn.relu(moments[..., 2:] - centers * centers) + 1e-4)
        sizes = 2 * tf.sqrt(area / (height * width) + 1e-6)
        parts = tf.concat([centers, sizes, spreads], -1)
        parts = tf.reshape(parts, [-1, self.num_palettes, self.num_parts + 1, NUMBERS_PER_PART])
        return tf.reshape(parts[:, :, :-1], [-1, self.compute_output_shape([None])[1]])

    def share_pixels(self, images: tf.Tensor) -> tf.Tensor:
        """Each pixel's share in a palette's parts and then in none: [batch, pixels, shares]."""
        count = images.shape[1] * images.shape[2]
        pixels = tf.reshape(tf.cast(images, tf.float32), [-1, count, images.shape[-1]])
        if images.shape[-1] == 1:
            pixels = tf.concat([pixels] * 3, -1)
        colors = tf.cast(tf.convert_to_tensor(self.colors), tf.float32)
        logs = tf.math.log(pixels * _find_gains(pixels, colors[0]) + _FLOOR)
        width = tf.exp(tf.cast(tf.convert_to_tensor(self.log_width), tf.float32))
        shares = _share(tf.reshape(logs, [-1, 3]) @ _METRIC, colors @ _METRIC, width, _UNKNOWN)
        return tf.reshape(shares, [-1, count, self.num_palettes * (self.num_parts + 1)])

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return input_shape[0], self.num_palettes * self.num_parts * NUMBERS_PER_PART


def _share(points: tf.Tensor, palettes: tf.Tensor, width: Any, unknown: float) -> tf.Tensor:
    """Gaussian shares of [N, 3] points in [P, K, 3] colours and in none, as [N × P, K + 1]."""
    # −|x − c|² / 2w² as one product with (x, |x|², 1), which is far quicker than broadcasting.
    squares = tf.reduce_sum(palettes * palettes, -1, keepdims=True)
    rows = tf.concat([2 * palettes, -tf.ones_like(squares), -squares], -1) / (2 * width * width)
    none = np.tile(np.array([0, 0, 0, 0, math.log(unknown)], np.float32), (palettes.shape[0], 1, 1))
    rows = tf.reshape(tf.concat([rows, none], 1), [-1, 5])
    own = tf.reduce_sum(points * points, -1, keepdims=True)
    logits = tf.matmul(tf.concat([points, own, tf.ones_like(own)], -1), rows, transpose_b=True)
    return tf.nn.softmax(tf.reshape(logits, [-1, palettes.shape[1] + 1]))


def _find_gains(pixels: tf.Tensor, palette: tf.Tensor) -> tf.Tensor:
    """The [batch, 1, 3] gains that bring some of the pixels nearest to their colours."""
    step = max(1, pixels.shape[1] // _LIGHT_PIXELS) | 1  # Odd, so as to take no single column.
    some, gains = pixels[:, ::step], tf.ones_like(pixels[:, :1])
    for width in _LIGHT_WIDTHS:
        lit = some * gains
        logs = tf.math.log(lit + _FLOOR)
        shares = _share(tf.reshape(logs, [-1, 3]), palette[None], width, 0.01)[:, :-1]
        known = tf.reshape(tf.reduce_sum(shares, -1), [-1, some.shape[1], 1])
        gaps = tf.reshape(shares @ palette, [-1, some.shape[1], 3]) - known * logs
        slopes = known * lit / (lit + _FLOOR)
        total = tf.reduce_sum(slopes * slopes, 1, keepdims=True) + 1
        gains *= tf.exp(tf.reduce_sum(gaps * slopes, 1, keepdims=True) / total)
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
