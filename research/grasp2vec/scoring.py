"""Retrieving, localising and lifting objects, by a Grasp2Vec export or by two baselines."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensor2robot.errors import ConfigError
from tensor2robot.research.grasp2vec.grasps import Grasp, create_camera, grasp_at, scatter_things
from tensor2robot.research.grasp2vec.model import spread
from tensor2robot.research.regions import finding
from tensor2robot.research.simulation.things import HEIGHT

_SLACK = 2  # Pixels.
_LEVELS = 4
_OUTLINE_GAIN = 4


class Embedded(NamedTuple):
    """For N grasps: how each scene changed and its goal, [N, size], and [N, H, W] heat maps."""

    changes: np.ndarray
    goals: np.ndarray
    heatmaps: np.ndarray


def embed(predictor: Any, grasps: Sequence[Grasp]) -> Embedded:
    """What an export makes of them, with heat maps as large as the images."""
    outputs = [predictor.predict(grasp.images) for grasp in grasps]
    pre, post, goal, maps = (
        np.array([output[key] for output in outputs])
        for key in ("pre_vector", "post_vector", "goal_vector", "heatmap")
    )
    return Embedded(pre - post, goal, _enlarge(maps, len(grasps[0].mask)))


def _enlarge(maps: np.ndarray, size: int) -> np.ndarray:
    # With an image one pixel more than a multiple of the stride, corner cells are on corner pixels.
    cells = np.arange(maps.shape[1])
    pixels = np.linspace(0, cells[-1], size)
    weights = np.exp(-np.square(pixels[:, None] - cells) / 2)  # Smooths over about a cell.
    weights /= weights.sum(1, keepdims=True)
    return weights @ maps @ weights.T


def embed_outlines(grasps: Sequence[Grasp]) -> Embedded:
    """A baseline: random features of a Gaussian kernel on regions' colours and outlines."""
    gains = np.zeros(finding.NUM_COLUMNS, np.float32)
    gains[finding.COLOR], gains[finding.OUTLINE] = 3, _OUTLINE_GAIN
    waves = gains[:, None] * _waves()
    found, size = [], len(grasps[0].mask)
    for grasp in grasps:
        regions = [finding.region_finder(6)(image) for image in grasp.images.values()]
        pre, post, goal = (np.hstack([np.sin(x @ waves), np.cos(x @ waves)]) for x in regions)
        goal = goal[:1].sum(0)
        maps = spread(regions[0][None], (pre @ goal)[None, :, None], size, size)[0, ..., 0]
        found.append((pre.sum(0) - post.sum(0), goal, _enlarge(maps.numpy(), size)))
    return Embedded(*map(np.array, zip(*found, strict=True)))


@functools.cache
def _waves() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((finding.NUM_COLUMNS, 512), np.float32)


def embed_colors(grasps: Sequence[Grasp]) -> Embedded:
    """A baseline: colour histograms, of whole objects and around each place in the scene."""
    found = []
    for grasp in grasps:
        pre, post, goal = (_one_hot(image) for image in grasp.images.values())
        in_scene = pre.any((0, 1)) & (pre.mean((0, 1)) < 0.5)
        wanted = goal.sum((0, 1)) * in_scene
        size = len(pre)
        window = np.abs(np.arange(size)[:, None] - np.arange(size)) <= size // 10
        nearby = np.einsum("ah,hwc,bw->abc", window, pre * 1.0, window, optimize=True)
        heatmap = np.sqrt(nearby) @ np.sqrt(wanted)
        found.append((np.maximum(pre.sum((0, 1)) - post.sum((0, 1)), 0), wanted, heatmap))
    return Embedded(*map(np.array, zip(*found, strict=True)))


def _one_hot(image: np.ndarray) -> np.ndarray:
    bins = (image // (256 // _LEVELS)) @ _LEVELS ** np.arange(3)
    return bins[..., None] == np.arange(_LEVELS**3)


def score_retrieval(
    embedded: Embedded, grasps: Sequence[Grasp], num_candidates: int, seed: int
) -> list[bool]:
    """Whether each change is nearest its own goal image, by cosine, among other objects' too."""
    random, kinds = np.random.default_rng(seed), np.array([grasp.kind for grasp in grasps])
    if len(set(kinds)) < num_candidates:
        raise ConfigError(
            f"Retrieval needs {num_candidates} different objects, but the trials grasped only "
            f"{len(set(kinds))}. Raise num_trials, or lower num_candidates."
        )
    goals = embedded.goals / (np.linalg.norm(embedded.goals, axis=1, keepdims=True) + 1e-12)
    results = []
    for number, scores in enumerate(embedded.changes @ goals.T):
        others = random.permutation(np.setdiff1d(kinds, kinds[number]))[: num_candidates - 1]
        rivals = [random.choice(np.flatnonzero(kinds == kind)) for kind in others]
        results.append(bool(np.all(scores[number] > scores[rivals])))
    return results


def find_peak(heatmap: np.ndarray) -> tuple[int, int]:
    """The (row, column) of its greatest value."""
    return divmod(int(heatmap.argmax()), heatmap.shape[1])


def score_localization(embedded: Embedded, grasps: Sequence[Grasp]) -> list[bool]:
    """Whether each heat map peaks on its object, or within 2 pixels of it."""
    pairs = zip(embedded.heatmaps, grasps, strict=True)
    offsets = (np.argwhere(grasp.mask) - find_peak(heatmap) for heatmap, grasp in pairs)
    return [bool(np.any(np.hypot(*offset.T) <= _SLACK)) for offset in offsets]


_REACH = 0.045  # No object is much longer than twice this.


def score_lifting(
    embed: Callable[[Sequence[Grasp]], Embedded], grasps: Sequence[Grasp], seed: int
) -> list[bool]:
    """Whether a grasp at the heat map's peak lifts each held object again, in a new layout.

    The fingers close across the blob at the peak. Only the picture decides where and how.
    """
    camera, results = create_camera(len(grasps[0].mask)), []
    places = camera.on_plane(HEIGHT) @ [1, 1j]
    for number, grasp in enumerate(grasps):
        scene = scatter_things(grasp.things, np.random.default_rng([seed, number]))
        picture = scene.render(camera)
        images = grasp.images | {"pregrasp_image": picture, "postgrasp_image": picture}
        middle = places[find_peak(embed([grasp._replace(images=images)]).heatmaps[0])]
        occupied = places[np.abs(picture - np.median(picture, (0, 1))).max(-1) > 30]
        for _ in range(3):
            gaps = np.abs(occupied - middle)
            blob = occupied[gaps <= max(_REACH, gaps.min())]
            middle = blob.mean()
        yaw = np.angle(np.square(blob - middle).sum()) / 2
        results.append(grasp_at(scene, middle.real, middle.imag, yaw) == grasp.held)
    return results
