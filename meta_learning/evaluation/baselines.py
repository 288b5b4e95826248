"""The baselines that need no training: staying still, constant velocity, and looking up.

For absolute actions, such as a target pose, staying still repeats the last action, and constant
velocity continues the line through the last two. For relative ones, such as a velocity, staying
still is zero and constant velocity repeats the last action. An episode starts at rest.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.meta_learning.evaluation.scoring import Record, join_records
from tensor2robot.predictors.checks import Arrays
from tensor2robot.predictors.novelty import measure_distances
from tensor2robot.specs.description import Part
from tensor2robot.specs.window import HISTORY_MASK

STILL, CONSTANT_VELOCITY = MOTIONS = "still", "constant_velocity"
ABSOLUTE, RELATIVE = KINDS = "absolute", "relative"

# A kind for all labels or for each, or one for each number along a label's last axis.
Kind = str | Sequence[str]
ActionKinds = Kind | Mapping[str, Kind] | None


def find_action_kinds(parts: Mapping[str, Sequence[Part]]) -> ActionKinds:
    """Each label's kinds, if its parts say what every column is."""
    kinds: dict[str, list[str]] = {key: [] for key in parts}
    for key, known in parts.items():
        if not known or not all(part.control or part.kind == "binary" for part in known):
            return None
        for part in known:
            kinds[key] += [RELATIVE if part.control == "change" else ABSOLUTE] * part.size
    return kinds


def interpret_actions(
    kinds: ActionKinds, labels: Mapping[str, np.ndarray]
) -> dict[str, dict[str, np.ndarray]]:
    """By the ending of a baseline's name, which numbers of each label are absolute.

    With no `kinds` both readings are given.
    """
    if kinds is None:
        return {f"_if_{kind}": interpret_actions(kind, labels)[""] for kind in KINDS}
    by_label = kinds if isinstance(kinds, Mapping) else dict.fromkeys(labels, kinds)
    if by_label.keys() != labels.keys():
        raise ConfigError(f"actions: expected the labels {list(labels)}, found {list(by_label)}")
    found = {}
    for key, kind in by_label.items():
        each = [kind] if isinstance(kind, str) else kind
        if len(each) not in (1, *labels[key].shape[1:][-1:]):
            raise ConfigError(
                f"actions: expected one kind for {key!r}, or one for each number on the last axis "
                f"of {list(labels[key].shape[1:])}; found {len(each)}"
            )
        found[key] = np.array(
            [check_choice("actions", k, KINDS) == ABSOLUTE for k in each]
        ).squeeze()
    return {"": found}


def extrapolate(
    baseline: str, label: np.ndarray, is_absolute: np.ndarray, has_chunk: bool
) -> np.ndarray:
    """A baseline's prediction of one episode's [steps, ...] label, from the steps before each."""
    chunks = (label if has_chunk else label[:, None]).astype(np.float64)
    taken = chunks[:, :1]
    rest = np.where(is_absolute, taken[:1], 0)
    past = np.concatenate([rest, rest, taken])
    last, before = past[1:-1], past[:-2]
    if baseline == STILL:
        predicted = np.where(is_absolute, last, 0)
    else:
        ahead = np.arange(1, chunks.shape[1] + 1).reshape(-1, *[1] * (chunks.ndim - 2))
        predicted = last + np.where(is_absolute, last - before, 0) * ahead
    return np.broadcast_to(predicted, chunks.shape).reshape(label.shape)


NEAREST_NEIGHBOR, PLAIN_KERNEL = LOOKUPS = "nearest_neighbor", "plain_kernel"

_MOST_SOLVED, _MOST_TUNED = 2048, 256  # More steps than these are thinned evenly.
_PICTURE_SIDE = 16
_WIDTHS, _RIDGES, _FOLDS = (1.0, 0.25, 4.0), (0.1, 0.001, 1.0), 4


