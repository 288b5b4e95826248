"""Specs of encoded images."""

import tensorflow as tf

from tensor2robot.errors import SpecError
from tensor2robot.specs.struct import TensorSpecStruct
from tensor2robot.specs.structure import Structure, flat_specs
from tensor2robot.specs.tensor_spec import ExtendedTensorSpec, describe


def is_encoded_image_spec(spec: tf.TensorSpec) -> bool:
    """Returns whether records hold `spec` as JPEG or PNG. Its name plays no part."""
    return (getattr(spec, "data_format", None) or "").lower() in ("jpeg", "jpg", "png")


def check_image_spec(key: str, spec: ExtendedTensorSpec) -> None:
    """Raises unless an image could be decoded into `spec`."""
    if spec.dtype not in (tf.uint8, tf.uint16) and not spec.dtype.is_floating:
        raise SpecError(
            f"Image spec {key!r}: expected uint8, uint16 or a float dtype, found {spec.dtype.name}"
        )
    if (spec.shape.rank or 0) < 3 or spec.shape[-1] not in (1, 3):
        raise SpecError(
            f"Image spec {key!r}: expected a shape that ends in [height, width, 1 or 3], "
            f"found {describe(spec)}"
        )


def with_integer_images(spec_structure: Structure) -> TensorSpecStruct:
    """Returns flat specs in which float images are uint8, as records and cameras deliver them."""
    specs = flat_specs(spec_structure)
    for key, spec in specs.items():
        if is_encoded_image_spec(spec):
            check_image_spec(key, spec)
            specs[key] = spec.replace(dtype=tf.uint8) if spec.dtype.is_floating else spec
    return specs


def scale_image(image: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Scales a uint8 or uint16 image to [0, 1]."""
    return tf.cast(tf.cast(image, tf.float32) * (1 / image.dtype.max), dtype)
