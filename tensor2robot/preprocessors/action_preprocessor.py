"""Turns the parts of actions into plain vectors, and predictions back into actions."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tensor2robot.errors import CheckpointError, ConfigError, DataError
from tensor2robot.preprocessors.abstract_preprocessor import AbstractPreprocessor, SpecFn
from tensor2robot.preprocessors.action_part import ActionPart
from tensor2robot.preprocessors.statistics import Affine, RunningStatistics, real_rows
from tensor2robot.specs import TensorSpecStruct, flatten_spec_structure
from tensor2robot.specs.description import Description, Part, change_columns
from tensor2robot.specs.keys import ORIGIN
from tensor2robot.specs.structure import flat_specs
from tensor2robot.specs.window import CHUNK_MASK

_FORMAT_VERSION = 1


class _Fitted(NamedTuple):
    limits: np.ndarray  # The least and the greatest recorded values, [2, size].
    affine: Affine


class ActionPreprocessor(AbstractPreprocessor):
    """Treats the labels itself, and leaves the features to a preprocessor of `preprocessor_cls`.

    `parts` has those of every label, and `recorded_labels` their specs in the data's own form.
    """

    def __init__(
        self,
        model_feature_specification_fn: SpecFn,
        model_label_specification_fn: SpecFn,
        preprocessor_cls: Callable[..., AbstractPreprocessor],
        parts: Mapping[str, Sequence[ActionPart]],
        recorded_labels: TensorSpecStruct,
    ) -> None:
        super().__init__(model_feature_specification_fn, model_label_specification_fn)

        def own_features(mode: str) -> TensorSpecStruct:
            specs = flat_specs(model_feature_specification_fn(mode)).items()
            return TensorSpecStruct((k, spec) for k, spec in specs if not k.startswith(ORIGIN))

        self._first = preprocessor_cls(
            model_feature_specification_fn=own_features,
            model_label_specification_fn=lambda mode: TensorSpecStruct(),
        )
        if self._first.mixes_examples:
            raise ConfigError(
                "action_parts cannot follow mixup, which would blend the features and leave the "
                "actions. Turn mixup off."
            )
        self._parts, self._labels = parts, recorded_labels
        self._fitted: dict[str, list[_Fitted]] | None = None

    def get_in_feature_specification(self, mode: str) -> TensorSpecStruct:
        return flat_specs(self._first.get_in_feature_specification(mode))

    def get_in_label_specification(self, mode: str) -> TensorSpecStruct:
        return self._labels.copy()

    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        origins = self._origins(features)
        features = self._first.preprocess(features, None, mode)[0] | origins
        for key in self._parts if labels is not None else ():
            encoded = [
                (part.encode(x, origin, limits) - affine.offset) / affine.scale
                for (part, x, origin), (limits, affine) in zip(
                    self._split(key, labels[key], origins), self._statistics(key), strict=True
                )
            ]
            labels[key] = self._joined(key, encoded)
        return features, labels

    def postprocess(self, outputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        results = {key: value for key, value in outputs.items() if not key.startswith(ORIGIN)}
        labels = {"inference_output": next(iter(self._parts))} | {key: key for key in self._parts}
        if not labels.keys() & outputs.keys():
            raise ConfigError(
                f"action_parts: expected predictions named {list(labels)}, found {list(outputs)}"
            )
        for name in (name for name in labels if name in outputs):
            key = labels[name]
            pieces = self._split(key, outputs[name], outputs, is_encoded=True)
            decoded = [
                part.decode(x * affine.scale + affine.offset, origin, limits)
                for (part, x, origin), (limits, affine) in zip(
                    pieces, self._statistics(key), strict=True
                )
            ]
            results[name] = self._joined(key, decoded)
        return self._first.postprocess(results)

    def _origins(self, features: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        """For each label with relative parts, their present values end to end."""

        def present(part: ActionPart) -> tf.Tensor:
            values = tf.cast(features[str(part.relative_to)], tf.float32)
            start = part.relative_start or 0
            return (values[:, -1] if values.shape.rank == 3 else values)[
                :, start : start + part.size
            ]

        found = {
            k: [present(p) for p in parts if p.relative_to] for k, parts in self._parts.items()
        }
        return {ORIGIN + key: tf.concat(values, -1) for key, values in found.items() if values}

    def _split(
        self, key: str, values: Any, origins: Mapping[str, tf.Tensor], is_encoded: bool = False
    ) -> Iterator[tuple[ActionPart, tf.Tensor, tf.Tensor]]:
        """Each part of a label, with its values and its origin."""
        parts, values = self._parts[key], tf.cast(values, tf.float32)
        values = values if self._labels[key].shape.rank else values[:, None]
        sizes = [part.encoded_size if is_encoded else part.size for part in parts]
        start = 0
        for part, x in zip(parts, tf.split(values, sizes, -1), strict=True):
            origin = tf.zeros([])
            if part.relative_to:
                if ORIGIN + key not in origins:
                    raise ConfigError(
                        f"{key!r} is relative to {part.relative_to!r}, so the model's outputs must "
                        f"include {ORIGIN + key!r}. Add ActionParts.origins(features) to them."
                    )
                origin = origins[ORIGIN + key][:, start : start + part.size]
                origin = origin[:, None] if x.shape.rank == 3 else origin
                start += part.size
            yield part, x, origin

    def _joined(self, key: str, pieces: list[tf.Tensor]) -> tf.Tensor:
        return tf.concat(pieces, -1) if self._labels[key].shape.rank else pieces[0][:, 0]

    def _statistics(self, key: str) -> list[_Fitted]:
        if self._fitted is None:
            raise ConfigError(
                "action_parts have no statistics yet. Train the model, restore a checkpoint, or "
                "call preprocessor.fit(input_generator.fit_batches())."
            )
        return self._fitted[key]

    def describe(self, data: Description) -> Description:
        features, parts = self.get_in_feature_specification("train"), dict(data.parts)
        for key, own in self._parts.items():
            name, start = self._labels[key].name or key, 0
            unknown = [Part(sum(part.size for part in own))]
            for part in own:
                changes: dict[str, Any] = {} if part.kind == "vector" else {"kind": part.kind}
                if part.relative_to:
                    spec, first = features[part.relative_to], part.relative_start or 0
                    pose = spec.name or part.relative_to
                    if changes:
                        observed = parts.get(pose, [Part(spec.shape[-1])])
                        parts[pose] = change_columns(observed, first, part.size, **changes)
                    changes |= {"control": "target", "observation": pose, "start": first}
                if changes:
                    known = parts.get(name, unknown)
                    parts[name] = change_columns(known, start, part.size, **changes)
                start += part.size
        return dataclasses.replace(data, parts=parts)

    @property
    def binary_values(self) -> dict[str, list[list[float]]]:
        found: dict[str, list[list[float]]] = {}
        for key, parts in self._parts.items():
            start = 0
            for part, (limits, _) in zip(parts, self._statistics(key), strict=True):
                if part.kind == "binary":
                    pairs = enumerate(limits.T.tolist(), start)
                    found.setdefault(key, []).extend([column, *pair] for column, pair in pairs)
                start += part.size
        return found

    @property
    def needs_fit(self) -> bool:
        return self._fitted is None or self._first.needs_fit

    def fit(self, batches: Iterable[tuple[Any, Any]]) -> None:
        running = {
            key: [(RunningStatistics(p.size), RunningStatistics(p.encoded_size)) for p in parts]
            for key, parts in self._parts.items()
        }

        def take_in(features: Any, labels: Any) -> tuple[Any, None]:
            labels = flatten_spec_structure(labels)
            origins = self._origins(flatten_spec_structure(features))
            mask = {CHUNK_MASK: labels[CHUNK_MASK]} if CHUNK_MASK in labels else {}
            for key, pairs in running.items():
                pieces = self._split(key, labels[key], origins)
                for (part, x, origin), pair in zip(pieces, pairs, strict=True):
                    encoded = part.encode(x, origin, np.zeros([2, part.size]))
                    for values, statistics in zip((x, encoded), pair, strict=True):
                        rows = real_rows(mask | {key: values}, key, CHUNK_MASK, values.shape[-1])
                        statistics.add(*rows)
                        if values is x:
                            part.check_data(key, rows[0][rows[1].all(-1)])
            return features, None

        seen = (take_in(*batch) for batch in batches)
        self._first.fit(seen)
        for _ in seen:  # One pass serves both preprocessors, however much the first one reads.
            pass
        self._fitted = {
            key: [_fitted(key, part, *pair) for part, pair in zip(parts, running[key], strict=True)]
            for key, parts in self._parts.items()
        }

    def get_state(self) -> dict[str, Any]:
        if self._fitted is None:
            return {}
        parts = {
            key: [{"limits": limits.tolist(), **affine.to_json()} for limits, affine in fitted]
            for key, fitted in self._fitted.items()
        }
        return {"format_version": _FORMAT_VERSION, "parts": parts, "first": self._first.get_state()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if state:
            found = {k: [len(f["scale"]) for f in v] for k, v in state.get("parts", {}).items()}
            expected = {k: [part.encoded_size for part in v] for k, v in self._parts.items()}
            if state.get("format_version") != _FORMAT_VERSION or found != expected:
                raise CheckpointError(
                    f"Statistics of action_parts: expected format version {_FORMAT_VERSION} and "
                    f"the sizes {expected}, found {state.get('format_version')} and {found}. "
                    "Configure the model as it was trained, or use a new model_dir."
                )
        self._first.set_state(state.get("first", {}))
        self._fitted = {
            key: [_Fitted(np.array(fields["limits"]), Affine.from_json(fields)) for fields in parts]
            for key, parts in state.get("parts", {}).items()
        } or None


def _fitted(
    key: str, part: ActionPart, recorded: RunningStatistics, encoded: RunningStatistics
) -> _Fitted:
    if not recorded.count.all():
        raise DataError(f"Cannot normalise {key!r}: the training data has no value of it")
    size = part.encoded_size
    affine = Affine(np.zeros(size), np.ones(size))
    if part.normalization and part.kind != "binary":
        affine = encoded.affine(part.normalization, [size])
    return _Fitted(np.stack([recorded.minimum, recorded.maximum]), affine)
