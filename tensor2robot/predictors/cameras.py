"""Noticing a camera that is covered, turned or swapped, whatever the model makes of it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot.export.arrays import Arrays
from tensor2robot.export.manifest import FEATURES, under
from tensor2robot.specs.keys import NOVELTY

_CELLS, _PIXELS_PER_CELL = 6, 4
_FEWEST_FRAMES = 10  # Fewer say nothing of how much a view varies.
_OTHER_LIGHT = 0.15  # How far a tint or a moved lamp takes a thumbnail.
_FLAT = 1 / 3  # Of the demonstrations' least contrast.


def measure_views(samples: Arrays) -> dict[str, Any]:
    """For each camera of a task's samples, its usual thumbnail and how far from that it goes."""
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
