"""The controls: answers from the same pictures and demonstrations, with no gradient step."""

import numpy as np

from tensor2robot.research.pose_env.environment import RADIUS
from tensor2robot.research.simulation import RayCamera

_YELLOW = np.array([255, 217, 26])
_STRETCH_PENALTY = 0.01  # Chosen on validation tasks.


def with_mean_residual(answers: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Shifts the [tasks, scenes, 2] `answers` after those that are `shown` by their mean error."""
    count = shown.shape[1]
    return answers[:, count:] + (shown - answers[:, :count]).mean(1, keepdims=True)


def calibrated(images: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Finds the ball by its colour, and fits a map from the table to the `shown` answers.

    It knows the average camera. The map turns, scales and shifts, and a penalty keeps it from
    stretching further than the demonstrations bear out.
    """
    weights = (np.abs(images - _YELLOW).max(-1) < 20) + 1e-9
    table = RayCamera().on_plane(RADIUS) @ [1, 1j]
    places = (weights * table).sum((-2, -1)) / weights.sum((-2, -1))
    terms, count = np.stack([np.ones_like(places), places, places.conj()], -1), shown.shape[1]
    across = terms[:, :count].conj().swapaxes(1, 2)
    gram = across @ terms[:, :count] + np.diag([0, 1e-9, _STRETCH_PENALTY])
    answers = terms[:, count:] @ np.linalg.solve(gram, across @ shown @ [[1], [1j]])
    return np.concatenate([answers.real, answers.imag], -1)
