"""Turns the parts of actions into plain vectors, and predictions back into actions."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tensor2robot.errors import CheckpointError, ConfigError, DataError
from tensor2robot.preprocessors.abstract_preprocessor import AbstractPreprocessor, SpecFn
from tensor2robot.preprocessors.statistics import Affine, RunningStatistics, real_rows
from tensor2robot.specs import TensorSpecStruct, flatten_spec_structure
from tensor2robot.specs.description import QUATERNIONS, Description, Part, change_columns
from tensor2robot.specs.keys import ORIGIN
from tensor2robot.specs.motion import check_rotations
from tensor2robot.specs.structure import flat_specs
from tensor2robot.specs.window import CHUNK_MASK


def unit(vectors: tf.Tensor) -> tf.Tensor:
    """Scales to length 1. Zeros, as in padding, stay zeros."""
    return vectors * tf.math.rsqrt(tf.maximum(_dot(vectors, vectors), 1e-20))


def multiply(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The Hamilton product."""
    (a, b, c, d), (x, y, z, w) = tf.split(first, 4, -1), tf.split(second, 4, -1)
    vector = [d * x + a * w + b * z - c * y, d * y + b * w + c * x - a * z]
    return tf.concat([*vector, d * z + c * w + a * y - b * x, d * w - a * x - b * y - c * z], -1)


def inverse(quaternion: tf.Tensor) -> tf.Tensor:
    """Of a unit quaternion."""
    return quaternion * [-1.0, -1.0, -1.0, 1.0]


def nearest_sign(quaternion: tf.Tensor, reference: tf.Tensor) -> tf.Tensor:
    """Whichever of q and −q is nearer to `reference`."""
    return quaternion * (1 - 2 * tf.cast(_dot(quaternion, reference) < 0, quaternion.dtype))


def to_axes(quaternion: tf.Tensor) -> tf.Tensor:
    """The rotated x and y axes: six numbers, continuous, alike for q and −q (Zhou et al., 2019)."""
    x, y, z, w = tf.split(quaternion, 4, -1)
    first = [1 - 2 * (y * y + z * z), 2 * (x * y + z * w), 2 * (x * z - y * w)]
    second = [2 * (x * y - z * w), 1 - 2 * (x * x + z * z), 2 * (y * z + x * w)]
    return tf.concat([*first, *second], -1)


def from_axes(axes: tf.Tensor) -> tf.Tensor:
    """The unit quaternion for any six numbers, which are first made orthonormal."""
    first, second = tf.split(axes, 2, -1)
    first = unit(first)
    second = unit(second - _dot(first, second) * first)
    (xx, yx, zx), (xy, yy, zy) = tf.split(first, 3, -1), tf.split(second, 3, -1)
    xz, yz, zz = yx * zy - zx * yy, zx * xy - xx * zy, xx * yy - yx * xy
    # The rows of 4qqᵀ are all multiples of q. That with the largest diagonal is the most precise.
    rows = [
        [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
        [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
        [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
        [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
    ]
    diagonal = tf.concat([row[index] for index, row in enumerate(rows)], -1)
    chosen = tf.split(tf.one_hot(tf.argmax(diagonal, -1, tf.int32), 4), 4, -1)
    return unit(sum(is_it * tf.concat(row, -1) for is_it, row in zip(chosen, rows, strict=True)))


def _dot(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(first * second, -1, keepdims=True)


KINDS = ("vector", "angle", "binary", *QUATERNIONS)


@dataclasses.dataclass(frozen=True)
class ActionPart:
    """A run of entries on a label's last axis. `models.ActionParts` describes the settings."""

    size: int
    kind: str = "vector"
    relative_to: str | None = None
    relative_start: int | None = None
    normalization: str | None = "standard"
    loss: str | None = None
    weight: float = 1.0

    @property
    def encoded_size(self) -> int:
        return 6 if self.kind in QUATERNIONS else self.size * (2 if self.kind == "angle" else 1)

    def encode(self, x: tf.Tensor, origin: tf.Tensor, limits: np.ndarray) -> tf.Tensor:
        """`origin` is the present pose, or zeros. `limits` are the data's least and greatest."""
        if self.kind in QUATERNIONS:
            turn = self._as_xyzw(x)
            if self.relative_to:
                turn = multiply(inverse(self._as_xyzw(origin)), turn)
            return to_axes(turn)
        if self.kind == "binary":
            return 2 * tf.cast(x > limits.mean(0), x.dtype) - 1
        x -= origin
        return tf.concat([tf.cos(x), tf.sin(x)], -1) if self.kind == "angle" else x

    def decode(self, x: tf.Tensor, origin: tf.Tensor, limits: np.ndarray) -> tf.Tensor:
        """The inverse of `encode`, which gives a valid action for any `x`."""
        middle = tf.constant(limits.mean(0), x.dtype)
        if self.kind in QUATERNIONS:
            turn = from_axes(x)
            if self.relative_to:
                turn = multiply(self._as_xyzw(origin), turn)
            if self.kind == "quaternion_wxyz":
                turn = tf.concat([turn[..., 3:], turn[..., :3]], -1)
            return nearest_sign(turn, origin if self.relative_to else middle)
        if self.kind == "binary":
            is_high = tf.cast(x > 0, x.dtype)
            return is_high * limits[1] + (1 - is_high) * limits[0]
        if self.kind == "vector":
            return x + origin
        cosines, sines = tf.split(x, 2, -1)
        if self.relative_to:
            return tf.atan2(sines, cosines) + origin
        angles = tf.atan2(sines, cosines) - middle
        return angles - 2 * math.pi * tf.floor(angles / (2 * math.pi) + 0.5) + middle

    def check_data(self, key: str, rows: np.ndarray) -> None:
        """Refuses training values, [N, size], that cannot be of this kind."""
        check_rotations(key, rows, [Part(self.size, self.kind)], DataError)
        if self.kind == "angle" and (largest := np.abs(rows).max(initial=0)) > 4 * math.pi:
            raise DataError(
                f"{key!r}: expected angles in radians, found {largest:.4g}. Convert degrees, or "
                "give a joint of many turns the kind 'vector' in action_parts."
            )

    def _as_xyzw(self, x: tf.Tensor) -> tf.Tensor:
        x = unit(x)
        return tf.concat([x[..., 1:], x[..., :1]], -1) if self.kind == "quaternion_wxyz" else x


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
