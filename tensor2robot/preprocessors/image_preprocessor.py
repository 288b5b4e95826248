"""A preprocessor for camera images that gin alone can describe."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.errors import ConfigError, SpecError, did_you_mean
from tensor2robot.preprocessors import image_transformations
from tensor2robot.preprocessors import image_transformations as transformations
from tensor2robot.preprocessors.abstract_preprocessor import SpecFn
from tensor2robot.preprocessors.wrappers import (
    SpecTransformationPreprocessor,
)
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct, flatten_spec_structure
from tensor2robot.specs.tensor_spec import describe
from tensor2robot.specs.transforms import is_encoded_image_spec, scale_image

Size = Sequence[int] | Mapping[str, Sequence[int]] | None
Distortion = Callable[..., list[tf.Tensor]]


@gin.configurable
class ImagePreprocessor(SpecTransformationPreprocessor):
    """Crops each image feature, resizes it to the model's spec, and in training distorts it.

    Crops are random in training and central otherwise. An example's cameras and frames share one
    crop position and one flip; each camera has its own distortion.

    Args:
      model_feature_specification_fn: Given by the model.
      model_label_specification_fn: Given by the model.
      input_size: The (height, width) in records and from the robot, or a dict of them by feature
        key. None: the model's.
      crop_size: The (height, width) to cut from that, or a dict of them. None: no crop.
      flip_left_right: Whether to mirror half of the training examples. Labels are not mirrored.
      flip_up_down: Likewise.
      image_distortion_fn: Takes and returns a list of float batches. The default does nothing
        until its own arguments are set.
      mixup_alpha: Above 0, `mixup` blends training examples, with their labels.
      image_keys: The features to treat, besides `depth_keys`. None: every JPEG and PNG. One that
        the model declares as uint16 is cropped, resized and flipped, but never distorted.
      depth_keys: Float features that hold depth. A PNG one arrives as uint16.
      depth_unit: The depth that one level of such a PNG stands for.
      depth_range: The (least, greatest) depth; clipped in every mode.
      depth_distortion_fn: Such as `ApplyDepthImageDistortions`. None: no distortion.

    Raises:
      ConfigError: If `mixup_alpha` is negative.
    """

    adjustable_settings = (
        "flip_left_right",
        "flip_up_down",
        "image_distortion_fn",
        "mixup_alpha",
        "depth_distortion_fn",
    )

    def __init__(
        self,
        model_feature_specification_fn: SpecFn | None = None,
        model_label_specification_fn: SpecFn | None = None,
        input_size: Size = None,
        crop_size: Size = None,
        flip_left_right: bool = False,
        flip_up_down: bool = False,
        image_distortion_fn: Distortion | None = transformations.ApplyPhotometricImageDistortions,
        mixup_alpha: float = 0.0,
        image_keys: Sequence[str] | None = None,
        depth_keys: Sequence[str] = (),
        depth_unit: float = 0.001,
        depth_range: tuple[float, float] = (0.0, math.inf),
        depth_distortion_fn: Distortion | None = None,
    ) -> None:
        super().__init__(model_feature_specification_fn, model_label_specification_fn)
        if mixup_alpha < 0:
            raise ConfigError(f"mixup_alpha: expected 0 or more, found {mixup_alpha}")
        self._sizes = {"input_size": input_size, "crop_size": crop_size}
        self._flips = flip_left_right, flip_up_down
        self._distort_image, self._distort_depth = image_distortion_fn, depth_distortion_fn
        self._mixup_alpha = float(mixup_alpha)
        self._image_keys, self._depth_keys = image_keys, depth_keys
        self._depth_unit, self._depth_range = depth_unit, depth_range

    @property
    def mixes_examples(self) -> bool:
        return self._mixup_alpha > 0

    def get_in_feature_specification(self, mode: str) -> TensorSpecStruct:
        specs = super().get_in_feature_specification(mode)
        for key, spec in self._image_specs(mode).items():
            size = self._size("input_size", key) or tuple(spec.shape[-3:-1])
            crop = self._size("crop_size", key) or size
            if crop[0] > size[0] or crop[1] > size[1]:
                raise ConfigError(
                    f"ImagePreprocessor.crop_size: expected at most {size} for {key!r}, found "
                    f"{crop}. Set input_size to the size of the recorded images."
                )
            is_depth_png = key in self._depth_keys and is_encoded_image_spec(spec)
            specs[key] = specs[key].replace(
                shape=[*spec.shape[:-3], *size, spec.shape[-1]],
                dtype=tf.uint16 if is_depth_png else specs[key].dtype,
            )
        return specs

    def _image_specs(self, mode: str) -> dict[str, ExtendedTensorSpec]:
        """The model's specs of the features to treat."""
        specs = self.get_out_feature_specification(mode)
        encoded = [key for key, spec in specs.items() if is_encoded_image_spec(spec)]
        keys = [*(encoded if self._image_keys is None else self._image_keys), *self._depth_keys]
        sized = [key for size in self._sizes.values() if isinstance(size, Mapping) for key in size]
        known = self.get_out_feature_specification("train") | specs
        for key in (*keys, *sized):
            if key not in known or (key in specs and key not in keys):
                raise ConfigError(
                    f"ImagePreprocessor: expected one of the model's image features {encoded}, "
                    f"found {key!r}.{did_you_mean(key, encoded)}"
                )
        images = {key: specs[key] for key in keys if key in specs}
        for key, spec in images.items():
            is_sized = (spec.shape.rank or 0) >= 3 and spec.shape[-3:].is_fully_defined()
            if not is_sized or (key in self._depth_keys and not spec.dtype.is_floating):
                raise SpecError(
                    f"ImagePreprocessor: expected {key!r} to end in a known [height, width, "
                    f"channels], and depth to be float; found {describe(spec)}"
                )
        return images

    def _size(self, argument: str, key: str) -> tuple[int, ...] | None:
        given = self._sizes[argument]
        size = given.get(key) if isinstance(given, Mapping) else given
        if size is None:
            return None
        is_pair = isinstance(size, Sequence) and len(size) == 2
        if not is_pair or not all(isinstance(n, int) and n > 0 for n in size):
            raise ConfigError(
                f"ImagePreprocessor.{argument}: expected (height, width), found {size!r}"
            )
        return tuple(size)

    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        features = flatten_spec_structure(features)
        specs = {key: spec for key, spec in self._image_specs(mode).items() if key in features}
        is_training = mode == "train"
        if specs:
            first = features[next(iter(specs))]
            position = image_transformations.draw_crop_positions(first) if is_training else None
            images = [self._fitted(k, features[k], spec, position) for k, spec in specs.items()]
            if is_training:
                images = transformations.ApplyRandomFlips(images, *self._flips)
            for (key, spec), image in zip(specs.items(), images, strict=True):
                features[key] = self._distorted(key, image, spec) if is_training else image
        if is_training and self.mixes_examples:
            features, labels = self._mixed(features, labels)
        for key, spec in specs.items():
            features[key] = _to_dtype(features[key], spec.dtype)
        return features, labels

    def _fitted(
        self, key: str, image: tf.Tensor, spec: ExtendedTensorSpec, position: tf.Tensor | None
    ) -> tf.Tensor:
        """Returns a float image of the model's size."""
        crop, is_depth = self._size("crop_size", key), key in self._depth_keys
        if crop and position is not None:
            image = image_transformations.crop_at(image, position, crop)
        if image.dtype.is_floating:
            image = tf.cast(image, tf.float32)
        else:
            image = (
                tf.cast(image, tf.float32) * self._depth_unit if is_depth else scale_image(image)
            )
        if crop and position is None:  # After the cast, since LiteRT slices few integer types.
            [image] = image_transformations.CenterCropImages([image], image.shape[-3:], crop)
        # Blending across an edge would invent depths that belong to no surface.
        method = "nearest" if is_depth or spec.dtype == tf.uint16 else "bilinear"
        image = _resized(image, tuple(spec.shape[-3:-1]), method)
        return tf.clip_by_value(image, *self._depth_range) if is_depth else image

    def _distorted(self, key: str, image: tf.Tensor, spec: ExtendedTensorSpec) -> tf.Tensor:
        if key in self._depth_keys:
            if self._distort_depth is None:
                return image
            low, high = self._depth_range
            return self._distort_depth([image], min_depth_allowed=low, max_depth_allowed=high)[0]
        if self._distort_image is None or spec.dtype == tf.uint16:
            return image
        return self._distort_image([image])[0]

    def _mixed(self, features: Any, labels: Any) -> tuple[Any, Any]:
        for specs in (self.get_out_feature_specification, self.get_out_label_specification):
            for key, spec in specs("train").items():
                if spec.is_sequence:
                    raise ConfigError(
                        f"mixup_alpha: {key!r} is a sequence, so mixup would blend its steps with "
                        "another's padding. Use a fixed length, or turn mixup off."
                    )
        return transformations.mixup((features, labels), self._mixup_alpha)


def _resized(image: tf.Tensor, size: tuple[int, ...], method: str) -> tf.Tensor:
    if tuple(image.shape[-3:-1]) == size:
        return image
    if len(image.shape) == 4:
        return tf.image.resize(image, size, method)
    frames = tf.image.resize(tf.reshape(image, [-1, *image.shape[-3:]]), size, method)
    leading = [tf.shape(image)[i] if n is None else n for i, n in enumerate(image.shape[:-3])]
    return tf.reshape(frames, [*leading, *frames.shape[1:]])


def _to_dtype(image: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(image if dtype.is_floating else tf.round(image * dtype.max), dtype)
