"""A picture's patches of one colour: where each is, and what it looks like however it is turned."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

_RINGS, _HARMONICS = (0.35, 0.8, 1.2, 1.6), 7
_RING_WIDTH = 0.25  # Like the rings, in units of a region's root-mean-square radius.
_REACH = 11  # An outline is of the pixels within this many of the centre.
_FEWEST_PIXELS = 12

# The columns of a region.
IS_FOUND, PLACE, COLOR, SIZE, OUTLINE = 0, slice(1, 3), slice(3, 6), slice(6, 7), slice(7, None)
NUM_COLUMNS = 7 + len(_RINGS) * _HARMONICS


def find_regions(images: tf.Tensor, count: int = 6, contrast: float = 0.25) -> tf.Tensor:
    """Describes the largest patches of one colour that stand out from each picture's background.

    Args:
      images: [B, H, W, 3] floats.
      count: How many regions to return, the largest first.
      contrast: How far from the commonest colour a pixel must be, as a share of its length.
        Neighbours belong together if they differ by less than half of that.

    Returns:
      [B, count, 35]. The columns are 1, the centre's (x, y) from −1 to 1, the mean colour, the
      logarithm of the radius in pixels, and the outline: the strengths of 7 harmonics around each
      of 4 rings. Turning, mirroring and scaling leave an outline as it is. Spare rows are zeros.
    """
    _, height, width, _ = images.shape
    labels = tf.reshape(_labels(images, contrast), [-1, height * width])
    slots, size = height * width + 1, tf.shape(labels)[0]
    numbered = labels + slots * tf.range(size)[:, None]
    areas = tf.math.unsorted_segment_sum(tf.minimum(labels, 1), numbered, size * slots)
    areas, largest = tf.math.top_k(tf.reshape(areas, [-1, slots]), count)
    is_found = tf.cast(areas >= _FEWEST_PIXELS, tf.float32)[..., None]

    masks = tf.cast(tf.equal(labels[:, None], largest[..., None]), tf.float32)
    masks *= is_found / tf.cast(tf.maximum(areas, 1), tf.float32)[..., None]
    pixels = np.indices((height, width), np.float32)[::-1].reshape(2, -1).T
    centres, colors = masks @ pixels, masks @ tf.reshape(images, [-1, height * width, 3])
    places = 2 * centres / [width - 1, height - 1] - 1
    shapes = _shapes(tf.reshape(labels, [-1, height, width]), largest, centres)
    return is_found * tf.concat([is_found, places, colors, *shapes], -1)


@functools.cache
def region_finder(count: int) -> Callable[[np.ndarray], np.ndarray]:
    """A function from one uint8 picture to the rows of `find_regions` that are not spare."""
    traced = tf.function(lambda x: find_regions(tf.cast(x[None], tf.float32) / 255, count)[0])

    def find(image: np.ndarray) -> np.ndarray:
        rows = traced(image).numpy()
        return rows[rows[:, IS_FOUND] > 0]

    return find


def unlikeness(images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each pixel's distance from its picture's commonest colour, and that colour's length."""
    step = max(1, min(images.shape[1:3]) // 6)
    sample = images[:, step // 2 :: step, step // 2 :: step]
    sample = tf.reshape(sample, [-1, sample.shape[1] * sample.shape[2], 3])
    is_near = _length(sample[:, None] - sample[:, :, None]) <= 0.15 * _length(sample)[..., None]
    near = tf.cast(is_near, sample.dtype)
    most = tf.gather(near, tf.argmax(tf.reduce_sum(near, -1), -1, tf.int32), batch_dims=1)
    common = (most[:, None] @ sample / tf.reduce_sum(most, -1)[:, None, None])[:, None]
    return _length(images - common), _length(common)


def _length(colors: tf.Tensor) -> tf.Tensor:
    # A product is several times as fast as a sum over so short an axis.
    return tf.sqrt(tf.tensordot(tf.square(colors), tf.ones(3), 1))


def _labels(images: tf.Tensor, contrast: float) -> tf.Tensor:
    """[B, H, W]: 0 for the background, and for a region one more than its last pixel's index."""
    _, height, width, _ = images.shape
    distance, brightness = unlikeness(images)
    limit = contrast * brightness
    # Only the few pixels that stand out are worked on, as one list for the whole batch.
    pixels = tf.where(tf.reshape(distance > limit, [-1]))[:, 0]
    pixels, size = tf.cast(pixels, tf.int32), tf.size(distance)
    own = tf.range(tf.size(pixels))
    rows, columns = pixels // width % height, pixels % width
    ways = [
        (rows > 0, -width),
        (rows < height - 1, width),
        (columns > 0, -1),
        (columns < width - 1, 1),
    ]
    beside = tf.stack([tf.where(fits, pixels + step, pixels) for fits, step in ways])
    colors = tf.reshape(images, [-1, 3])
    gaps = _length(tf.gather(colors, beside) - tf.gather(colors, pixels))
    others = tf.gather(tf.scatter_nd(pixels[:, None], own + 1, [size]), beside) - 1
    limits = tf.gather(tf.reshape(limit, [-1]), pixels // (height * width)) / 2
    joined = tf.where((others >= 0) & (gaps < limits), others, own)

    def spread(labels: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        x = tf.maximum(labels, tf.reduce_max(tf.gather(labels, joined), 0))
        x = tf.gather(x, x)  # Taking the label of the pixel that it names doubles a label's reach.
        return x, tf.reduce_any(tf.not_equal(x, labels))

    last = tf.while_loop(lambda _, has_changed: has_changed, spread, (own, True))[0]
    labels = tf.scatter_nd(pixels[:, None], tf.gather(pixels, last) % (height * width) + 1, [size])
    return tf.reshape(labels, [-1, height, width])


def _shapes(labels: tf.Tensor, wanted: tf.Tensor, centres: tf.Tensor) -> list[tf.Tensor]:
    """The [B, K, 1] sizes and [B, K, 28] outlines of the regions with the `wanted` labels."""
    _, height, width = labels.shape
    stride, side = width + 2 * _REACH, np.arange(2 * _REACH + 1, dtype=np.int32)
    offsets = np.stack(np.meshgrid(side, side), -1).reshape(-1, 2)
    offsets = offsets[np.hypot(*(offsets - _REACH).T) <= _REACH]
    padded = tf.pad(labels, [[0, 0], [_REACH, _REACH], [_REACH, _REACH]])
    padded = tf.reshape(padded, [-1, (height + 2 * _REACH) * stride])
    nearest = tf.round(centres)
    x, y = tf.unstack(tf.cast(nearest, tf.int32)[..., None], axis=2)
    around = tf.gather(padded, (y + offsets[:, 1]) * stride + x + offsets[:, 0], batch_dims=1)
    weights = tf.cast(tf.equal(around, wanted[..., None]), tf.float32)
    weights /= tf.maximum(tf.reduce_sum(weights, -1, keepdims=True), 1)

    x, y = tf.unstack((nearest - centres)[..., None] + np.float32(offsets.T - _REACH), axis=2)
    distances = tf.sqrt(x * x + y * y + 0.25)  # The centre itself points no way.
    radii = tf.sqrt(tf.reduce_sum(weights * distances**2, -1, keepdims=True) + 1e-6)
    off_ring = (distances / radii)[:, :, None] - np.array(_RINGS, np.float32)[:, None]
    rings = weights[:, :, None] * tf.exp(-tf.square(off_ring / _RING_WIDTH) / 2)
    x, y = x / distances, y / distances
    cosines, sines = [tf.ones_like(x)], [tf.zeros_like(x)]
    while len(sines) < _HARMONICS:
        cos, sin = cosines[-1], sines[-1]
        cosines.append(cos * x - sin * y)
        sines.append(cos * y + sin * x)
    real, imaginary = (tf.matmul(rings, tf.stack(w, 2), transpose_b=True) for w in (cosines, sines))
    outlines = tf.sqrt(real**2 + imaginary**2)
    return [
        tf.math.log(radii),
        tf.reshape(outlines, [-1, wanted.shape[1], len(_RINGS) * _HARMONICS]),
    ]
