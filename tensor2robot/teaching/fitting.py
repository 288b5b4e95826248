"""Choosing a kernel's scales by how well it predicts each demonstration from the others."""

from collections.abc import Sequence

import numpy as np

from tensor2robot.specs.motion import find_idle_scales

RIDGE = 0.1
_STEPS, _RATE, _SAMPLES = 20, 0.05, 300
_ROUGHNESS = 3


def scale_state(values: np.ndarray) -> np.ndarray:
    """Gives each of [samples, columns] the same spread, and all together a variance of 1."""
    levels = np.array([len(np.unique(column)) for column in values.T])
    spread = np.maximum(values.std(0), find_idle_scales(values.mean(0), values.std(0), levels))
    return 1 / (np.maximum(spread, 1e-12) * np.sqrt(values.shape[1]))


def scale_parts(values: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Gives a camera's parts a variance of 1 in all, and less of it to those that flicker."""
    bends = (values[2:] - 2 * values[1:-1] + values[:-2])[episodes[2:] == episodes[:-2]]
    variance, roughness = values.var(0), np.square(bends).sum(0) / max(len(bends), 1)
    scales = np.sqrt(variance / (variance + _ROUGHNESS * roughness + 1e-9))
    return scales / max(np.sqrt(variance @ np.square(scales)), 0.05)


def fit_scales(
    inputs: np.ndarray, targets: np.ndarray, episodes: np.ndarray, streams: np.ndarray
) -> np.ndarray:
    """Factors for the columns of `inputs` that lower the error on a demonstration that is left out.

    Each column has a factor of its own, and shares another with the rest of its stream, which
    `streams` numbers. A few steps of Adam find them, and stop long before they could overfit.
    """
    if len(np.unique(episodes)) < 2:
        return np.ones(inputs.shape[1])
    stride = -(-len(inputs) // max(_SAMPLES, 10 * len(np.unique(episodes))))
    inputs, targets, episodes = inputs[::stride], targets[::stride], episodes[::stride]
    size = inputs.shape[1]
    logs, mean, square = np.zeros((3, size + streams.max() + 1))
    for step in range(1, _STEPS + 1):
        own = _find_gradient(inputs * np.exp(logs[:size] + logs[size:][streams]), targets, episodes)
        gradient = np.concatenate([own, np.bincount(streams, own)])
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        logs -= _RATE * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-9)
    return np.exp(logs[:size] + logs[size:][streams])


def _find_gradient(points: np.ndarray, targets: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """That of the left-out error, sum √(1 + e²), in the logarithm of each column's scale.

    With A = (K + λI)⁻¹, demonstration d's error is solve(A[d, d], (A·Y)[d]), so one inverse serves.
    """
    points = points - points.mean(0)
    distances = _measure_distances(points, points)
    decay = np.exp(-distances)
    inverse = np.linalg.inv((1 + distances) * decay + RIDGE * np.eye(len(points)))
    weights, by_kernel = inverse @ (targets - targets.mean(0)), np.zeros_like(inverse)
    for episode in np.unique(episodes):
        own = np.flatnonzero(episodes == episode)
        block = np.linalg.inv(inverse[np.ix_(own, own)])
        errors = block @ weights[own]
        slopes = block @ (errors / np.sqrt(1 + errors**2))
        by_kernel += (inverse[:, own] @ slopes) @ (inverse[:, own] @ errors - weights).T
    by_square = -(by_kernel + by_kernel.T) * decay
    return np.square(points).T @ by_square.sum(1) - np.sum(by_square @ points * points, 0)


class LeftOut:
    """Predicts each demonstration from the others, as the task's kernel would.

    Args:
      embeddings: The samples' [samples, size] points, for each of the kernels that are averaged.
      episodes: Each sample's demonstration.
    """

    def __init__(self, embeddings: Sequence[np.ndarray], episodes: np.ndarray) -> None:
        self._embeddings, self._episodes = embeddings, episodes
        self._kernel = self._compare(embeddings)
        self._inverse = np.linalg.inv(self._kernel + RIDGE * np.eye(len(episodes)))

    def predict(
        self, targets: np.ndarray, queries: Sequence[np.ndarray] | None = None
    ) -> np.ndarray:
        """The predictions of `targets`, at the samples or at `queries` in their place."""
        kernel = self._kernel if queries is None else self._compare(queries)
        weights, ones = self._inverse @ targets, self._inverse.sum(1, keepdims=True)
        predictions = np.empty_like(targets)
        for episode in np.unique(self._episodes):
            own = self._episodes == episode
            mean = targets[~own].mean(0)
            whole = weights - ones * mean
            errors = np.linalg.solve(self._inverse[np.ix_(own, own)], whole[own])
            predictions[own] = mean + kernel[own] @ (whole - self._inverse[:, own] @ errors)
        return predictions

    def _compare(self, queries: Sequence[np.ndarray]) -> np.ndarray:
        total = np.zeros((len(self._episodes),) * 2)
        for first, second in zip(queries, self._embeddings, strict=True):
            distances = _measure_distances(first - second.mean(0), second - second.mean(0))
            total += (1 + distances) * np.exp(-distances)
        return total / len(queries)


def _measure_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    squares = np.square(first).sum(1)[:, None] + np.square(second).sum(1) - 2 * first @ second.T
    return np.sqrt(np.maximum(squares, 0))
