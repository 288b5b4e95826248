"""Crops of images, in any of the forms that `image_transformations` describes."""

from collections.abc import Sequence

import tensorflow as tf

from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.preprocessors.image_batches import Images, as_batches, as_given
from tensor2robot.randomness import next_seed


def RandomCropImages(
    images: Images, input_shape: Sequence[int], target_shape: Sequence[int]
) -> Images:
    """Crops each example at a random place.

    Args:
      images: A list of batches or of images, or one of either.
      input_shape: Starts with their (height, width).
      target_shape: Starts with the crop's (height, width).

    Returns:
      The crops, in the form given.

    Raises:
      SpecError: If the images have another size.
      ConfigError: If the crop does not fit in them.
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
      images: A list of batches or of images, or one of either.
      input_shape: Starts with their (height, width).
      target_shape: Starts with the crop's (height, width).

    Returns:
      The crops, in the form given.

    Raises:
      SpecError: If the images have another size.
      ConfigError: If the crop does not fit in them.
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
      images: A list of batches or of images, or one of either.
      input_shape: Starts with their (height, width).
      target_shape: Starts with the crop's (height, width).
      target_locations: For each batch, the [batch, 2] rows and columns of its crops' centres.

    Returns:
      The crops, in the form given.

    Raises:
      SpecError: If the images have another size.
      ConfigError: If the crop does not fit in them.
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