def flatten_features(features: Mapping[str, np.ndarray]) -> Arrays:
    """The numeric features as [samples, size] floats. Pictures are averaged down to about 16×16."""
    rows = {}
    for key, value in features.items():
        if value.dtype.kind not in "biuf" or key == HISTORY_MASK:
            continue
        if _is_picture(value):
            for axis in (-3, -2):
                starts = np.arange(0, size := value.shape[axis], math.ceil(size / _PICTURE_SIDE))
                value = np.add.reduceat(value, starts, axis, np.float32)
        rows[key] = value.reshape(len(value), -1).astype(np.float64)
    return rows


class Lookup:
    """Answers from the demonstrations' steps. Every feature weighs the same in the distance."""

    def __init__(self, features: Arrays, labels: Arrays) -> None:
        self._scales = {key: _fit_scale(value) for key, value in features.items()}
        self._points, self._labels = self._embed(features), labels
        self._solved = _thin(len(self._points), _MOST_SOLVED)
        targets = np.hstack([x.reshape(len(x), -1) for x in labels.values()])
        targets = targets[self._solved].astype(np.float64)
        distances = measure_distances(self._points[self._solved], self._points[self._solved])
        self._regression = KernelRegression(distances, targets, *_tune_kernel(distances, targets))

    def predict(self, features: Arrays) -> dict[str, Arrays]:
        """Each baseline's labels, for features as `flatten_features` returns them."""
        distances = measure_distances(self._embed(features), self._points)
        flat = self._regression.predict(distances[:, self._solved])
        ends = np.cumsum([value[0].size for value in self._labels.values()])
        parts = zip(self._labels.items(), np.split(flat, ends[:-1], 1), strict=True)
        return {
            NEAREST_NEIGHBOR: {k: value[distances.argmin(1)] for k, value in self._labels.items()},
            PLAIN_KERNEL: {k: part.reshape(-1, *value.shape[1:]) for (k, value), part in parts},
        }

    def _embed(self, features: Arrays) -> np.ndarray:
        return np.hstack([(features[k] - mean) * gain for k, (mean, gain) in self._scales.items()])


