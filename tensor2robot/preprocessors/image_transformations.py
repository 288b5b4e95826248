"""Crops, flips and distortions of images.

Each takes a list of batches, [batch, ..., height, width, depth], or a list of single images, or one
batch or image, and returns the same form. Every example has its own draw, which all its frames and
all the entries of the list share. Pixel noise alone is drawn afresh for each frame. Seeds come from
`randomness.next_seed`.
"""

from collections.abc import Sequence
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.randomness import next_seed

# A list of batches, each [batch, ..., height, width, depth], or of single images; or one of either.
Images = Any


def as_batches(images: Images) -> list[tf.Tensor]:
    """Returns `images` as a list of batches. A single image becomes a batch of one."""
    tensors = [tf.convert_to_tensor(x) for x in _as_list(images)]
    if {min(x.shape.rank or 0, 4) for x in tensors} not in ({3}, {4}):
        raise SpecError(
            "Expected images of [height, width, depth], or else batches of them, found shapes "
            f"{[str(x.shape) for x in tensors]}"
        )
    return [x[None] if x.shape.rank == 3 else x for x in tensors]


def as_given(images: Images, batches: Sequence[tf.Tensor]) -> Images:
    """Returns `batches` in the form that `images` had before `as_batches`."""
    pairs = zip(_as_list(images), batches, strict=True)
    results = [batch[0] if len(given.shape) == 3 else batch for given, batch in pairs]
    return results if isinstance(images, Sequence) else results[0]


def _as_list(tensors: Images) -> list[Any]:
    """Returns a list of `tensors`, which may be a single one."""
    return list(tensors) if isinstance(tensors, Sequence) else [tensors]


def draw_uniform(batch: tf.Tensor, low: float, high: float) -> tf.Tensor:
    """Returns a number from `low` to `high` for each example of `batch`."""
    return tf.random.stateless_uniform(tf.shape(batch)[:1], next_seed(), low, high)


