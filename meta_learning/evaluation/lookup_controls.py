"""Nearest neighbour and kernel regression on the raw features: adapting with no training."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from tensor2robot.predictors.checks import Arrays
from tensor2robot.specs.window import HISTORY_MASK

NEAREST_NEIGHBOR, PLAIN_KERNEL = "nearest_neighbor", "plain_kernel"

_MOST_SOLVED, _MOST_TUNED = 2048, 256  # More steps than these are thinned evenly.
_PICTURE_SIDE = 16
_WIDTHS, _RIDGES, _FOLDS = (1.0, 0.25, 4.0), (0.1, 0.001, 1.0), 4


def comparable(features: Mapping[str, np.ndarray]) -> Arrays:
    """The numeric features as [samples, size] floats. Pictures are averaged down to about 16×16."""
    rows = {}
    for key, value in features.items():
        if value.dtype.kind not in "biuf" or key == HISTORY_MASK:
            continue
        if value.ndim >= 4 and value.shape[-1] in (1, 3):
            for axis in (-3, -2):
                starts = np.arange(0, size := value.shape[axis], math.ceil(size / _PICTURE_SIDE))
                value = np.add.reduceat(value, starts, axis, np.float32)
        rows[key] = value.reshape(len(value), -1).astype(np.float64)
    return rows


class Lookup:
    """Answers from the demonstrations' steps. Every feature weighs the same in the distance.

    Args:
      features: The demonstrations', as `comparable` returns them.
      labels: What to predict, with a row for each of their steps.
    """

    def __init__(self, features: Arrays, labels: Arrays) -> None:
        self._scales = {key: _scale(value) for key, value in features.items()}
        self._points, self._labels = self._placed(features), labels
        self._solved = _thinned(len(self._points), _MOST_SOLVED)
        targets = np.hstack([x.reshape(len(x), -1) for x in labels.values()])[self._solved]
        distances = _distances(self._points[self._solved], self._points[self._solved])
        self._width, ridge = _tuned(distances, targets)
        self._mean, self._weights = _solve(distances, targets, self._width, ridge)

    def predict(self, features: Arrays) -> dict[str, Arrays]:
        """Each control's labels, for features as `comparable` returns them."""
        distances = _distances(self._placed(features), self._points)
        flat = self._mean + _kernel(distances[:, self._solved] / self._width) @ self._weights
        ends = np.cumsum([value[0].size for value in self._labels.values()])
        parts = zip(self._labels.items(), np.split(flat, ends[:-1], 1), strict=True)
        return {
            NEAREST_NEIGHBOR: {k: value[distances.argmin(1)] for k, value in self._labels.items()},
            PLAIN_KERNEL: {k: part.reshape(-1, *value.shape[1:]) for (k, value), part in parts},
        }

    def _placed(self, features: Arrays) -> np.ndarray:
        return np.hstack([(features[k] - mean) * gain for k, (mean, gain) in self._scales.items()])


def _scale(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and the gain that gives a feature a total variance of about 1."""
    deviations = rows.std(0)
    # The floor keeps the noise in a column that hardly moves from ruling the distance.
    deviations = np.maximum(deviations, 0.1 * deviations.mean())
    is_constant = deviations <= 1e-12 * np.abs(rows).max(initial=0)
    return rows.mean(0), 1 / np.where(is_constant, np.inf, deviations * math.sqrt(rows.shape[1]))


def _thinned(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    squares = np.square(rows).sum(1)[:, None] + np.square(others).sum(1) - 2 * rows @ others.T
    return np.asarray(np.sqrt(np.maximum(squares, 0)))


def _kernel(distances: np.ndarray) -> np.ndarray:
    return np.asarray((1 + distances) * np.exp(-distances))


def _solve(
    distances: np.ndarray, targets: np.ndarray, width: float, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    mean = targets.mean(0, np.float64)
    gram = _kernel(distances / width) + ridge * np.eye(len(targets))
    return mean, np.linalg.solve(gram, targets - mean)


def _tuned(distances: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """The width and the ridge that best predict each stretch of the demonstrations from the rest.

    Whole stretches are left out, since a single step is too well told by the steps beside it.
    """
    steps = _thinned(len(targets), _MOST_TUNED)
    folds = np.array_split(steps, _FOLDS) if len(steps) >= _FOLDS else []

    def error(setting: tuple[float, float]) -> float:
        total = 0.0
        for asked in folds:
            shown = np.setdiff1d(steps, asked)
            mean, weights = _solve(distances[np.ix_(shown, shown)], targets[shown], *setting)
            predicted = mean + _kernel(distances[np.ix_(asked, shown)] / setting[0]) @ weights
            total += np.square(predicted - targets[asked]).sum()
        return total

    return min(itertools.product(_WIDTHS, _RIDGES), key=error)
