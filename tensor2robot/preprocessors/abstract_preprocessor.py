"""The preprocessor contract."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from tensor2robot._internal.settings import Recorded
from tensor2robot.preprocessors import text
from tensor2robot.specs import (
    ArraySpec,
    Description,
    TensorSpecStruct,
    flatten_spec_structure,
    validate_and_flatten,
)
from tensor2robot.specs.structure import flat_specs
from tensor2robot.specs.transforms import is_encoded_image_spec, scale_image
from tensor2robot.specs.validation import pack_batch

SpecFn = Callable[[str], Any]


class AbstractPreprocessor(Recorded, abc.ABC):
    """Turns batches as records and robots give them (in-specs) into a model's (out-specs).

    It runs in the input pipeline and inside exports. Take randomness from
    `tensor2robot.randomness.next_seed`, so that a resumed run repeats it.

    Args:
      model_feature_specification_fn: Takes a mode, and returns the model's feature specs.
      model_label_specification_fn: Likewise, for its labels.
    """

    def __init__(
        self,
        model_feature_specification_fn: SpecFn | None = None,
        model_label_specification_fn: SpecFn | None = None,
    ) -> None:
        self._model_feature_specification_fn = model_feature_specification_fn or (lambda _: None)
        self._model_label_specification_fn = model_label_specification_fn or (lambda _: None)

    @abc.abstractmethod
    def get_in_feature_specification(self, mode: str) -> Any:
        """Returns the specs of the features that `preprocess` takes in `mode`."""

    @abc.abstractmethod
    def get_in_label_specification(self, mode: str) -> Any:
        """Returns the specs of the labels that `preprocess` takes in `mode`."""

    def get_out_feature_specification(self, mode: str) -> Any:
        """Returns the specs of the features that come out in `mode`: by default, the model's."""
        return flat_specs(self._model_feature_specification_fn(mode))

    def get_out_label_specification(self, mode: str) -> Any:
        """Returns the specs of the labels that come out in `mode`: by default, the model's."""
        return flat_specs(self._model_label_specification_fn(mode))

    @abc.abstractmethod
    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        """Transforms a batch. `labels` may be None.

        An image left as uint8 or uint16 is scaled to [0, 1] afterwards if its out-spec is float,
        and text left as strings is encoded if its out-spec names a `SentenceEncoder`.
        """

    def preprocess(
        self, features: Any, labels: Any, mode: str
    ) -> tuple[TensorSpecStruct, TensorSpecStruct | None]:
        """Transforms a batch.

        Args:
          features: In the in-specs. Text may be encoded already, as it is inside an export.
          labels: In the in-specs, or None.
          mode: "train", "eval" or "infer".

        Returns:
          The features and the labels, flat and in the out-specs.

        Raises:
          SpecError: If the batch or the result does not match its specs.
        """
        name, out_specs = type(self).__name__, self.get_out_feature_specification(mode)
        in_specs = text.as_given(self.get_in_feature_specification(mode), out_specs, features)
        features, labels = self._preprocess_fn(
            pack_batch(in_specs, _fill_holes(in_specs, features), f"{name}'s input features"),
            pack_batch(self.get_in_label_specification(mode), labels, f"{name}'s input labels"),
            mode,
        )
        features = _finish(out_specs, features, f"{name}'s features")
        if labels is not None:
            labels = _finish(self.get_out_label_specification(mode), labels, f"{name}'s labels")
        return features, labels

    def postprocess(self, outputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Returns a model's `outputs` in the units of the in-specs. Exports end with this."""
        return dict(outputs)

    @property
    def mixes_examples(self) -> bool:
        """Whether one example's result depends on the others in its batch, as with mixup."""
        return False

    def describe(self, data: Description) -> Description:
        """Returns the description of the `data`, with what this preprocessor was told of it."""
        return data

    @property
    def binary_values(self) -> dict[str, list[list[float]]]:
        """By label, [column, low, high] for each column that `postprocess` makes one of the two."""
        return {}

    @property
    def needs_fit(self) -> bool:
        """Whether the trainer must call `fit` before the first step."""
        return False

    def fit(self, batches: Iterable[tuple[Any, Any]]) -> None:
        """Learns from `batches`, one pass of training (features, labels) in the in-specs."""

    def get_state(self) -> dict[str, Any]:
        """Returns what `fit` learned, as JSON data. Checkpoints carry it."""
        return {}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes back the `state` that `get_state` returned."""


def _finish(out_specs: Any, batch: Any, what: str) -> TensorSpecStruct:
    batch = flatten_spec_structure(batch)
    for key, spec in flat_specs(out_specs).items():
        is_float_image = is_encoded_image_spec(spec) and spec.dtype.is_floating
        if is_float_image and key in batch and batch[key].dtype in (tf.uint8, tf.uint16):
            batch[key] = scale_image(batch[key], spec.dtype)
        elif text.is_text_spec(spec) and key in batch and batch[key].dtype == tf.string:
            batch[key] = text.encoded(batch[key], spec)
    return validate_and_flatten(out_specs, batch, ignore_batch=True, what=what)


def _fill_holes(in_specs: Any, features: Any) -> Any:
    """A depth camera marks no reading with NaN or infinity in floats, and with 0 in integers."""
    specs = {key: spec for key, spec in flat_specs(in_specs).items() if (spec.shape.rank or 0) >= 3}
    keys = [key for key, spec in specs.items() if ArraySpec.of(spec).is_depth]
    if not keys or features is None:
        return features
    features = flatten_spec_structure(features).copy()
    for key in keys:
        if key in features and specs[key].dtype == features[key].dtype:
            depth = tf.convert_to_tensor(features[key])
            is_reading = tf.abs(depth) < depth.dtype.max  # LiteRT has no `is_finite`.
            features[key] = tf.where(is_reading, depth, tf.zeros_like(depth))
    return features