def _fit_scale(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and the gain that gives a feature a total variance of about 1."""
    deviations = rows.std(0)
    # The floor keeps the noise in a column that hardly moves from ruling the distance.
    deviations = np.maximum(deviations, 0.1 * deviations.mean())
    is_constant = deviations <= 1e-12 * np.abs(rows).max(initial=0)
    return rows.mean(0), 1 / np.where(is_constant, np.inf, deviations * math.sqrt(rows.shape[1]))


def _thin(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


class KernelRegression:
    """Ridge regression with `KernelLearner`'s kernel, from the labelled points' distances."""

    def __init__(
        self, distances: np.ndarray, labels: np.ndarray, width: float, ridge: float
    ) -> None:
        self._width, self._mean = width, labels.mean(0)
        gram = self._kernel(distances) + ridge * np.eye(len(labels))
        self._weights = np.linalg.solve(gram, (labels - self._mean).reshape(len(labels), -1))

    def predict(self, distances: np.ndarray) -> np.ndarray:
        """The labels of new points, from their [new, labelled] distances."""
        return self._mean + (self._kernel(distances) @ self._weights).reshape(-1, *self._mean.shape)

    def _kernel(self, distances: np.ndarray) -> np.ndarray:
        scaled = distances / self._width
        return (1 + scaled) * np.exp(-scaled)


def _tune_kernel(distances: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """The width and the ridge that best predict each stretch of the demonstrations from the rest.

    Whole stretches are left out, since a single step is too well told by the steps beside it.
    """
    steps = _thin(len(targets), _MOST_TUNED)
    folds = np.array_split(steps, _FOLDS) if len(steps) >= _FOLDS else []

    def error(setting: tuple[float, float]) -> float:
        total = 0.0
        for fold in folds:
            rest = np.setdiff1d(steps, fold)
            regression = KernelRegression(distances[np.ix_(rest, rest)], targets[rest], *setting)
            predicted = regression.predict(distances[np.ix_(fold, rest)])
            total += np.square(predicted - targets[fold]).sum()
        return total

    return min(itertools.product(_WIDTHS, _RIDGES), key=error)


NO_CAMERA, OTHER_PICTURES = BLINDINGS = "no_camera", "other_pictures"


def replace_pictures(records: Sequence[Record]) -> dict[str, list[Record]]:
    """The records with their mean picture, and with the next record's at the same point in it."""
    first = records[0][0]
    keys = [key for key, value in first.items() if _is_picture(value)]
    if not keys or any(own[k].shape[1:] != first[k].shape[1:] for own, _ in records for k in keys):
        return {}
    means = {
        k: np.mean([own[k].mean(0) for own, _ in records], 0).astype(first[k].dtype) for k in keys
    }
    found: dict[str, list[Record]] = {NO_CAMERA: [], OTHER_PICTURES: []}
    for (own, labels), (other, _) in zip(records, [*records[1:], records[0]], strict=True):
        rows = np.arange(count := len(own[keys[0]])) * len(other[keys[0]]) // count
        found[NO_CAMERA].append(
            (own | {k: np.broadcast_to(means[k], own[k].shape) for k in keys}, labels)
        )
        found[OTHER_PICTURES].append((own | {k: other[k][rows] for k in keys}, labels))
    return found if len(records) > 1 else {}


def _is_picture(value: np.ndarray) -> bool:
    return value.ndim >= 4 and value.shape[-1] in (1, 3) and value.dtype.kind in "uf"


# By baseline, the outputs for each record.
Predictions = dict[str, list[Arrays]]


class Baselines:
    """Predicts the scored labels, under the keys of the model's predictions of them.

    Args:
      pairs: For each scored label, the key of its prediction.
      labels: One record's.
      has_chunk: Whether the labels have an axis of steps to come.

    Attributes:
      left_out: Why, for each baseline that the data does not allow.
    """

    def __init__(
        self,
        pairs: Mapping[str, str],
        labels: Arrays,
        actions: ActionKinds,
        has_chunk: bool,
    ) -> None:
        self._pairs, self._has_chunk = pairs, has_chunk
        self._readings = interpret_actions(actions, {key: labels[key] for key in pairs})
        self.left_out: dict[str, str] = {}

    def leave_out(self, names: Sequence[str], reason: str) -> None:
        self.left_out = dict.fromkeys(names, reason) | self.left_out

    def is_kept(self, name: str) -> bool:
        return not name.startswith(tuple(self.left_out))

    def from_past_actions(self, records: Sequence[Record]) -> Predictions:
        """Staying still and constant velocity."""
        if any(len(labels[key]) < 2 for _, labels in records for key in self._pairs):
            self.leave_out(MOTIONS, "they need episodes with a sample for each of 2 or more steps")
        return {
            baseline + ending: [
                {
                    output: extrapolate(baseline, labels[k], is_absolute[k], self._has_chunk)
                    for k, output in self._pairs.items()
                }
                for _, labels in records
            ]
            for ending, is_absolute in self._readings.items()
            for baseline in filter(self.is_kept, MOTIONS)
        }

    def from_demonstrations(
        self, demos: Sequence[Record], queries: Sequence[Record]
    ) -> Predictions:
        """Nearest neighbour and the plain kernel."""
        records = [
            (flatten_features(features), {out: labels[k] for k, out in self._pairs.items()})
            for features, labels in [*demos, *queries]
        ]
        shapes = {
            tuple(v.shape[1:] for side in record for v in side.values()) for record in records
        }
        if len(shapes) > 1 or not records[0][0]:
            self.leave_out(LOOKUPS, "they need numeric features, and samples of one shape")
        if not all(map(self.is_kept, LOOKUPS)):
            return {}
        lookup = Lookup(*join_records(records[: len(demos)]))
        found = [lookup.predict(features) for features, _ in records[len(demos) :]]
        return {baseline: [outputs[baseline] for outputs in found] for baseline in LOOKUPS}
