"""Actions of several parts: their settings, their specs and their losses."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.layers.configurable import check_sizes
from tensor2robot.models.losses import mean_squared_error, weighted_mean
from tensor2robot.preprocessors import AbstractPreprocessor, NoOpPreprocessor
from tensor2robot.preprocessors.abstract_preprocessor import SpecFn
from tensor2robot.preprocessors.action_preprocessor import KINDS, ActionPart, ActionPreprocessor
from tensor2robot.preprocessors.statistics import METHODS
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct, convert_to_tensorspecstruct
from tensor2robot.specs.description import QUATERNIONS
from tensor2robot.specs.keys import ORIGIN
from tensor2robot.specs.tensor_spec import describe
from tensor2robot.specs.window import CHUNK_MASK, EpisodeWindow

PartSettings = Mapping[str, Mapping[str, Any] | Sequence[Mapping[str, Any]]]
Tensors = Mapping[str, tf.Tensor]


def _huber(labels: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
    error = tf.abs(predictions - labels)
    return tf.where(error < 1, error * error / 2, error - 0.5)


def _logistic(signs: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    # Softplus, in ops whose gradients LiteRT has. Where the maximum ties, its slope cancels.
    x = -signs * logits
    top = tf.stop_gradient(tf.maximum(x, 0))
    return top + tf.math.log(tf.exp(-top) + tf.exp(x - top))


_LOSSES = {
    "squared": lambda labels, predictions: tf.square(predictions - labels),
    "absolute": lambda labels, predictions: tf.abs(predictions - labels),
    "huber": _huber,
    "logistic": _logistic,
}


class ActionParts:
    """Lets a model learn plain vectors, while records and robots keep their own kind of action.

    `GeneralRegressionModel.action_parts` uses it. A model of your own declares `label_spec` and
    adds `origin_spec` to its features; outputs each label under its key, with `origins`; trains on
    `loss`; and takes `preprocessor` as its `preprocessor_cls`.

    Args:
      parts: By label, a dict of settings, or a list of them that cuts up the label's last axis. A
        label that is left out is one part with the defaults. The settings are:
        `size`, in a list: the number of entries.
        `kind`: "vector", "angle" (in radians), "quaternion_xyzw", "quaternion_wxyz" or "binary".
        `relative_to`: the feature that holds the present pose. None: the part is absolute.
        `relative_start`: its first entry there. None: the feature is laid out like the part or
        like the whole label.
        `normalization`: "standard", "range" or None.
        `loss`: "squared", "absolute", "huber" or, for a binary part, "logistic". None: the model's
        own loss, or "logistic" for a binary part.
        `weight`: multiplies that loss.
      feature_spec: The features, as `convert_to_tensorspecstruct` takes them.
      label_spec: The labels as they are recorded, likewise.
      episode_window: The model's, if it has one.

    Attributes:
      parts: Every label's parts, in alphabetical order.
      label_spec: The labels as the model gets them.
      origin_spec: The features that hold the present pose, which the preprocessor adds.

    Raises:
      ConfigError: If a setting is unknown, or does not fit its label or feature.
    """

    def __init__(
        self,
        parts: PartSettings,
        feature_spec: Mapping[str, Any],
        label_spec: Mapping[str, Any],
        episode_window: EpisodeWindow | None = None,
    ) -> None:
        self._features = convert_to_tensorspecstruct(feature_spec)
        self._recorded = convert_to_tensorspecstruct(label_spec)
        self._window = episode_window or EpisodeWindow()
        keys = sorted(key for key in self._recorded if key != CHUNK_MASK)
        for key in _mapping("action_parts", parts):
            check_choice("action_parts", key, keys)
        self.parts = {key: self._label_parts(key, parts.get(key, {})) for key in keys}
        self.label_spec, self.origin_spec = self._recorded.copy(), TensorSpecStruct()
        for key, pieces in self.parts.items():
            spec, size = self._recorded[key], sum(part.encoded_size for part in pieces)
            shape = [*spec.shape[:-1], size] if spec.shape.rank else []
            self.label_spec[key] = spec.replace(shape=shape, dtype=tf.float32, data_format=None)
            if size := sum(part.size for part in pieces if part.relative_to):
                self.origin_spec[ORIGIN + key] = ExtendedTensorSpec([size], tf.float32)

    def preprocessor(
        self,
        model_feature_specification_fn: SpecFn,
        model_label_specification_fn: SpecFn,
        preprocessor_cls: Callable[..., AbstractPreprocessor] = NoOpPreprocessor,
    ) -> AbstractPreprocessor:
        """Makes the preprocessor that encodes labels and decodes predictions.

        Args:
          model_feature_specification_fn: Given by the model.
          model_label_specification_fn: Given by the model.
          preprocessor_cls: Treats the features. It sees no labels.

        Returns:
          A preprocessor that the trainer will fit.
        """
        specs = model_feature_specification_fn, model_label_specification_fn
        return ActionPreprocessor(*specs, preprocessor_cls, self.parts, self._recorded)

    def origins(self, features: Tensors) -> dict[str, tf.Tensor]:
        """Returns those of the `features` that the model must output, for relative parts."""
        return {key: features[key] for key in self.origin_spec}

    def loss(
        self,
        labels: Tensors,
        outputs: Tensors,
        default: Callable[..., tf.Tensor] = mean_squared_error,
    ) -> tf.Tensor:
        """Scores predictions.

        Args:
          labels: In `label_spec`. A `chunk_mask` among them leaves padded steps out.
          outputs: Each label's prediction, under its key.
          default: For parts that name no loss; called with `labels=`, `predictions=`, `weights=`.

        Returns:
          The sum of each part's mean loss times its weight.
        """
        mask, total = labels.get(CHUNK_MASK), 0.0
        for (part, label), (_, output) in zip(self.split(labels), self.split(outputs), strict=True):
            name = part.loss or ("logistic" if part.kind == "binary" else None)
            if name:
                total += part.weight * weighted_mean(_LOSSES[name](label, output), mask)
            else:
                total += part.weight * default(labels=label, predictions=output, weights=mask)
        return total

    def split(self, tensors: Tensors) -> Iterator[tuple[ActionPart, tf.Tensor]]:
        """Yields each part with its entries of `tensors`, which are in `label_spec`."""
        for key, parts in self.parts.items():
            sizes = [part.encoded_size for part in parts]
            pieces = tf.split(tensors[key], sizes, -1) if len(parts) > 1 else [tensors[key]]
            yield from zip(parts, pieces, strict=True)

    def _label_parts(self, key: str, given: Any) -> list[ActionPart]:
        where, spec = f"action_parts[{key!r}]", self._recorded[key]
        width = spec.shape[-1:].num_elements()
        parts: list[ActionPart] = []
        for settings in given if isinstance(given, list | tuple) else [given]:
            for name in _mapping(where, settings):
                check_choice(where, name, [field.name for field in dataclasses.fields(ActionPart)])
            start = sum(part.size for part in parts)
            part = _checked(where, ActionPart(**{"size": width - start, **settings}))
            parts.append(self._placed(where, part, start, width) if part.relative_to else part)
        if (total := sum(part.size for part in parts)) != width:
            raise ConfigError(f"{where}: expected sizes that add up to {width}, found {total}")
        is_plain = len(parts) == 1 and parts[0].encoded_size == width and not parts[0].relative_to
        if not is_plain and spec.shape.rank != 1 + (self._window.chunk is not None):
            raise ConfigError(
                f"{where}: expected a label of shape [size], or [chunk, size] with an "
                f"episode_window that has a chunk; found {describe(spec)}"
            )
        return parts

    def _placed(self, where: str, part: ActionPart, start: int, width: int) -> ActionPart:
        """Finds a relative part's entries in its feature."""
        key = check_choice(f"{where}.relative_to", part.relative_to, self._features)
        spec, first = self._features[key], part.relative_start
        is_pose = spec.dtype.is_floating and not spec.is_optional
        if not is_pose or spec.shape.rank != 1 + (self._window.history is not None):
            raise ConfigError(
                f"{where}.relative_to: expected required floats of shape [size], or [history, "
                f"size] with an episode_window that has a history; found {describe(spec)}"
            )
        size = spec.shape[-1]
        if first is None:
            first = {width: start, part.size: 0}.get(size)
        if not isinstance(first, int) or not 0 <= first <= size - part.size:
            raise ConfigError(
                f"{where}: cannot tell which {part.size} of the {size} entries of {key!r} hold the "
                f"present pose. Set relative_start to the first of them; found {first}."
            )
        return dataclasses.replace(part, relative_start=first)


def _mapping(where: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise ConfigError(
            f"{where}: expected a dict, as in {{'turn': {{'kind': 'angle'}}}}; found {given!r}"
        )
    return given


def _checked(where: str, part: ActionPart) -> ActionPart:
    check_sizes(where, size=part.size)
    check_choice(f"{where}.kind", part.kind, KINDS)
    check_choice(f"{where}.normalization", part.normalization, (*METHODS, None))
    losses = [name for name in _LOSSES if name != "logistic" or part.kind == "binary"]
    check_choice(f"{where}.loss", part.loss, (*losses, None))
    if not isinstance(part.weight, numbers.Real) or not 0 < part.weight < math.inf:
        raise ConfigError(f"{where}.weight: expected a positive number, found {part.weight!r}")
    if part.kind in QUATERNIONS and part.size != 4:
        raise ConfigError(f"{where}: expected a quaternion of 4 entries, found {part.size}")
    if part.kind == "binary" and part.relative_to:
        raise ConfigError(f"{where}: a binary part cannot be relative. Leave relative_to out.")
    return part
