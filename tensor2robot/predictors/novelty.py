"""What a predictor adds to a model's novelty: its unit, and a watch on each camera."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot.export.arrays import Arrays
from tensor2robot.export.manifest import FEATURES, under
from tensor2robot.specs.keys import NOVELTY

_GAPS = 5  # The unit, in how far the usual demonstration strays from the others.
_FURTHER = 1.25  # A correction that starts at a novelty of 1 reaches at least this much further.
_FEWEST_DEMONSTRATIONS, _MOST_ROWS = 3, 200
_CELLS, _PIXELS_PER_CELL = 6, 4
_FEWEST_FRAMES = 10  # Fewer say nothing of how much a view varies.
_OTHER_LIGHT = 0.15  # How far a tint or a moved lamp takes a thumbnail.
_FLAT = 1 / 3  # Of the demonstrations' least contrast.


def measure_unit(points: np.ndarray, owners: np.ndarray) -> float:
    """The distance that is a novelty of 1, from the samples' embeddings and their demonstrations.

    A new episode may start on a side where none of five did, so the unit is nearly their whole
    reach from their centre. Where they keep close to one another, it is as little as a third of
    that. A demonstration that reaches much further than the usual one is left out: it may be a
    correction, which must make only its own surroundings known.
    """
    points = points.astype(np.float64) - np.median(points, 0)
    squares, reaches = np.square(points).sum(1), np.zeros(owners.max() + 1)
    np.maximum.at(reaches, owners, np.sqrt(squares))
    is_usual = reaches <= _FURTHER * np.quantile(reaches[owners], 0.5, method="lower")
    widest, gaps = 0.9 * reaches[is_usual].max(), []
    numbers = np.intersect1d(np.flatnonzero(is_usual), owners)
    if len(numbers) < _FEWEST_DEMONSTRATIONS:
        return float(widest)
    for number in numbers:
        own = np.flatnonzero(owners == number)
        own, others = own[:: 1 + len(own) // _MOST_ROWS], owners != number
        distances = squares[own, None] + squares[others] - 2 * points[own] @ points[others].T
        gaps.append(np.sqrt(max(distances.min(1).max(), 0)))
    return float(np.clip(_GAPS * np.median(gaps), widest / 3, widest))


def measure_views(samples: Arrays) -> dict[str, Any]:
    """Each camera's usual thumbnail and its range, which no training can learn to ignore."""
    features, views = under(FEATURES, samples), {}
    for path, frames in features.items():
        is_picture = frames.dtype == np.uint8 and frames.ndim in (4, 5)
        if is_picture and len(frames) >= _FEWEST_FRAMES and f"{path}_mask" not in features:
            thumbnails, contrasts = _shrink(frames)
            usual = thumbnails.mean(0).round(3)
            views[path] = {
                "usual": usual.tolist(),
                "reach": float(_measure_distances(thumbnails, usual).max()),
                "contrast": float(contrasts.min()),
            }
    return views


def score_views(views: Mapping[str, Any], batch: Arrays, novelty: np.ndarray) -> Arrays:
    """Each camera's `novelty/<path>`, and a `novelty` that those above 1 have raised."""
    scores = {}
    for path, view in views.items():
        thumbnails, contrasts = _shrink(batch[path])
        distances = _measure_distances(thumbnails, np.array(view["usual"]))
        score = np.maximum(
            distances / (1.5 * view["reach"] + _OTHER_LIGHT),
            _FLAT * view["contrast"] / np.maximum(contrasts, 0.1),
        )
        scores[f"{NOVELTY}/{path}"] = score = score.astype(novelty.dtype).reshape(novelty.shape)
        novelty = np.where(score > 1, np.maximum(score, novelty), novelty)
    return {**scores, NOVELTY: novelty}


def _shrink(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The newest frames' thumbnails, at one brightness, and their contrast in grey levels."""
    frames, side = frames[:, -1] if frames.ndim == 5 else frames, _CELLS * _PIXELS_PER_CELL
    rows, columns = ((2 * np.arange(side) + 1) * size // (2 * side) for size in frames.shape[1:3])
    pixels = frames[:, rows[:, None], columns].astype(np.float32)
    cells = pixels.reshape(len(frames), _CELLS, _PIXELS_PER_CELL, _CELLS, _PIXELS_PER_CELL, -1)
    cells = cells.mean((2, 4))
    flat = cells.reshape(len(frames), -1).astype(np.float64)
    return flat / (flat.mean(1, keepdims=True) + 5), cells.std((1, 2)).mean(1)


def _measure_distances(thumbnails: np.ndarray, usual: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(thumbnails - usual).mean(1))
