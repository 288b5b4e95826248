"""Preprocessors that change specs and dtypes, and little else."""

from collections.abc import Iterable, Mapping
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.preprocessors.abstract_preprocessor import AbstractPreprocessor
from tensor2robot.preprocessors.text import with_strings
from tensor2robot.specs import (
    ExtendedTensorSpec,
    TensorSpecStruct,
    cast_float32_to_bfloat16,
    replace_dtype,
)
from tensor2robot.specs.structure import flat_specs, flatten_spec_structure
from tensor2robot.specs.transforms import with_integer_images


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


@gin.configurable
class TPUPreprocessorWrapper(AbstractPreprocessor):
    """Runs `preprocessor` in float32, then casts to bfloat16 and drops optional tensors.

    That halves what the host sends to the device, and gives every batch the same keys. Sequence
    lengths and tensors that are in no spec, such as the masks of a task batch, stay.

    Args:
      preprocessor: The one to wrap.
    """

    def __init__(self, preprocessor: AbstractPreprocessor) -> None:
        super().__init__()
        self.preprocessor = preprocessor

    def get_in_feature_specification(self, mode: str) -> TensorSpecStruct:
        specs = flat_specs(self.preprocessor.get_in_feature_specification(mode))
        return replace_dtype(specs, tf.bfloat16, tf.float32)

    def get_in_label_specification(self, mode: str) -> TensorSpecStruct:
        specs = flat_specs(self.preprocessor.get_in_label_specification(mode))
        return replace_dtype(specs, tf.bfloat16, tf.float32)

    def get_out_feature_specification(self, mode: str) -> TensorSpecStruct:
        return _device_specs(self.preprocessor.get_out_feature_specification(mode))

    def get_out_label_specification(self, mode: str) -> TensorSpecStruct:
        return _device_specs(self.preprocessor.get_out_label_specification(mode))

    def preprocess(
        self, features: Any, labels: Any, mode: str
    ) -> tuple[TensorSpecStruct, TensorSpecStruct | None]:
        # The wrapped preprocessor checks both sides; packing here would drop a task batch's masks.
        return self._preprocess_fn(features, labels, mode)

    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        inner = self.preprocessor
        features, labels = inner.preprocess(*self._inner_inputs(features, labels, mode), mode)
        return (
            _for_device(features, inner.get_out_feature_specification(mode)),
            _for_device(labels, inner.get_out_label_specification(mode)),
        )

    def _inner_inputs(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        def cast(batch: Any, specs: Any) -> TensorSpecStruct | None:
            if batch is None:
                return None
            return cast_float32_to_bfloat16(flatten_spec_structure(batch), specs)

        return (
            cast(features, self.preprocessor.get_in_feature_specification(mode)),
            cast(labels, self.preprocessor.get_in_label_specification(mode)),
        )

    def postprocess(self, outputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return self.preprocessor.postprocess(outputs)

    @property
    def mixes_examples(self) -> bool:
        return self.preprocessor.mixes_examples

    @property
    def needs_fit(self) -> bool:
        return self.preprocessor.needs_fit

    def fit(self, batches: Iterable[tuple[Any, Any]]) -> None:
        self.preprocessor.fit(self._inner_inputs(*batch, "train") for batch in batches)

    def get_state(self) -> dict[str, Any]:
        return self.preprocessor.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.preprocessor.set_state(state)


def _device_specs(spec_structure: Any) -> TensorSpecStruct:
    specs = flat_specs(spec_structure)
    required = [key for key, spec in specs.items() if not spec.is_optional]
    kept = {*required, *(f"{key}_length" for key in required)}
    specs = TensorSpecStruct((key, spec) for key, spec in specs.items() if key in kept)
    return replace_dtype(specs, tf.float32, tf.bfloat16)


def _for_device(batch: TensorSpecStruct | None, spec_structure: Any) -> TensorSpecStruct | None:
    if batch is None:
        return None
    specs = _device_specs(spec_structure)
    dropped = {key for key in flat_specs(spec_structure) if key not in specs}
    dropped |= {f"{key}_length" for key in dropped}
    batch = TensorSpecStruct((key, value) for key, value in batch.items() if key not in dropped)
    return cast_float32_to_bfloat16(batch, specs)
