"""Distances between samples, and the unit of a task's novelty."""

import numpy as np

_GAPS = 5  # The unit, in how far the usual demonstration strays from the others.
_FURTHER = 1.25  # A correction that starts at a novelty of 1 reaches at least this much further.
_FEWEST_DEMONSTRATIONS, _MOST_ROWS = 3, 200


def measure_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The [n, m] Euclidean distances between [n, size] and [m, size] rows."""
    squares = np.square(first).sum(1)[:, None] + np.square(second).sum(1) - 2 * first @ second.T
    return np.sqrt(np.maximum(squares, 0))


def measure_unit(points: np.ndarray, owners: np.ndarray) -> tuple[float, float | None]:
    """The distance that is a novelty of 1, from the samples' embeddings and their demonstrations.

    A new episode may start on a side where none of five did, so the unit is nearly their whole
    reach from their centre. Where they keep close to one another, it is as little as a third of
    that. A demonstration that reaches much further than the usual one is left out: it may be a
    correction, which must make only its own surroundings known.

    Returns the unit, and how far the usual demonstration strays from the others, if enough can say.
    """
    points = points.astype(np.float64) - np.median(points, 0)
    reaches = np.zeros(owners.max() + 1)
    np.maximum.at(reaches, owners, np.linalg.norm(points, axis=1))
    is_usual = reaches <= _FURTHER * np.quantile(reaches[owners], 0.5, method="lower")
    widest, gaps = 0.9 * reaches[is_usual].max(), []
    numbers = np.intersect1d(np.flatnonzero(is_usual), owners)
    has_enough = len(numbers) >= _FEWEST_DEMONSTRATIONS
    if len(np.unique(owners)) < _FEWEST_DEMONSTRATIONS:
        return float(widest), None
    for number in numbers if has_enough else np.unique(owners):
        own = np.flatnonzero(owners == number)
        own, others = own[:: 1 + len(own) // _MOST_ROWS], owners != number
        gaps.append(measure_distances(points[own], points[others]).min(1).max())
    gap = float(np.median(gaps))
    return float(np.clip(_GAPS * gap, widest / 3, widest) if has_enough else widest), gap
