"""Holding images encoded in memory, so that shuffle and replay buffers fit many more."""

from collections.abc import Callable
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.data.images import decode_images
from tensor2robot.data.streams import plain
from tensor2robot.specs import ExtendedTensorSpec, flatten_spec_structure, is_encoded_image_spec
from tensor2robot.specs.structure import flat_specs


def _map_images(
    convert: Callable[[tf.Tensor, ExtendedTensorSpec], tf.Tensor],
    feature_spec: Any,
    label_spec: Any,
) -> Callable[..., Any]:
    def on_group(tensors: Any, specs: Any) -> Any:
        flat = flatten_spec_structure(tensors)
        for key, spec in flat_specs(specs).items():
            if key in flat and is_encoded_image_spec(spec):
                flat[key] = convert(tf.convert_to_tensor(flat[key]), spec)
        return None if tensors is None else flat

    @plain
    def on_both(features: Any, labels: Any = None) -> tuple[Any, Any]:
        return on_group(features, feature_spec), on_group(labels, label_spec)

    return on_both


@gin.configurable
def create_compress_fn(feature_spec: Any, label_spec: Any, quality: int = 90) -> Callable[..., Any]:
    """Returns `fn(features, labels)`, which turns each image, batched or not, into a string.

    An image is encoded in its spec's `data_format`, and uint16 always as PNG.

    Args:
      feature_spec: Those with a `data_format` of "jpeg" or "png" are the images.
      label_spec: The labels' specs, or None.
      quality: For JPEG, from 1 to 100.
    """

    def compress(images: tf.Tensor, spec: ExtendedTensorSpec) -> tf.Tensor:
        if images.dtype.is_floating:
            images = tf.saturate_cast(tf.round(tf.cast(images, tf.float32) * 255), tf.uint8)
        is_png = str(spec.data_format).lower() == "png" or images.dtype == tf.uint16

        @plain
        def encode(image: tf.Tensor) -> tf.Tensor:
            return tf.io.encode_png(image) if is_png else tf.io.encode_jpeg(image, quality=quality)

        shape = tf.shape(images)
        frames = tf.reshape(images, tf.concat([[-1], shape[-3:]], 0))
        strings = tf.map_fn(encode, frames, fn_output_signature=tf.string)
        return tf.ensure_shape(tf.reshape(strings, shape[:-3]), images.shape[:-3])

    return _map_images(compress, feature_spec, label_spec)


@gin.configurable
def create_decompress_fn(feature_spec: Any, label_spec: Any) -> Callable[..., Any]:
    """Returns the inverse of `create_compress_fn`'s function."""
    return _map_images(decode_images, feature_spec, label_spec)
