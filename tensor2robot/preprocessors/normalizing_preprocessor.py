"""A preprocessor that lets the robot keep its own units."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gin
import tensorflow as tf

from tensor2robot.errors import CheckpointError, ConfigError, DataError, did_you_mean
from tensor2robot.preprocessors.abstract_preprocessor import AbstractPreprocessor, SpecFn
from tensor2robot.preprocessors.statistics import METHODS, Affine, RunningStatistics, real_rows
from tensor2robot.preprocessors.text import is_text_spec
from tensor2robot.preprocessors.wrappers import NoOpPreprocessor
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct, is_encoded_image_spec
from tensor2robot.specs.keys import NOISE
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK

_FORMAT_VERSION = 1
_MASKS = {"features": HISTORY_MASK, "labels": CHUNK_MASK}
_FIX = "Set NormalizingPreprocessor.outputs = {'prediction': 'label'}, or its label_keys."


@gin.configurable
class NormalizingPreprocessor(AbstractPreprocessor):
    """Normalises features and labels by the training data, and maps predictions back.

    Each entry of a tensor's last axis becomes (x - offset) / scale. One that is idle keeps its
    scale. The trainer fits the statistics, checkpoints keep them, and exports hold them.

    Args:
      model_feature_specification_fn: Given by the model.
      model_label_specification_fn: Given by the model.
      preprocessor_cls: Runs first, such as `ImagePreprocessor`. None: `NoOpPreprocessor`.
      feature_keys: What to normalise. None: every float feature but images, text, `history_mask`
        and variable-length lists.
      label_keys: Likewise, but for `chunk_mask`. Leave out class labels and loss weights.
      method: "standard" for mean 0 and deviation 1, or "range" for [-1, 1].
      outputs: For each prediction to map back, the label whose units it has. None: predictions
        named like a label, and `inference_output` for the label that it predicts.

    Raises:
      ConfigError: If a setting is unknown, or it is unclear which label a prediction is for.
    """

    def __init__(
        self,
        model_feature_specification_fn: SpecFn | None = None,
        model_label_specification_fn: SpecFn | None = None,
        preprocessor_cls: Callable[..., AbstractPreprocessor] | None = None,
        feature_keys: Sequence[str] | None = None,
        label_keys: Sequence[str] | None = None,
        method: str = "standard",
        outputs: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(model_feature_specification_fn, model_label_specification_fn)
        if method not in METHODS:
            raise ConfigError(f"method: expected 'standard' or 'range', found {method!r}")
        self._first = (preprocessor_cls or NoOpPreprocessor)(
            model_feature_specification_fn=model_feature_specification_fn,
            model_label_specification_fn=model_label_specification_fn,
        )
        if self._first.needs_fit:
            raise ConfigError(
                "NormalizingPreprocessor.preprocessor_cls: expected a preprocessor that needs no "
                f"fitting of its own, found {type(self._first).__name__}"
            )
        self._keys = {"features": feature_keys, "labels": label_keys}
        self._method, self._outputs = method, outputs
        self._fitted: dict[str, dict[str, Affine]] | None = None

    def get_in_feature_specification(self, mode: str) -> Any:
        return self._first.get_in_feature_specification(mode)

    def get_in_label_specification(self, mode: str) -> Any:
        return self._first.get_in_label_specification(mode)

    @property
    def mixes_examples(self) -> bool:
        return self._first.mixes_examples

    def _chosen(self, part: str) -> dict[str, ExtendedTensorSpec]:
        """The specs of the features or of the labels to normalise."""
        get = self.get_out_label_specification
        specs = (self.get_out_feature_specification if part == "features" else get)("train")
        usable = [key for key, spec in specs.items() if _can_normalize(spec)]
        keys = self._keys[part]
        if keys is None:
            keys = [k for k in usable if k != _MASKS[part] and _is_measured(k, specs[k])]
        for key in keys:
            if key not in usable:
                raise ConfigError(
                    f"NormalizingPreprocessor.{part[:-1]}_keys: expected float {part} of a fixed "
                    f"width, which are {usable}; found {key!r}.{did_you_mean(key, usable)}"
                )
        return {key: specs[key] for key in keys}

    def _output_labels(self, outputs: Mapping[str, tf.Tensor]) -> Mapping[str, str]:
        """For each prediction that would need mapping back, its label."""
        chosen = self._chosen("labels")
        if self._outputs is None:
            specs = self.get_out_label_specification("train")
            labels = {key: spec for key, spec in specs.items() if key != CHUNK_MASK}
            named = (
                {"inference_output": _predicted_label(labels, outputs)} if chosen and labels else {}
            )
            return {k: v for k, v in (named | {k: k for k in labels}).items() if v in chosen}
        for output, label in self._outputs.items():
            if label not in chosen:
                raise ConfigError(
                    f"NormalizingPreprocessor.outputs[{output!r}]: expected one of the normalised "
                    f"labels {list(chosen)}, found {label!r}"
                )
        return self._outputs

    def _affines(self, part: str) -> dict[str, Affine]:
        if self._fitted is None:
            raise ConfigError(
                "NormalizingPreprocessor has no statistics yet. Train the model, restore a "
                "checkpoint, or call preprocessor.fit(input_generator.fit_batches())."
            )
        return self._fitted[part]

    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        batches = self._first.preprocess(features, labels, mode)
        for part, batch in zip(_MASKS, batches, strict=True):
            for key, (offset, scale) in self._affines(part).items():
                if batch is not None and key in batch:
                    value = (_precise(batch[key]) - offset) / scale
                    batch[key] = _zero_padding(tf.cast(value, batch[key].dtype), batch, key)
        return batches

    def postprocess(self, outputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        results, affines = dict(outputs), self._affines("labels")
        labels = self._output_labels(outputs)
        if labels and not labels.keys() & outputs.keys():
            raise ConfigError(
                f"The labels {list(affines)} are normalised, but no prediction would be mapped "
                f"back: expected one of {list(labels)}, found {list(outputs)}. {_FIX}"
            )
        for key, label in labels.items():
            if key in outputs and label in affines:
                offset, scale = affines[label]
                if offset.shape and tuple(outputs[key].shape[-1:]) not in (offset.shape, (None,)):
                    raise ConfigError(
                        f"Cannot give {key!r} the units of the label {label!r}: expected a last "
                        f"axis of {offset.size}, found shape {outputs[key].shape}. {_FIX}"
                    )
                results[key] = _precise(outputs[key]) * scale + offset
        return self._first.postprocess(results)

    @property
    def needs_fit(self) -> bool:
        return self._fitted is None

    def fit(self, batches: Iterable[tuple[Any, Any]]) -> None:
        chosen = {part: self._chosen(part) for part in _MASKS}
        self._output_labels({})  # A mistyped label should fail now, not when training is over.
        running = {
            (part, key): RunningStatistics(spec.shape[-1:].num_elements())
            for part, specs in chosen.items()
            for key, spec in specs.items()
        }
        for features, labels in batches if running else ():
            # "eval", so that the statistics are those of the data and not of its augmentation.
            batch = dict(zip(_MASKS, self._first.preprocess(features, labels, "eval"), strict=True))
            for (part, key), statistics in running.items():
                if (tensors := batch[part]) and key in tensors:
                    rows, is_real = real_rows(tensors, key, _MASKS[part], len(statistics.count))
                    if chosen[part][key].is_optional:  # A record that lacks it is read as zeros.
                        is_real = is_real & rows.any(1, keepdims=True)
                    statistics.add(rows, is_real)
        fitted: dict[str, dict[str, Affine]] = {part: {} for part in _MASKS}
        for (part, key), statistics in running.items():
            spec = chosen[part][key]
            if statistics.count.any():
                fitted[part][key] = statistics.affine(
                    self._method, spec.shape[-1:], part == "features"
                )
            elif not spec.is_optional:
                raise DataError(f"Cannot normalise {key!r}: the training data has no value of it")
        self._fitted = fitted

    def get_state(self) -> dict[str, Any]:
        if self._fitted is None:
            return {}
        state = {
            part: {key: affine.to_json() for key, affine in by.items()}
            for part, by in self._fitted.items()
        }
        return {"format_version": _FORMAT_VERSION, **state}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if not state:
            self._fitted = None
            return
        if state.get("format_version") != _FORMAT_VERSION:
            raise CheckpointError(
                f"Normalisation statistics: expected format version {_FORMAT_VERSION}, found "
                f"{state.get('format_version')}. If that is newer, upgrade Tensor2Robot."
            )
        fitted = {
            part: {k: Affine.from_json(a) for k, a in by.items()}
            for part, by in ((part, state[part]) for part in _MASKS)
        }
        for part, affines in fitted.items():
            found = {key: list(affine.offset.shape) for key, affine in affines.items()}
            specs = self._chosen(part).items()
            expected = {k: list(s.shape[-1:]) for k, s in specs if k in found or not s.is_optional}
            if found != expected:
                raise CheckpointError(
                    f"Normalisation statistics: expected them for the {part} {expected}, found "
                    f"{found}. Configure the model as it was trained, or use a new model_dir."
                )
        self._fitted = fitted


def _predicted_label(
    labels: Mapping[str, ExtendedTensorSpec], outputs: Mapping[str, tf.Tensor]
) -> str:
    """The label whose units `inference_output` has."""
    first, output = next(iter(labels)), outputs.get("inference_output")
    if output is None:
        return first
    fitting = [
        key
        for key, spec in labels.items()
        if spec.dtype.is_floating and _width(spec.shape) == _width(output.shape[1:])
    ] or [first]
    if same := [key for key in fitting if outputs.get(key) is output]:
        return same[0]
    if fitting[0] in outputs or len(fitting) == 1:
        return fitting[0]
    if "target" in fitting:  # What a RegressionModel fits by default.
        return "target"
    raise ConfigError(f"'inference_output' could have the units of any of {fitting}. {_FIX}")


def _width(shape: Sequence[int | None]) -> int | None:
    return shape[-1] if len(shape) else 1


def _can_normalize(spec: ExtendedTensorSpec) -> bool:
    # In a variable-length list, padding cannot be told from a value.
    is_fixed = spec.shape[-1:].is_fully_defined() and spec.varlen_default_value is None
    return bool(spec.dtype.is_floating and is_fixed)


def _is_measured(key: str, spec: ExtendedTensorSpec) -> bool:
    return not (is_encoded_image_spec(spec) or is_text_spec(spec) or key == NOISE)


def _precise(value: tf.Tensor) -> tf.Tensor:
    value = tf.convert_to_tensor(value)
    return value if value.dtype == tf.float64 else tf.cast(value, tf.float32)


def _zero_padding(value: tf.Tensor, batch: TensorSpecStruct, key: str) -> tf.Tensor:
    """Keeps the steps past a sequence's length at zero, as the parser left them."""
    if f"{key}_length" not in batch or len(value.shape) < 2:
        return value
    is_real = tf.sequence_mask(batch[f"{key}_length"], tf.shape(value)[1], value.dtype)
    return value * is_real[(..., *[None] * (len(value.shape) - 2))]
