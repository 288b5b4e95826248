"""What a `GeneralRegressionModel` takes: its settings, and its features as vectors or tokens."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.layers import ColorParts, PretrainedEncoder
from tensor2robot.layers.configurable import check_sizes, fresh_copy
from tensor2robot.preprocessors.sentences import SentenceEncoder
from tensor2robot.preprocessors.text import is_text_spec
from tensor2robot.specs import (
    ExtendedTensorSpec,
    TensorSpecStruct,
    convert_to_tensorspecstruct,
    is_encoded_image_spec,
)
from tensor2robot.specs.keys import NOISE
from tensor2robot.specs.tensor_spec import describe
from tensor2robot.specs.transforms import check_image_spec, scale_image
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK

NAME = "GeneralRegressionModel"


def widths(argument: str, given: Any) -> list[int]:
    """A list of layers' widths, of which a lone number is one."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    widths = list(given) if is_list else [] if given is None else [given]
    for width in widths:
        check_sizes(NAME, **{argument: width})
    return widths


def check_functions(activation: Any, loss_function: Any) -> None:
    try:
        keras.activations.get(activation)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{NAME}.activation: expected a Keras activation, such as 'relu' or 'tanh'; found "
            f"{activation!r}"
        ) from error
    if not callable(loss_function):
        raise ConfigError(
            f"{NAME}.loss_function: expected a function, found {loss_function!r}. In gin, write "
            "@mean_squared_error"
        )


def factory(argument: str, given: Any) -> Callable[[], keras.layers.Layer] | None:
    """A layer is only a pattern: every model, and every graph of an Estimator, gets a copy."""
    if isinstance(given, keras.layers.Layer):
        if given.weights and not isinstance(given, PretrainedEncoder):
            raise ConfigError(
                f"{NAME}.{argument} has weights already, which the model's copy would lose. Pass "
                "a new layer, or wrap a trained vision model in PretrainedEncoder."
            )
        return functools.partial(fresh_copy, given)
    if given is not None and not callable(given):
        raise ConfigError(
            f"{NAME}.{argument}: expected a layer or a function that makes one, found {given!r}. "
            "In gin, write the likes of @PretrainedEncoder() or @TransformerTrunk()"
        )
    return given


Tensors = dict[str, tf.Tensor]