def per_example(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Returns [batch] `values` in a shape that broadcasts against `like`."""
    values = tf.reshape(values, [-1] + [1] * (len(like.shape) - 1))
    return values if values.dtype == tf.bool else tf.cast(values, like.dtype)


def RandomCropImages(
    images: Images, input_shape: Sequence[int], target_shape: Sequence[int]
) -> Images:
    """Crops each example at a random place.

    Args:
      input_shape: Starts with their (height, width).
      target_shape: Starts with the crop's (height, width).
    """
    batches = as_batches(images)
    _margins(batches, input_shape, target_shape)
    position = draw_crop_positions(batches[0])
    return as_given(images, [crop_at(batch, position, target_shape) for batch in batches])


def CenterCropImages(
    images: Images, input_shape: Sequence[int], target_shape: Sequence[int]
) -> Images:
    """Crops the middle.

    Args:
      input_shape: Starts with their (height, width).
      target_shape: Starts with the crop's (height, width).
    """
    batches = as_batches(images)
    top, left = (margin // 2 for margin in _margins(batches, input_shape, target_shape))
    height, width = target_shape[:2]
    return as_given(images, [x[..., top : top + height, left : left + width, :] for x in batches])


def CustomCropImages(
    images: Images,
    input_shape: Sequence[int],
    target_shape: Sequence[int],
    target_locations: Sequence[tf.Tensor],
) -> Images:
    """Crops around given pixels, moving a crop inwards where it would cross the border.

    Args:
      input_shape: Starts with their (height, width).
      target_shape: Starts with the crop's (height, width).
      target_locations: For each batch, the [batch, 2] rows and columns of its crops' centres.
    """
    batches = as_batches(images)
    margins = _margins(batches, input_shape, target_shape)
    half = [size // 2 for size in target_shape[:2]]
    places = target_locations if isinstance(images, Sequence) else [target_locations]
    corners = [tf.reshape(tf.cast(centres, tf.int32), [-1, 2]) - half for centres in places]
    crops = [
        _crop(batch, tf.clip_by_value(corner, 0, margins), target_shape)
        for batch, corner in zip(batches, corners, strict=True)
    ]
    return as_given(images, crops)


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


def _margins(
    images: Sequence[tf.Tensor], input_shape: Sequence[int], target_shape: Sequence[int]
) -> list[int]:
    size, crop = tuple(input_shape[:2]), tuple(target_shape[:2])
    for image in images:
        if len(image.shape) < 4 or not tf.TensorShape(size).is_compatible_with(image.shape[-3:-1]):
            raise SpecError(f"Expected a batch of {size} images to crop, found shape {image.shape}")
    if len(crop) != 2 or not all(0 < c <= s for c, s in zip(crop, size, strict=True)):
        raise ConfigError(f"Expected a crop (height, width) that fits in {size}, found {crop}")
    return [s - c for c, s in zip(crop, size, strict=True)]


@gin.configurable
def ApplyRandomFlips(images: Images, left_right: bool = True, up_down: bool = True) -> Images:
    """Mirrors half of the examples along each chosen axis."""
    batches = as_batches(images)
    for axis in [-2] * left_right + [-3] * up_down:
        flip = draw_uniform(batches[0], 0.0, 1.0) < 0.5
        batches = [flip_examples(x, flip, axis) for x in batches]
    return as_given(images, batches)


def flip_examples(batch: tf.Tensor, flips: tf.Tensor, axis: int) -> tf.Tensor:
    """Returns `batch` with `axis` reversed in the examples where the booleans `flips` are true."""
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
) -> Images:
    """Distorts float images in [0, 1], in the order of the arguments, and clips them to [0, 1].

    Each change is that of the `tf.image.adjust_*` function of its name, by a uniform amount. Grey
    images have no saturation or hue to change. The noise is Gaussian, its level the deviation.

    Args:
      random_brightness: Whether to add a number to every value.
      max_delta_brightness: The most that is added or taken away.
      random_saturation: Whether to multiply the saturation.
      lower_saturation: The least factor.
      upper_saturation: The greatest factor.
      random_hue: Whether to turn the hue.
      max_delta_hue: The most that it turns, as a share of the colour circle.
      random_contrast: Whether to multiply each value's distance from its channel's mean.
      lower_contrast: The least factor.
      upper_contrast: The greatest factor.
      random_noise_level: The noise's deviation. 0: no noise.
      random_noise_apply_probability: The share of examples that get noise.

    Raises:
      SpecError: If the images are not floats.
    """
    given, images = images, _float_batches(images, "ApplyPhotometricImageDistortions")
    first = images[0]
    if random_brightness:
        delta = draw_uniform(first, -max_delta_brightness, max_delta_brightness)
        images = [tf.clip_by_value(x + per_example(delta, x), 0, 1) for x in images]
    if random_saturation or random_hue:
        bounds = (lower_saturation, upper_saturation) if random_saturation else (1.0, 1.0)
        factor = draw_uniform(first, *bounds)
        turn = draw_uniform(first, -max_delta_hue, max_delta_hue) * float(random_hue)
        images = [_recolor(x, factor, turn) if x.shape[-1] == 3 else x for x in images]
    if random_contrast:
        factor = draw_uniform(first, lower_contrast, upper_contrast)
        means = [tf.reduce_mean(x, [-3, -2], keepdims=True) for x in images]
        images = [m + (x - m) * per_example(factor, x) for x, m in zip(images, means, strict=True)]
    if random_noise_level:
        chosen = draw_uniform(first, 0.0, 1.0) < random_noise_apply_probability
        images = [_add_noise(x, chosen, random_noise_level) for x in images]
    if random_contrast or random_noise_level:
        images = [tf.clip_by_value(x, 0, 1) for x in images]
    return as_given(given, images)


def _recolor(image: tf.Tensor, factor: tf.Tensor, turn: tf.Tensor) -> tf.Tensor:
    hue, saturation, value = tf.unstack(tf.image.rgb_to_hsv(image), axis=-1)
    hue = (hue + per_example(turn, hue)) % 1.0
    saturation = tf.clip_by_value(saturation * per_example(factor, saturation), 0, 1)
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
) -> Images:
    """Scales some examples by a Gamma draw and adds Gaussian noise to them, then clips them all.

    Args:
      depth_images: A list of float batches or images, or one of either.
      random_noise_level: The noise's deviation. 0: no noise.
      random_noise_apply_probability: The share of examples that are scaled and get noise.
      scaling_noise: Whether to scale.
      gamma_shape: The shape of the factor's Gamma distribution.
      gamma_scale_inverse: Its rate. The mean factor is the shape over the rate.
      min_depth_allowed: The least depth in the result.
      max_depth_allowed: The greatest.

    Raises:
      SpecError: If the images are not floats.
    """
    images = _float_batches(depth_images, "ApplyDepthImageDistortions")
    first = images[0]
    chosen = draw_uniform(first, 0.0, 1.0) < random_noise_apply_probability
    if scaling_noise:
        size = tf.shape(first)[:1]
        scale = tf.random.stateless_gamma(size, next_seed(), gamma_shape, gamma_scale_inverse)
        images = [x * per_example(tf.where(chosen, scale, 1.0), x) for x in images]
    if random_noise_level:
        images = [_add_noise(x, chosen, random_noise_level) for x in images]
    images = [tf.clip_by_value(x, min_depth_allowed, max_depth_allowed) for x in images]
    return as_given(depth_images, images)


def mixup(batch: Any, alpha: float) -> Any:
    """Blends each example of a structure with its counterpart in the reversed batch.

    An example's weight is max(λ, 1 - λ) for its own λ ~ Beta(alpha, alpha), in every float tensor.
    Other tensors keep the values of the example, which so has the larger share.

    Args:
      batch: Any structure of tensors with one batch axis, such as (features, labels).
      alpha: Above 0. The larger, the more even the blends.
    """
    size = tf.shape(next(x for x in tf.nest.flatten(batch) if x is not None))[0]
    # Two Gamma(alpha) draws, as logarithms: for a small alpha the draws themselves underflow.
    logs = tf.math.log(tf.random.stateless_gamma([2, size], next_seed(), alpha + 1.0))
    logs += tf.math.log1p(-tf.random.stateless_uniform([2, size], next_seed())) / alpha
    other = tf.sigmoid(-tf.abs(logs[0] - logs[1]))

    def blend(x: tf.Tensor | None) -> tf.Tensor | None:
        if x is None or not x.dtype.is_floating:
            return x
        return x + per_example(other, x) * (tf.reverse(x, [0]) - x)

    return tf.nest.map_structure(blend, batch)


def _float_batches(images: Images, where: str) -> list[tf.Tensor]:
    batches = as_batches(images)
    for batch in batches:
        if not batch.dtype.is_floating:
            raise SpecError(
                f"{where}: expected batches of float images, found "
                f"{batch.dtype.name}{list(batch.shape)}"
            )
    return batches


def _add_noise(image: tf.Tensor, chosen: tf.Tensor, level: float) -> tf.Tensor:
    noise = tf.random.stateless_normal(tf.shape(image), next_seed(), dtype=image.dtype)
    return image + noise * per_example(tf.where(chosen, float(level), 0.0), image)
