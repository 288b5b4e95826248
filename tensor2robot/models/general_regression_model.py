"""A regression model that gin alone can describe."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import gin
import keras
import tensorflow as tf

from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.layers import ActionDecoder, MSEDecoder, PretrainedEncoder
from tensor2robot.layers.configurable import check_rates
from tensor2robot.models.abstract_model import Outputs, Params
from tensor2robot.models.action_parts import ActionParts, PartSettings
from tensor2robot.models.base_models import RegressionModel
from tensor2robot.models.general_inputs import (
    NAME,
    Inputs,
    check_functions,
    checked_labels,
    factory,
    noise_spec,
    widths,
)
from tensor2robot.models.losses import mean_squared_error, weighted_mean
from tensor2robot.preprocessors import AbstractPreprocessor
from tensor2robot.specs import TensorSpecStruct
from tensor2robot.specs.keys import NOISE
from tensor2robot.specs.window import CHUNK_MASK

_NORMALIZATIONS = {
    None: None,
    "batch": keras.layers.BatchNormalization,
    "layer": keras.layers.LayerNormalization,
}
# Outputs of a model with a decoder, for learners and for the loss. An export leaves them out.
_EMBEDDING, _PARAMS, _LOSSES = "embedding", "decoder_params", "decoder_losses"
LayerSource: TypeAlias = keras.layers.Layer | Callable[[], keras.layers.Layer] | None


@gin.configurable
class GeneralRegressionModel(RegressionModel):
    """Encodes each feature, joins them, and predicts every label.

    It returns each label's prediction under the label's key, and the alphabetically first as
    `inference_output` too. A label `chunk_mask` (see `EpisodeWindow`) weights the loss and is not
    predicted. A string feature is text, for a `SentenceEncoder`.

    Args:
      feature_spec: As `convert_to_tensorspecstruct` takes: `{'joints': {'shape': [7]}}`.
      label_spec: Likewise.
      hidden_sizes: The widths of the dense layers that follow the joined features.
      conv_filters: The channels of each 3×3, stride-2 convolution of a camera's tower.
      activation: A Keras activation's name.
      normalization: None, "batch" or "layer", before each activation.
      dropout_rate: After each hidden dense layer.
      loss_function: Called with `labels=`, `predictions=` and `weights=`; summed over the labels.
      image_encoder: In place of the towers: a layer, or a function that makes one. The cameras
        share one `PretrainedEncoder`, and each gets its own copy of any other layer.
      trunk: Joins the features, in place of concatenation: a layer that is called as
        `TransformerTrunk` is, or a function that makes one. The features `history_mask` and
        `<key>_mask` then hide padding and missing inputs.
      action_decoder: In place of the last dense layer and `loss_function`: an `ActionDecoder`
        class, which is called with `output_size=`. It decodes all labels together.
      action_parts: The kind, normalisation and loss of each part of the labels. See `ActionParts`.
      **kwargs: For `AbstractT2RModel`.

    Raises:
      SpecError: If a spec is of a kind that it cannot take.
      ConfigError: If a setting is not valid, or two of them cannot work together.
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
        image_encoder: LayerSource = None,
        trunk: LayerSource = None,
        action_decoder: Callable[..., ActionDecoder] | None = None,
        action_parts: PartSettings | None = None,
        **kwargs: Any,
    ) -> None:
        self._inputs = Inputs(feature_spec, has_trunk=trunk is not None)
        labels = checked_labels(label_spec)
        if "action_size" in kwargs:
            raise ConfigError(f"{NAME} takes its action_size from label_spec. Leave it unset.")
        super().__init__(action_size=0, **kwargs)
        self._parts = ActionParts(action_parts or {}, feature_spec, labels, self.episode_window)
        self._has_parts = action_parts is not None
        self._labels = self._parts.label_spec if self._has_parts else labels
        self._sizes = {key: math.prod(self._labels[key].shape) for key in self._parts.parts}
        self._action_size = sum(self._sizes.values())

        check_choice("normalization", normalization, _NORMALIZATIONS)
        check_rates(NAME, dropout_rate=dropout_rate or 0)
        check_functions(activation, loss_function)
        self._hidden_sizes = widths("hidden_sizes", hidden_sizes)
        self._conv_filters = widths("conv_filters", conv_filters)
        self._activation, self._normalization = activation, _NORMALIZATIONS[normalization]
        self._dropout_rate, self._loss_function = dropout_rate, loss_function
        self._create_encoder = factory("image_encoder", image_encoder)
        self._create_trunk = factory("trunk", trunk)
        if image_encoder is not None and not self._inputs.cameras:
            raise ConfigError(
                f"{NAME}.image_encoder has no picture to encode. Give each camera's spec a "
                "'data_format' of 'jpeg' or 'png'."
            )
        self._create_decoder, self._noise_size, self._is_linear = action_decoder, 0, True
        if action_decoder is not None:
            decoder = self._checked_decoder(action_decoder)
            self._noise_size, self._is_linear = decoder.noise_size, type(decoder) is MSEDecoder

    def _checked_decoder(self, create: Any) -> ActionDecoder:
        is_factory = callable(create) and not isinstance(create, keras.layers.Layer)
        is_other = isinstance(create, type) and not issubclass(create, ActionDecoder)
        decoder = create(output_size=self.action_size) if is_factory and not is_other else None
        if not isinstance(decoder, ActionDecoder):
            raise ConfigError(
                f"{NAME}.action_decoder: expected an ActionDecoder class, to be called with the "
                f"labels' size; found {create!r}. In gin, leave the () out: @FlowMatchingDecoder"
            )
        name, parts = type(decoder).__name__, [p for ps in self._parts.parts.values() for p in ps]
        has_own_loss = self._loss_function is not mean_squared_error or any(p.loss for p in parts)
        if has_own_loss:
            raise ConfigError(
                f"{name} has a loss of its own. Leave loss_function and each part's 'loss' unset, "
                "or do without action_decoder."
            )
        is_weighted = CHUNK_MASK in self._labels or any(part.weight != 1 for part in parts)
        if is_weighted and not decoder.has_entry_losses:
            raise ConfigError(
                f"{name} scores an action as a whole, so it can neither mask steps nor weight "
                f"parts. Leave out {CHUNK_MASK!r} (padded steps then repeat the last action) and "
                "each part's 'weight', or use FlowMatchingDecoder."
            )
        if taken := {_EMBEDDING, _PARAMS, _LOSSES, NOISE} & {*self._labels}:
            raise ConfigError(f"With an action_decoder, {sorted(taken)} cannot be a label's key")
        return decoder

    @property
    def labels_of_head(self) -> list[str]:
        """The labels that the last Dense layer outputs, end to end. Most decoders leave none."""
        return list(self._sizes) if self._is_linear else []

    @property
    def preprocessor(self) -> AbstractPreprocessor:
        if self._has_parts and self._preprocessor is None:
            create = self.preprocessor_cls or self.default_preprocessor_cls
            specs = self.get_feature_specification, self.get_label_specification
            self._preprocessor = self._parts.preprocessor(*specs, create)
        return super().preprocessor

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        noise = noise_spec(self._noise_size if mode == "infer" else 0)
        return self._inputs.specs_for(mode) | self._parts.origin_spec | noise

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        return self._labels.copy()

    def create_network(self) -> dict[str, Any]:
        head = []
        for size in self._hidden_sizes:
            head += self._block(keras.layers.Dense(size))
            head += [keras.layers.Dropout(self._dropout_rate)] if self._dropout_rate else []
        network = {"towers": self._create_towers()}
        if self._create_trunk:
            network["trunk"] = self._create_trunk()
        if not self._create_decoder:
            head.append(keras.layers.Dense(self.action_size))
        if head:
            network["head"] = keras.Sequential(head)
        if self._create_decoder:
            network["decoder"] = self._create_decoder(output_size=self.action_size)
        return network

    def _block(self, layer: keras.layers.Layer) -> list[keras.layers.Layer]:
        normalization = [self._normalization()] if self._normalization else []
        return [layer, *normalization, keras.layers.Activation(self._activation)]

    def _create_towers(self) -> dict[str, keras.layers.Layer]:
        def convolutions() -> keras.layers.Layer:
            convs = [keras.layers.Conv2D(n, 3, 2, "same") for n in self._conv_filters]
            layers = [layer for conv in convs for layer in self._block(conv)]
            return keras.Sequential(layers or [keras.layers.Activation("linear")])

        towers: dict[str, keras.layers.Layer] = {}
        for key in self._inputs.cameras:
            shared = [tower for tower in towers.values() if isinstance(tower, PretrainedEncoder)]
            towers[key] = shared[0] if shared else (self._create_encoder or convolutions)()
        return towers

    def a_func(self, features: Any, mode: str, params: Params = None) -> Outputs:
        network, training = self.network, mode == "train"
        if "trunk" in network:
            history = self.episode_window.history if self.episode_window else None
            tokens, present = self._inputs.tokens(features, network["towers"], mode, history)
            x = network["trunk"](tokens, present=present, training=training)
        else:
            x = self._inputs.vector(features, network["towers"], mode)
        x = network["head"](x, training=training) if "head" in network else x
        others = self._parts.origins(features)
        if "decoder" in network:
            decoder = network["decoder"]
            found = tf.cast(decoder(x, training=training), tf.float32)
            others |= {_EMBEDDING: x, _PARAMS: found}
            noise = features.get(NOISE) if self._noise_size else None
            x = decoder.action(found) if noise is None else decoder.sample(found, noise)
        outputs = self._by_label(x)
        return {"inference_output": next(iter(outputs.values())), **outputs, **others}

    def _by_label(self, flat: tf.Tensor) -> Outputs:
        pieces = zip(self._sizes, tf.split(flat, list(self._sizes.values()), -1), strict=True)
        return {key: tf.reshape(piece, [-1, *self._labels[key].shape]) for key, piece in pieces}

    def inference_network_fn(
        self, features: Any, labels: Any, mode: str, config: Any = None, params: Params = None
    ) -> Outputs:
        outputs = super().inference_network_fn(features, labels, mode, config, params)
        if self._create_decoder is None:
            return outputs
        found = outputs.pop(_PARAMS)
        if labels is not None:  # Here, since a decoder's loss must read this pass's weights.
            outputs[_LOSSES] = self._decoder_losses(found, labels)
        return outputs

    def _decoder_losses(self, found: tf.Tensor, labels: Any) -> tf.Tensor:
        decoder = self.network["decoder"]
        pieces = [tf.reshape(labels[key], [-1, size]) for key, size in self._sizes.items()]
        flat = tf.concat([tf.cast(piece, tf.float32) for piece in pieces], -1)
        score = decoder.entry_losses if decoder.has_entry_losses else decoder.loss
        return score(tf.cast(found, tf.float32), flat)

    def loss_fn(
        self, labels: Any, inference_outputs: Outputs, mode: str, params: Params = None
    ) -> tf.Tensor:
        if self._create_decoder is None:
            return self._parts.loss(labels, inference_outputs, self._loss_function)
        if _LOSSES in inference_outputs:
            return self._pooled(inference_outputs[_LOSSES], labels)
        # A learner has answered in the decoder's place. The decoder must still learn, since it
        # gives that learner its prior, and answers when there are no demonstrations.
        found = self.network["decoder"](inference_outputs[_EMBEDDING], training=mode == "train")
        own = self._pooled(self._decoder_losses(found, labels), labels)
        return own + self._parts.loss(labels, inference_outputs)

    def _pooled(self, losses: tf.Tensor, labels: Any) -> tf.Tensor:
        if not losses.shape.rank:
            return losses
        pieces, mask = self._parts.split(self._by_label(losses)), labels.get(CHUNK_MASK)
        return sum(part.weight * weighted_mean(piece, mask) for part, piece in pieces)

    def create_export_outputs_fn(
        self, features: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> Outputs:
        hidden = (_EMBEDDING, _LOSSES) if self._create_decoder else ()
        outputs = {key: value for key, value in inference_outputs.items() if key not in hidden}
        return outputs | self._parts.origins(features)
