"""Choosing a kernel's scales by how well it predicts each demonstration from the others."""

import dataclasses

import numpy as np

from tensor2robot.predictors.novelty import measure_distances
from tensor2robot.specs.motion import find_idle_scales

RIDGE, NUM_PHASES = 0.05, 4
_SHARED_STEPS, _PHASE_STEPS, _RATE, _SAMPLES = 10, 15, 0.1, 300
_PHASE_WIDTH = 0.6  # In phases.
_SMALL_ERROR = 0.5  # In an action's spreads. Larger errors count by their size, not its square.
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


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A gated `KernelLearner`'s kernel: each phase of the task has scales of its own.

    Attributes:
      scales: [phases, columns] factors for the inputs.
      gate: [columns + 1, phases] weights and biases, whose softmax tells a sample's phase.
    """

    scales: np.ndarray
    gate: np.ndarray

    def find_phases(self, inputs: np.ndarray) -> np.ndarray:
        return _softmax(inputs @ self.gate[:-1] + self.gate[-1])

    def compare(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        gates = (np.sqrt(self.find_phases(inputs)).T for inputs in (first, second))
        first, second = first - second.mean(0), second - second.mean(0)
        total = np.zeros((len(first), len(second)))
        for scales, rows, columns in zip(self.scales, *gates, strict=True):
            distances = measure_distances(first * scales, second * scales)
            total += np.outer(rows, columns) * (1 + distances) * np.exp(-distances)
        return total


def fit_kernel(
    inputs: np.ndarray, targets: np.ndarray, episodes: np.ndarray, streams: np.ndarray
) -> Kernel:
    """Scales that suit the whole task, and then each quarter of the demonstrations' time.

    What matters changes as a task goes on: first where the object is, and later the goal.
    `streams` numbers each column's stream.
    """
    progress = np.zeros(len(episodes))
    for episode in np.unique(episodes):
        progress[episodes == episode] = np.linspace(0, NUM_PHASES, np.sum(episodes == episode))
    phases = _softmax(
        -np.square((progress[:, None] - np.arange(NUM_PHASES) - 0.5) / _PHASE_WIDTH) / 2
    )
    data = targets, episodes, streams
    shared = _fit_scales(inputs, *data, np.ones(len(inputs)), _SHARED_STEPS)
    own = [_fit_scales(inputs * shared, *data, weights, _PHASE_STEPS) for weights in phases.T]
    gate = _fit_gate(inputs * shared, phases)
    return Kernel(shared * np.array(own), gate * np.r_[shared, 1][:, None])


def _fit_gate(inputs: np.ndarray, phases: np.ndarray) -> np.ndarray:
    """Logistic regression with a ridge of 1, by Newton steps with a bound for the curvature."""
    mean = inputs.mean(0)
    rows = np.c_[inputs - mean, np.ones(len(inputs))]
    inverse = np.linalg.inv(rows.T @ rows / 2 + np.eye(rows.shape[1]))
    gate = np.zeros((rows.shape[1], phases.shape[1]))
    for _ in range(100):
        gate -= inverse @ (rows.T @ (_softmax(rows @ gate) - phases) + gate)
    gate[-1] -= mean @ gate[:-1]
    return gate


def _fit_scales(
    inputs: np.ndarray,
    targets: np.ndarray,
    episodes: np.ndarray,
    streams: np.ndarray,
    weights: np.ndarray,
    num_steps: int,
) -> np.ndarray:
    """Factors for the columns of `inputs` that lower the error on a demonstration that is left out.

    Each column has a factor of its own, and shares another with the rest of its stream. A few steps
    of Adam find them, and stop long before they could overfit. `weights` are the samples'.
    """
    if len(np.unique(episodes)) < 2:
        return np.ones(inputs.shape[1])
    stride = -(-len(inputs) // max(_SAMPLES, 10 * len(np.unique(episodes))))
    inputs, data = inputs[::stride], [own[::stride] for own in (targets, episodes, weights)]
    size = inputs.shape[1]
    logs, mean, square = np.zeros((3, size + streams.max() + 1))
    for step in range(1, num_steps + 1):
        own = _find_gradient(inputs * np.exp(logs[:size] + logs[size:][streams]), *data)
        gradient = np.concatenate([own, np.bincount(streams, own)])
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        logs -= _RATE * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-9)
    return np.exp(logs[:size] + logs[size:][streams])


def _find_gradient(
    points: np.ndarray, targets: np.ndarray, episodes: np.ndarray, importances: np.ndarray
) -> np.ndarray:
    """That of the left-out error, sum √(c² + e²), in the logarithm of each column's scale.

    With A = (K + λI)⁻¹, demonstration d's error is solve(A[d, d], (A·Y)[d]), so one inverse serves.
    """
    points = points - points.mean(0)
    distances = measure_distances(points, points)
    decay = np.exp(-distances)
    inverse = np.linalg.inv((1 + distances) * decay + RIDGE * np.eye(len(points)))
    weights, by_kernel = inverse @ (targets - targets.mean(0)), np.zeros_like(inverse)
    for episode in np.unique(episodes):
        own = np.flatnonzero(episodes == episode)
        block = np.linalg.inv(inverse[np.ix_(own, own)])
        errors = block @ weights[own]
        slopes = block @ (importances[own, None] * errors / np.hypot(_SMALL_ERROR, errors))
        by_kernel += (inverse[:, own] @ slopes) @ (inverse[:, own] @ errors - weights).T
    by_square = -(by_kernel + by_kernel.T) * decay
    return np.square(points).T @ by_square.sum(1) - np.sum(by_square @ points * points, 0)


class LeftOut:
    """Predicts each demonstration from the others, as the task would."""

    def __init__(self, kernel: Kernel, inputs: np.ndarray, episodes: np.ndarray) -> None:
        self._kernel, self._inputs, self._episodes = kernel, inputs, episodes
        self._matrix = kernel.compare(inputs, inputs)
        self._inverse = np.linalg.inv(self._matrix + RIDGE * np.eye(len(episodes)))

    def predict(self, targets: np.ndarray, queries: np.ndarray | None = None) -> np.ndarray:
        """The predictions of `targets`, at the samples or at `queries` in their place."""
        kernel = self._matrix if queries is None else self._kernel.compare(queries, self._inputs)
        weights, ones = self._inverse @ targets, self._inverse.sum(1, keepdims=True)
        predictions = np.empty_like(targets)
        for episode in np.unique(self._episodes):
            own = self._episodes == episode
            mean = targets[~own].mean(0)
            whole = weights - ones * mean
            errors = np.linalg.solve(self._inverse[np.ix_(own, own)], whole[own])
            predictions[own] = mean + kernel[own] @ (whole - self._inverse[:, own] @ errors)
        return predictions


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)
