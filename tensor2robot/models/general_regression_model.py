"""A regression model that gin alone can describe."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import keras
import tensorflow as tf

from tensor2robot.errors import SpecError, check_choice
from tensor2robot.models.abstract_model import Outputs, Params
from tensor2robot.models.losses import mean_squared_error
from tensor2robot.models.regression_model import RegressionModel
from tensor2robot.specs import TensorSpecStruct, convert_to_tensorspecstruct, is_encoded_image_spec
from tensor2robot.specs.images import scale_image
from tensor2robot.specs.tensor_spec import describe
from tensor2robot.specs.window import CHUNK_MASK

_NORMALIZATIONS = {
    None: None,
    "batch": keras.layers.BatchNormalization,
    "layer": keras.layers.LayerNormalization,
}


@gin.configurable
class GeneralRegressionModel(RegressionModel):
    """Sends each image through a conv tower, joins all features, and predicts every label.

    It returns each label's prediction under the label's key, and the alphabetically first as
    `inference_output` too. A label `chunk_mask` (see `EpisodeWindow`) weights the loss and is not
    predicted.

    Args:
      feature_spec: As `convert_to_tensorspecstruct` takes: `{'joints': {'shape': [7]}}`.
      label_spec: Likewise.
      hidden_sizes: The dense layers' widths.
      conv_filters: The channels of each 3×3, stride-2 convolution of a tower.
      activation: A Keras activation's name.
      normalization: None, "batch" or "layer", before each activation.
      dropout_rate: After each hidden dense layer.
      loss_function: Called with `labels=`, `predictions=` and `weights=`; summed over the labels.
    """

    def __init__(
        self,
        feature_spec: Mapping[str, Any],
        label_spec: Mapping[str, Any],
        hidden_sizes: Sequence[int] = (256, 256),
        conv_filters: Sequence[int] = (32, 32, 32),
        activation: str = "relu",
        normalization: str | None = None,
        dropout_rate: float = 0.0,
        loss_function: Callable[..., tf.Tensor] = mean_squared_error,
        **kwargs: Any,
    ) -> None:
        self._features = _usable(convert_to_tensorspecstruct(feature_spec), "feature_spec")
        self._labels = _usable(convert_to_tensorspecstruct(label_spec), "label_spec")
        self._sizes = {k: math.prod(s.shape) for k, s in self._labels.items() if k != CHUNK_MASK}
        super().__init__(action_size=sum(self._sizes.values()), **kwargs)
        check_choice("normalization", normalization, _NORMALIZATIONS)
        self._hidden_sizes, self._conv_filters = hidden_sizes, conv_filters
        self._activation, self._normalization = activation, _NORMALIZATIONS[normalization]
        self._dropout_rate, self._loss_function = dropout_rate, loss_function

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        return self._features.copy()

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        return self._labels.copy()

    def create_network(self) -> dict[str, Any]:
        layers = keras.layers

        def block(layer: Any) -> list[Any]:
            normalization = [self._normalization()] if self._normalization else []
            return [layer, *normalization, layers.Activation(self._activation)]

        def tower() -> Any:
            convs = [layers.Conv2D(n, 3, strides=2, padding="same") for n in self._conv_filters]
            return keras.Sequential([layer for conv in convs for layer in block(conv)])

        head = []
        for size in self._hidden_sizes:
            head += block(layers.Dense(size))
            head += [layers.Dropout(self._dropout_rate)] if self._dropout_rate else []
        images = [key for key, spec in self._features.items() if is_encoded_image_spec(spec)]
        return {
            "towers": {key: tower() for key in images},
            "head": keras.Sequential([*head, layers.Dense(self.action_size)]),
        }

    def a_func(self, features: Any, mode: str, params: Params = None) -> Outputs:
        training = mode == "train"
        vectors = [self._encode(key, features[key], training) for key in self._features]
        flat = self.network["head"](tf.concat(vectors, -1), training=training)
        parts = zip(self._sizes, tf.split(flat, list(self._sizes.values()), -1), strict=True)
        outputs = {key: tf.reshape(part, [-1, *self._labels[key].shape]) for key, part in parts}
        return {"inference_output": next(iter(outputs.values())), **outputs}

    def _encode(self, key: str, values: tf.Tensor, training: bool) -> tf.Tensor:
        shape = self._features[key].shape
        size = math.prod(shape)
        if key in self.network["towers"]:
            frames = tf.reshape(values, [-1, *shape[-3:]])
            frames = frames if frames.dtype.is_floating else scale_image(frames)
            values = self.network["towers"][key](frames, training=training)
            size = math.prod(shape[:-3]) * math.prod(values.shape[1:])
        return tf.reshape(tf.cast(values, tf.float32), [-1, size])

    def loss_fn(
        self, labels: Any, inference_outputs: Outputs, mode: str, params: Params = None
    ) -> tf.Tensor:
        mask = labels.get(CHUNK_MASK)
        return sum(
            self._loss_function(
                labels=labels[key], predictions=inference_outputs[key], weights=mask
            )
            for key in self._sizes
        )

    def create_export_outputs_fn(
        self, features: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> Outputs:
        return inference_outputs


def _usable(specs: TensorSpecStruct, argument: str) -> TensorSpecStruct:
    if not specs:
        raise SpecError(f"GeneralRegressionModel.{argument} is empty; give it at least one spec")
    for key, spec in specs.items():
        is_fixed = spec.shape.is_fully_defined() and not getattr(spec, "is_sequence", False)
        if not is_fixed or spec.dtype == tf.string or getattr(spec, "is_optional", False):
            raise SpecError(
                f"GeneralRegressionModel.{argument}[{key!r}]: expected required numbers of a fixed "
                f"shape, found {describe(spec)}. For other data, subclass RegressionModel."
            )
    # Gin sorts a dict's keys when it saves a config, so their order must mean nothing.
    return TensorSpecStruct(sorted(specs.items()))
