"""The unit of a task's novelty."""

import numpy as np

_GAPS = 5  # The unit, in how far the usual demonstration strays from the others.
_FURTHER = 1.25  # A correction that starts at a novelty of 1 reaches at least this much further.
_FEWEST_DEMONSTRATIONS, _MOST_ROWS = 3, 200


def measure_unit(points: np.ndarray, owners: np.ndarray) -> tuple[float, float | None]:
    """The distance that is a novelty of 1, from the samples' embeddings and their demonstrations.

    A new episode may start on a side where none of five did, so the unit is nearly their whole
    reach from their centre. Where they keep close to one another, it is as little as a third of
    that. A demonstration that reaches much further than the usual one is left out: it may be a
    correction, which must make only its own surroundings known.

    Returns the unit, and how far the usual demonstration strays from the others, if enough can say.
    """
    points = points.astype(np.float64) - np.median(points, 0)
    squares, reaches = np.square(points).sum(1), np.zeros(owners.max() + 1)
    np.maximum.at(reaches, owners, np.sqrt(squares))
    is_usual = reaches <= _FURTHER * np.quantile(reaches[owners], 0.5, method="lower")
    widest, gaps = 0.9 * reaches[is_usual].max(), []
    numbers = np.intersect1d(np.flatnonzero(is_usual), owners)
    has_enough = len(numbers) >= _FEWEST_DEMONSTRATIONS
    if len(np.unique(owners)) < _FEWEST_DEMONSTRATIONS:
        return float(widest), None
    for number in numbers if has_enough else np.unique(owners):
        own = np.flatnonzero(owners == number)
        own, others = own[:: 1 + len(own) // _MOST_ROWS], owners != number
        distances = squares[own, None] + squares[others] - 2 * points[own] @ points[others].T
        gaps.append(np.sqrt(max(distances.min(1).max(), 0)))
    gap = float(np.median(gaps))
    return float(np.clip(_GAPS * gap, widest / 3, widest) if has_enough else widest), gap
