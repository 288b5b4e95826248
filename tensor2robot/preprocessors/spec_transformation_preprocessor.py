"""Preprocessors whose in-specs are the model's, with few changes or none."""

from typing import Any

import gin

from tensor2robot.preprocessors.abstract_preprocessor import AbstractPreprocessor
from tensor2robot.preprocessors.text import with_strings
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct
from tensor2robot.specs.images import with_integer_images


class SpecTransformationPreprocessor(AbstractPreprocessor):
    """Lets a subclass edit the model's specs, in which images are uint8 and text is strings.

    Args:
      model_feature_specification_fn: Given by the model.
      model_label_specification_fn: Given by the model.
    """

    def get_in_feature_specification(self, mode: str) -> TensorSpecStruct:
        specs = with_strings(with_integer_images(self._model_feature_specification_fn(mode)))
        return self._transform_in_feature_specification(specs)

    def get_in_label_specification(self, mode: str) -> TensorSpecStruct:
        specs = with_integer_images(self._model_label_specification_fn(mode))
        return self._transform_in_label_specification(specs)

    def _transform_in_feature_specification(self, struct: TensorSpecStruct) -> TensorSpecStruct:
        return struct

    def _transform_in_label_specification(self, struct: TensorSpecStruct) -> TensorSpecStruct:
        return struct

    def update_spec(self, struct: TensorSpecStruct, key: str, **overrides: Any) -> None:
        """Sets the fields in `overrides` of the spec `struct[key]`, in place."""
        struct[key] = ExtendedTensorSpec.from_spec(struct[key], **overrides)


@gin.configurable
class NoOpPreprocessor(SpecTransformationPreprocessor):
    """The default. It scales images that the model declares as float to [0, 1], and encodes text.

    Args:
      model_feature_specification_fn: Given by the model.
      model_label_specification_fn: Given by the model.
    """

    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        return features, labels
