"""Crops, flips and distortions of lists of image batches, each [batch, ..., height, width, depth].

Every example has its own draw, which all its frames and all the batches in the list share. Pixel
noise alone is drawn afresh for each frame. Seeds come from `randomness.next_seed`.
"""

from collections.abc import Sequence
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.randomness import next_seed

Images = Sequence[tf.Tensor]


def RandomCropImages(
    images: Images, input_shape: Sequence[int], target_shape: Sequence[int]
) -> list[tf.Tensor]:
    """Crops each example at a random place. Shapes start with (height, width)."""
    _margins(images, input_shape, target_shape)
    position = draw_crop_positions(images[0])
    return [crop_at(image, position, target_shape) for image in images]


def CenterCropImages(
    images: Images, input_shape: Sequence[int], target_shape: Sequence[int]
) -> list[tf.Tensor]:
    """Crops the middle. Shapes start with (height, width)."""
    top, left = (margin // 2 for margin in _margins(images, input_shape, target_shape))
    height, width = target_shape[:2]
    return [image[..., top : top + height, left : left + width, :] for image in images]


def CustomCropImages(
    images: Images,
    input_shape: Sequence[int],
    target_shape: Sequence[int],
    target_locations: Sequence[tf.Tensor],
) -> list[tf.Tensor]:
    """Crops around given pixels, moving a crop inwards where it would cross the border.

    `target_locations` has a [batch, 2] tensor of (row, column) centres for each of `images`.
    """
    margins = _margins(images, input_shape, target_shape)
    half = [size // 2 for size in target_shape[:2]]
    return [
        _crop(image, tf.clip_by_value(tf.cast(centres, tf.int32) - half, 0, margins), target_shape)
        for image, centres in zip(images, target_locations, strict=True)
    ]


def draw_crop_positions(image: tf.Tensor) -> tf.Tensor:
    """Returns [batch, 2] fractions, so that images of different sizes can share a crop."""
    return tf.random.stateless_uniform([tf.shape(image)[0], 2], next_seed())


def crop_at(image: tf.Tensor, position: tf.Tensor, size: Sequence[int]) -> tf.Tensor:
    """Crops each example at its fraction of the way down and across."""
    margins = tf.constant(_margins([image], image.shape[-3:], size))
    corners = tf.cast(position * tf.cast(margins + 1, tf.float32), tf.int32)
    return _crop(image, tf.minimum(corners, margins), size)


def _crop(image: tf.Tensor, corners: tf.Tensor, size: Sequence[int]) -> tf.Tensor:
    shape = [*image.shape[:-3], *size[:2], image.shape[-1]]
    for side in (0, 1):
        pixels = corners[:, side, None] + tf.range(size[side])
        image = tf.gather(image, pixels, axis=len(shape) - 3 + side, batch_dims=1)
    return tf.ensure_shape(image, shape)


def _margins(images: Images, input_shape: Sequence[int], target_shape: Sequence[int]) -> list[int]:
    size, crop = tuple(input_shape[:2]), tuple(target_shape[:2])
    for image in images:
        if len(image.shape) < 4 or not tf.TensorShape(size).is_compatible_with(image.shape[-3:-1]):
            raise SpecError(f"Expected a batch of {size} images to crop, found shape {image.shape}")
    if len(crop) != 2 or not all(0 < c <= s for c, s in zip(crop, size, strict=True)):
        raise ConfigError(f"Expected a crop (height, width) that fits in {size}, found {crop}")
    return [s - c for c, s in zip(crop, size, strict=True)]


@gin.configurable
def ApplyRandomFlips(
    images: Images | tf.Tensor, left_right: bool = True, up_down: bool = True
) -> Any:
    """Mirrors half of the examples along each chosen axis. Takes a list, or one batch."""
    if not isinstance(images, Sequence):
        return ApplyRandomFlips([images], left_right, up_down)[0]
    for axis in [-2] * left_right + [-3] * up_down:
        flip = _uniform(images[0], 0.0, 1.0) < 0.5
        images = [flip_examples(x, flip, axis) for x in images]
    return list(images)


def flip_examples(batch: tf.Tensor, flips: tf.Tensor, axis: int) -> tf.Tensor:
    """Reverses `axis` of those examples whose entry in the [B] booleans `flips` is true."""
    axis %= len(batch.shape)
    places = tf.range(batch.shape[axis] or tf.shape(batch)[axis])
    order = tf.where(flips[:, None], places[::-1], places)
    # One gather is several times quicker than choosing between the batch and its reverse.
    return tf.ensure_shape(tf.gather(batch, order, axis=axis, batch_dims=1), batch.shape)


@gin.configurable
def ApplyPhotometricImageDistortions(
    images: Images,
    random_brightness: bool = False,
    max_delta_brightness: float = 0.125,
    random_saturation: bool = False,
    lower_saturation: float = 0.5,
    upper_saturation: float = 1.5,
    random_hue: bool = False,
    max_delta_hue: float = 0.2,
    random_contrast: bool = False,
    lower_contrast: float = 0.5,
    upper_contrast: float = 1.5,
    random_noise_level: float = 0.0,
    random_noise_apply_probability: float = 0.5,
) -> list[tf.Tensor]:
    """Distorts float images in [0, 1], in the order of the arguments, and clips them to [0, 1].

    Each change is that of the `tf.image.adjust_*` function of its name, by a uniform amount. Grey
    images have no saturation or hue to change. The noise is Gaussian, its level the deviation.
    """
    _check_float(images, "ApplyPhotometricImageDistortions")
    images, first = list(images), images[0]
    if random_brightness:
        delta = _uniform(first, -max_delta_brightness, max_delta_brightness)
        images = [tf.clip_by_value(x + _per_example(delta, x), 0, 1) for x in images]
    if random_saturation or random_hue:
        bounds = (lower_saturation, upper_saturation) if random_saturation else (1.0, 1.0)
        factor = _uniform(first, *bounds)
        turn = _uniform(first, -max_delta_hue, max_delta_hue) * float(random_hue)
        images = [_recolor(x, factor, turn) if x.shape[-1] == 3 else x for x in images]
    if random_contrast:
        factor = _uniform(first, lower_contrast, upper_contrast)
        means = [tf.reduce_mean(x, [-3, -2], keepdims=True) for x in images]
        images = [m + (x - m) * _per_example(factor, x) for x, m in zip(images, means, strict=True)]
    if random_noise_level:
        chosen = _uniform(first, 0.0, 1.0) < random_noise_apply_probability
        images = [_add_noise(x, chosen, random_noise_level) for x in images]
    if random_contrast or random_noise_level:
        images = [tf.clip_by_value(x, 0, 1) for x in images]
    return images


def _recolor(image: tf.Tensor, factor: tf.Tensor, turn: tf.Tensor) -> tf.Tensor:
    hue, saturation, value = tf.unstack(tf.image.rgb_to_hsv(image), axis=-1)
    hue = (hue + _per_example(turn, hue)) % 1.0
    saturation = tf.clip_by_value(saturation * _per_example(factor, saturation), 0, 1)
    return tf.image.hsv_to_rgb(tf.stack([hue, saturation, value], axis=-1))


@gin.configurable
def ApplyDepthImageDistortions(
    depth_images: Images,
    random_noise_level: float = 0.05,
    random_noise_apply_probability: float = 0.5,
    scaling_noise: bool = True,
    gamma_shape: float = 1000.0,
    gamma_scale_inverse: float = 1000.0,
    min_depth_allowed: float = 0.25,
    max_depth_allowed: float = 2.5,
) -> list[tf.Tensor]:
    """Scales some examples by a Gamma draw and adds Gaussian noise to them, then clips them all."""
    _check_float(depth_images, "ApplyDepthImageDistortions")
    images, first = list(depth_images), depth_images[0]
    chosen = _uniform(first, 0.0, 1.0) < random_noise_apply_probability
    if scaling_noise:
        size = tf.shape(first)[:1]
        scale = tf.random.stateless_gamma(size, next_seed(), gamma_shape, gamma_scale_inverse)
        images = [x * _per_example(tf.where(chosen, scale, 1.0), x) for x in images]
    if random_noise_level:
        images = [_add_noise(x, chosen, random_noise_level) for x in images]
    return [tf.clip_by_value(x, min_depth_allowed, max_depth_allowed) for x in images]


def mixup(batch: Any, alpha: float) -> Any:
    """Blends each example of a structure with its counterpart in the reversed batch.

    An example's weight is max(λ, 1 - λ) for its own λ ~ Beta(alpha, alpha), in every float tensor.
    Other tensors keep the values of the example, which so has the larger share.
    """
    size = tf.shape(next(x for x in tf.nest.flatten(batch) if x is not None))[0]
    # Two Gamma(alpha) draws, as logarithms: for a small alpha the draws themselves underflow.
    logs = tf.math.log(tf.random.stateless_gamma([2, size], next_seed(), alpha + 1.0))
    logs += tf.math.log1p(-tf.random.stateless_uniform([2, size], next_seed())) / alpha
    other = tf.sigmoid(-tf.abs(logs[0] - logs[1]))

    def blend(x: tf.Tensor | None) -> tf.Tensor | None:
        if x is None or not x.dtype.is_floating:
            return x
        return x + _per_example(other, x) * (tf.reverse(x, [0]) - x)

    return tf.nest.map_structure(blend, batch)


def _check_float(images: Images, where: str) -> None:
    if not isinstance(images, Sequence):
        raise SpecError(f"{where}: expected a list of batches, found {type(images).__name__}")
    for image in images:
        if not tf.as_dtype(image.dtype).is_floating or len(image.shape) < 4:
            raise SpecError(
                f"{where}: expected batches of float images, found "
                f"{image.dtype.name}{list(image.shape)}"
            )


def _uniform(batch: tf.Tensor, low: float, high: float) -> tf.Tensor:
    return tf.random.stateless_uniform(tf.shape(batch)[:1], next_seed(), low, high)


def _per_example(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Makes [batch] values broadcast against `like`."""
    values = tf.reshape(values, [-1] + [1] * (len(like.shape) - 1))
    return values if values.dtype == tf.bool else tf.cast(values, like.dtype)


def _add_noise(image: tf.Tensor, chosen: tf.Tensor, level: float) -> tf.Tensor:
    noise = tf.random.stateless_normal(tf.shape(image), next_seed(), dtype=image.dtype)
    return image + noise * _per_example(tf.where(chosen, float(level), 0.0), image)