class Inputs:
    """The features. With a trunk, `history_mask` and each `<key>_mask` hide tokens."""

    def __init__(self, feature_spec: Mapping[str, Any], has_trunk: bool) -> None:
        specs = _sorted_specs(feature_spec, "feature_spec")
        self._masks = {k: f"{k}_mask" for k in specs if has_trunk and f"{k}_mask" in specs}
        masks = {*self._masks.values(), *([HISTORY_MASK] if has_trunk else [])}
        self._keys = [key for key in specs if key not in masks]
        if not self._keys:
            raise SpecError("GeneralRegressionModel.feature_spec has nothing but masks")
        for key, spec in specs.items():
            may_be_absent = key in self._masks or key in self._masks.values()
            _check_usable("feature_spec", key, spec, may_be_absent, may_be_text=True)
        for key in self._masks.values():
            if not (specs[key].dtype.is_bool or specs[key].dtype.is_integer):
                raise SpecError(
                    f"GeneralRegressionModel.feature_spec[{key!r}]: expected a mask of the dtype "
                    f"'bool', which no preprocessor normalises; found {describe(specs[key])}"
                )
        if texts := {key: spec for key, spec in specs.items() if spec.dtype == tf.string}:
            encoder = SentenceEncoder()
            encoded = {"dtype": tf.float32, "data_format": encoder.data_format}
            for key, spec in texts.items():
                specs[key] = spec.replace(shape=[*spec.shape, encoder.size], **encoded)
        self.specs = specs
        self.cameras = [key for key, spec in specs.items() if is_encoded_image_spec(spec)]

    def specs_for(self, mode: str) -> TensorSpecStruct:
        """An export takes no optional input, so a robot always sends a camera and its mask."""
        if mode != "infer":
            return self.specs.copy()
        return TensorSpecStruct((k, s.replace(is_optional=False)) for k, s in self.specs.items())

    def vector(self, features: Any, towers: Mapping[str, Any], mode: str) -> tf.Tensor:
        """All features, flat and end to end."""
        encoded = [self._encoded(key, features[key], towers, mode) for key in self._keys]
        return tf.concat([tf.reshape(x, [-1, math.prod(x.shape[1:])]) for x in encoded], -1)

    def tokens(
        self, features: Any, towers: Mapping[str, Any], mode: str, history: int | None
    ) -> tuple[Tensors, Tensors]:
        """Each feature's tokens, [B, N, size], and which of them are present, [B, N]."""
        if HISTORY_MASK in self.specs:
            history = math.prod(self.specs[HISTORY_MASK].shape)
        steps, tokens, present = history or 1, {}, {}
        features = {key: value for key, value in features.items() if value is not None}
        batch_size = tf.shape(next(iter(features.values())))[0]
        for key in self._keys:
            spec = self.specs[key]
            masks = [self._masks.get(key), HISTORY_MASK]
            self._check_steps(key, history, masks[0])
            is_there = tf.fill([batch_size, steps], float(key in features))
            for mask in (features[name] for name in masks if name and name in features):
                is_there *= tf.reshape(tf.cast(mask, tf.float32), [-1, steps])
            values = features[key] if key in features else _zeros(batch_size, spec)
            x = self._encoded(key, values, towers, mode)
            per_step = math.prod(x.shape[1:]) // steps
            size = x.shape[-1] if key in towers or is_text_spec(spec) else per_step
            tokens[key] = tf.reshape(x, [-1, steps * per_step // size, size])
            is_there = is_there[..., None] * tf.ones([per_step // size])
            present[key] = tf.reshape(is_there, [-1, tokens[key].shape[1]])
        return tokens, present

    def _check_steps(self, key: str, history: int | None, mask: str | None) -> None:
        spec = self.specs[key]
        if history and spec.shape[:1] != [history]:
            raise SpecError(
                f"GeneralRegressionModel.feature_spec[{key!r}]: with a history of {history} steps, "
                f"expected a first axis of {history}; found {describe(spec)}"
            )
        if mask and math.prod(self.specs[mask].shape) != (history or 1):
            raise SpecError(
                f"GeneralRegressionModel.feature_spec[{mask!r}]: expected one entry for each step "
                f"of the history, or one without a history; found {describe(self.specs[mask])}"
            )

    def _encoded(
        self, key: str, values: tf.Tensor, towers: Mapping[str, Any], mode: str
    ) -> tf.Tensor:
        """A feature as floats. A camera's have an axis of frames, and then its tower's axes."""
        shape = self.specs[key].shape
        if key not in towers:
            return tf.reshape(tf.cast(values, tf.float32), [-1, *shape])
        check_image_spec(key, self.specs[key])
        frames, tower = tf.reshape(values, [-1, *shape[-3:]]), towers[key]
        frames = frames if frames.dtype.is_floating else scale_image(frames)
        has_cache = isinstance(tower, PretrainedEncoder | ColorParts)
        options = {"use_cache": mode != "infer"} if has_cache else {}
        values = tower(frames, training=mode == "train", **options)
        if not tf.is_tensor(values):
            raise ConfigError(
                f"GeneralRegressionModel.image_encoder: expected a layer that returns one tensor, "
                f"found {type(tower).__name__}, which returns a {type(values).__name__}"
            )
        sizes = [-1, math.prod(shape[:-3]), *values.shape[1:]]
        return tf.reshape(tf.cast(values, tf.float32), sizes)


def checked_labels(label_spec: Mapping[str, Any]) -> TensorSpecStruct:
    """The labels' specs, in alphabetical order."""
    specs = _sorted_specs(label_spec, "label_spec")
    for key, spec in specs.items():
        _check_usable("label_spec", key, spec)
    if list(specs) == [CHUNK_MASK]:
        raise SpecError(f"GeneralRegressionModel.label_spec has nothing but {CHUNK_MASK!r}")
    for key, spec in specs.items() if CHUNK_MASK in specs else ():
        mask = specs[CHUNK_MASK].shape
        if any(size not in (1, n) for size, n in zip(mask, [*spec.shape, 1, 1], strict=False)):
            raise SpecError(
                f"GeneralRegressionModel.label_spec[{key!r}]: expected a shape that starts with "
                f"{mask.as_list()}, as {CHUNK_MASK!r} has; found {describe(spec)}"
            )
    return specs


def noise_spec(size: int) -> TensorSpecStruct:
    """The feature that a predictor fills, if the decoder takes noise."""
    return TensorSpecStruct(
        {NOISE: ExtendedTensorSpec([size], tf.float32, is_optional=True)} if size else {}
    )


def _zeros(batch_size: tf.Tensor, spec: ExtendedTensorSpec) -> tf.Tensor:
    return tf.zeros([batch_size, *spec.shape], spec.dtype)


def _sorted_specs(given: Any, argument: str) -> TensorSpecStruct:
    if not isinstance(given, Mapping):
        raise SpecError(
            f"GeneralRegressionModel.{argument}: expected the likes of "
            f"{{'joints': {{'shape': [7]}}}}, found {given!r}"
        )
    if not (specs := convert_to_tensorspecstruct(given)):
        raise SpecError(f"GeneralRegressionModel.{argument} is empty; give it at least one spec")
    # Gin sorts a dict's keys when it saves a config, so their order must mean nothing.
    return TensorSpecStruct((key, ExtendedTensorSpec.to_spec(specs[key])) for key in sorted(specs))


def _check_usable(
    argument: str,
    key: str,
    spec: ExtendedTensorSpec,
    may_be_absent: bool = False,
    may_be_text: bool = False,
) -> None:
    is_fixed = spec.shape.is_fully_defined() and not spec.is_sequence
    is_readable = spec.dtype != tf.string or (may_be_text and not spec.data_format)
    is_empty = argument == "label_spec" and spec.shape.num_elements() == 0
    if not is_fixed or not is_readable or is_empty or (spec.is_optional and not may_be_absent):
        raise SpecError(
            f"GeneralRegressionModel.{argument}[{key!r}]: expected required numbers "
            f"{'or text ' * may_be_text}of a fixed shape, found {describe(spec)}. For other data, "
            "subclass RegressionModel."
        )
