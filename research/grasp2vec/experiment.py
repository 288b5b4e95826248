"""Learn from unlabelled grasps, then recognise and find objects that training never saw."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import gin
import numpy as np

from tensor2robot.data import DefaultRecordInputGenerator
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.research.grasp2vec import scoring
from tensor2robot.research.grasp2vec.grasps import Grasp, draw_things, grasp_in_turn
from tensor2robot.research.grasp2vec.model import Grasp2VecModel
from tensor2robot.research.grasp2vec.scoring import score_lifting
from tensor2robot.research.shifts import dim

_OBJECTS, _GRASPS = 6, 3  # In a scene. The last grasp is among four.


@gin.configurable
def run_grasp2vec(
    out: Path,
    seed: int,
    num_train_scenes: int = 3000,
    num_trials: int = 400,
    num_candidates: int = 20,
    subset: str = "test",
) -> runs.Metrics:
    """Learns embeddings from unlabelled grasps, and tests them on the objects of `subset`.

    Args:
      num_train_scenes: Each gives up to three grasps.
      num_trials: Each is one grasp from a scene of its own, with 4 to 6 objects.
      num_candidates: How many objects retrieval chooses among.
    """
    model = Grasp2VecModel()
    sizes = model.scene_size[0], model.goal_size[0]

    def scene(part: str, number: int, objects: int, count: int) -> Iterator[Grasp]:
        random = np.random.default_rng(runs.derive_seed(seed, part, number))
        return grasp_in_turn(draw_things(part, objects, random), random, count, *sizes)

    records = runs.collect(
        out / "grasps",
        model.preprocessor.get_in_feature_specification("train"),
        num_train_scenes,
        lambda number: (grasp.images for grasp in scene("train", number, _OBJECTS, _GRASPS)),
    )
    tries = (scene(subset, number, _OBJECTS - number % _GRASPS, 1) for number in itertools.count())
    grasps = list(itertools.islice(itertools.chain.from_iterable(tries), num_trials))
    ways: dict[str, Callable[[Sequence[Grasp]], scoring.Embedded]] = {}
    for suffix, settings in {"": {}, "_untrained": {"max_train_steps": 0}}.items():
        model, folder = Grasp2VecModel(), out / (suffix[1:] or "trained")
        data = DefaultRecordInputGenerator(records)
        predictor = runs.learn(model, data, folder, seed, **settings)
        ways[suffix] = functools.partial(scoring.embed, predictor)
    ways["_color_histogram"], ways["_outline_rule"] = scoring.embed_colors, scoring.embed_outlines
    ways["_dim_light"] = lambda grasps: ways[""]([_dim_scenes(grasp) for grasp in grasps])
    _draw(grasps, ways[""](grasps[:6]).heatmaps, out)
    results = {}
    for suffix, embed in ways.items():
        found = embed(grasps)
        results[f"retrieval{suffix}"] = scoring.score_retrieval(found, grasps, num_candidates, seed)
        results[f"localization{suffix}"] = scoring.score_localization(found, grasps)
        results[f"success{suffix}"] = score_lifting(embed, grasps, runs.derive_seed(seed, subset))
    return runs.summarize_results(results)


def _dim_scenes(grasp: Grasp) -> Grasp:
    scenes = {key: dim(image) for key, image in grasp.images.items() if key != "goal_image"}
    return grasp._replace(images=grasp.images | scenes)


def _draw(grasps: Sequence[Grasp], heatmaps: np.ndarray, out: Path) -> None:
    columns = min(6, len(grasps))
    figure = runs.create_figure(1.6 * columns + 0.3, 4.9)
    axes = figure.subplots(3, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for (goal, scene, heat), grasp, heatmap in zip(axes.T, grasps, heatmaps, strict=False):
        goal.imshow(grasp.images["goal_image"])
        scene.imshow(grasp.images["pregrasp_image"])
        scene.plot(*scoring.find_peak(heatmap)[::-1], "k+", markersize=12)
        heat.imshow(heatmap, "inferno")
        heat.contour(grasp.mask, [0.5], colors="cyan", linewidths=0.8)
    titles = ["unseen object", "scene, and peak", "heat map, and truth"]
    for plot, title in zip(axes[:, 0], titles, strict=True):
        plot.set_ylabel(title)
    figure.savefig(out / "grasp2vec.png")
