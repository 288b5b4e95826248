"""A watch on each camera, on features that no training can learn to ignore."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot.export.arrays import Arrays
from tensor2robot.predictors.novelty import measure_distances
from tensor2robot.specs.keys import NOVELTY

_CELLS, _PIXELS_PER_CELL = 6, 4
_FEWEST_FRAMES = 10  # Fewer say nothing of how much a view varies.
_KEPT_FRAMES = 24
_OTHER_LIGHT = 0.1  # How far a moved lamp takes a thumbnail.
_FLAT = 1 / 3  # Of the demonstrations' least contrast.
_BETTER = 1.25  # How many times better a fault must explain a frame than no fault does.


def measure_views(features: Arrays, owners: np.ndarray) -> dict[str, Any]:
    """What each camera usually shows, from the samples and the numbers of their demonstrations."""
    views = {}
    for path, frames in features.items():
        is_picture = frames.dtype == np.uint8 and frames.ndim in (4, 5)
        if is_picture and len(frames) >= _FEWEST_FRAMES and f"{path}_mask" not in features:
            pixels = _sample_pixels(frames)
            thumbnails, contrasts = _shrink(pixels)
            views[path] = {
                "thumbnails": _spread_out(thumbnails).round(2).tolist(),
                "reach": float(_compare(thumbnails, thumbnails.mean(0)[None]).max()),
                "contrast": float(contrasts.min()),
                "exchange": _fit_exchange(thumbnails).round(3).tolist(),
                "repeats": _count_repeats(pixels, owners),
            }
    return views


def score_views(views: Mapping[str, Any], batch: Arrays, novelty: np.ndarray) -> Arrays:
    """Each camera's `novelty/<path>`, and a `novelty` that those above 1 have raised."""
    live = [key for key, own in views.items() if own["repeats"]]  # A goal is like its camera.
    scores = {}
    for path, view in views.items():
        others = [views[key]["thumbnails"] for key in live if key != path and path in live]
        score = _score_frames(batch[path], view, others)
        scores[f"{NOVELTY}/{path}"] = score = score.astype(novelty.dtype).reshape(novelty.shape)
        novelty = np.where(score > 1, np.maximum(score, novelty), novelty)
    return {**scores, NOVELTY: novelty}


def _score_frames(frames: np.ndarray, view: Mapping[str, Any], others: list[Any]) -> np.ndarray:
    """Above 1 for a frame that is flat, far from all, or more like a known fault than like any.

    Those faults are another camera's frame, one that is turned over, and red exchanged with blue.
    """
    pixels, known = _sample_pixels(frames), np.asarray(view["thumbnails"])
    thumbnails, contrasts = _shrink(pixels)
    faults = np.concatenate([known[:, ::-1], known[:, ::-1, ::-1], *others])
    distance, to_fault = (_compare(thumbnails, own).min(1) for own in (known, faults))
    scores = [
        _FLAT * view["contrast"] / np.maximum(contrasts, 0.1),
        distance / (1.5 * view["reach"] + _OTHER_LIGHT),
        distance / (_BETTER * to_fault + 0.03),
        _measure_warmth(thumbnails) @ np.asarray(view["exchange"]),
    ]
    return np.max(scores, 0)


def _fit_exchange(thumbnails: np.ndarray) -> np.ndarray:
    """Weights for `_measure_warmth` that give over 1 where red and blue are exchanged.

    They are a linear discriminant, and leave room for as much as the demonstrations vary.
    """
    warmth = _measure_warmth(thumbnails)
    weights = np.linalg.solve(np.cov(warmth.T) + 1e-4 * np.eye(_CELLS**2), warmth.mean(0))
    usual = warmth @ weights
    return weights / min(-0.3 * usual.mean(), usual.min() - 0.6 * usual.mean(), -0.5)


def _measure_warmth(thumbnails: np.ndarray) -> np.ndarray:
    return (thumbnails[..., 0] - thumbnails[..., 2]).reshape(len(thumbnails), -1)


def _count_repeats(pixels: np.ndarray, owners: np.ndarray) -> int | None:
    """The most steps that one frame lasted. None for a goal's picture, which never changes."""
    is_new, is_first = np.diff(pixels, axis=0).any((1, 2, 3)), np.diff(owners) > 0
    ends = np.flatnonzero(np.r_[True, is_new | is_first, True])
    return int(np.diff(ends).max()) if (is_new & ~is_first).any() else None


def _sample_pixels(frames: np.ndarray) -> np.ndarray:
    """A small grid of each sample's newest frame, in colour."""
    frames, side = frames[:, -1] if frames.ndim == 5 else frames, _CELLS * _PIXELS_PER_CELL
    rows, columns = ((2 * np.arange(side) + 1) * size // (2 * side) for size in frames.shape[1:3])
    channels = np.arange(3) % frames.shape[-1]
    return frames[:, rows[:, None], columns][..., channels].astype(np.float32)


def _shrink(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Thumbnails in which each channel has one brightness, and their contrast in grey levels."""
    cells = pixels.reshape(-1, _CELLS, _PIXELS_PER_CELL, _CELLS, _PIXELS_PER_CELL, 3).mean((2, 4))
    return cells / (cells.mean((1, 2), np.float64, keepdims=True) + 5), cells.std((1, 2)).mean(1)


def _spread_out(thumbnails: np.ndarray) -> np.ndarray:
    """Some that stand for all: each is the farthest from those before it."""
    kept, distances = [thumbnails.mean(0)], np.full(len(thumbnails), np.inf)
    for _ in range(_KEPT_FRAMES):
        distances = np.minimum(distances, _compare(thumbnails, kept[-1][None])[:, 0])
        kept.append(thumbnails[distances.argmax()])
    return np.array(kept)


def _compare(thumbnails: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The root mean square between each thumbnail and each known one."""
    first, second = thumbnails.reshape(len(thumbnails), -1), known.reshape(len(known), -1)
    return measure_distances(first, second) / np.sqrt(first.shape[1])
