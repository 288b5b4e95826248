"""Import the drawings, train each learner, and test its export on characters that it never saw."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.data import import_images, read_dataset
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.meta_learning import FewShotInputGenerator, MAMLModel, TaskSplit
from tensor2robot.research import experiment
from tensor2robot.research.omniglot.model import SIZE, OmniglotModel
from tensor2robot.research.omniglot.split import split_characters
from tensor2robot.rollouts import summarize
from tensor2robot.specs import ExtendedTensorSpec

_WAYS, _MANY_WAYS = 5, 20
_BLUR = 1.5  # Pixels.
_log = logging.getLogger("tensor2robot")
_NO_SOURCE = """The Omniglot images are not part of this package. Download images_background.zip and
images_evaluation.zip from https://github.com/brendenlake/omniglot/tree/master/python, and add:
  --gin_bindings "run_omniglot.source = ['images_background.zip', 'images_evaluation.zip']"
A folder or an archive of <alphabet>/<character>/<drawing>.png will do too."""


@gin.configurable
def run_omniglot(
    out: Path,
    seed: int,
    source: str | Sequence[str] | None = None,
    learners: Sequence[str] = ("maml", "ridge"),
    num_test_tasks: int = 2000,
    subset: str = "test",
) -> experiment.Metrics:
    """Trains each learner, and tests its export on 1-shot tasks of unseen characters.

    Args:
      out: The run's folder. What it holds already is not made again.
      seed: Fixes the data, the training and the trials.
      source: Folders or archives of the drawings. Needed until `out` holds their records.
      learners: Each name is the gin scope of a learner's settings.
      num_test_tasks: Also the number of validation tasks.
      subset: "test", or "validation" to tune settings.

    Returns:
      Each learner's 5-way accuracy, and that of the best on validation tasks. `ridge_frozen` is
        `ridge` with batch norm on its moving averages. `accuracy_pixel_rule` takes the nearest
        blurred drawing, and `accuracy_no_demos` is the best learner's when shown nothing. Where
        there are classes enough, each but the last has a 20-way figure too, `..._20_way`.

    Raises:
      ConfigError: If there is no `source`.
      DataError: If it lacks one of Omniglot's two sets.
    """
    experiment.stream(subset)
    records = out / "records"
    if not (records / "t2r_dataset.json").exists():
        if source is None:
            raise ConfigError(_NO_SOURCE)
        import_images(source, records, size=SIZE, mode="L")
    drawings = _read(records)
    subsets = split_characters(drawings)
    if empty := [name for name, characters in subsets.items() if len(characters) < 2]:
        raise DataError(
            f"{source}: expected both of Omniglot's sets, found no {empty[0]} characters"
        )

    def draw(name: str, ways: int = _WAYS) -> np.ndarray:
        return _draw_tasks([drawings[c] for c in subsets[name]], num_test_tasks, ways, seed, name)

    validation, test = draw("validation"), draw(subset)

    predictors, scores = {}, {}
    for name in learners:
        with experiment.learner_scope(name):
            model = MAMLModel(OmniglotModel())
            split = TaskSplit(subsets["train"], subsets["validation"], subsets["test"])
            tasks = FewShotInputGenerator(records, rotations=True, split=split)
            predictors[name] = experiment.learn(model, tasks, out / name, seed)
            if name == "ridge":
                frozen = MAMLModel(OmniglotModel(freeze_batch_norm=True))
                predictors["ridge_frozen"] = experiment.exported(
                    frozen, out / name, "export_frozen"
                )
    for name, predictor in predictors.items():
        scores[name] = _accuracies(_classify(predictor, validation)).mean()
        _log.info("%s scores %.4f on the validation characters", name, scores[name])
    best = max(scores, key=lambda name: scores[name])
    _log.info("The best learner is %s", best)

    def guess(tasks: np.ndarray, suffix: str = "") -> dict[str, np.ndarray]:
        able = {name: p for name, p in predictors.items() if _width(p) >= tasks.shape[2]}
        found = {name: _classify(predictor, tasks) for name, predictor in able.items()}
        found |= {"best": found[best]} if best in found else {}
        return {name + suffix: x for name, x in (found | {"pixel_rule": _nearest(tasks)}).items()}

    guesses = guess(test) | {"no_demos": _classify(predictors[best], test, shown=0)}
    if 4 * len(subsets[subset]) >= _MANY_WAYS:
        guesses |= guess(draw(subset, _MANY_WAYS), "_20_way")
    _draw(test, guesses["best"], best, out)
    return {f"accuracy_{name}": summarize(_accuracies(found)) for name, found in guesses.items()}


def _read(records: Path) -> dict[str, list[np.ndarray]]:
    specs = {
        "image": ExtendedTensorSpec((SIZE, SIZE, 1), tf.uint8, data_format="png"),
        "class": ExtendedTensorSpec((), tf.string),
    }
    drawings: dict[str, list[np.ndarray]] = {}
    for batch in read_dataset(records, specs, batch_size=1024).as_numpy_iterator():
        for name, image in zip(batch["class"], batch["image"], strict=True):
            drawings.setdefault(name.decode(), []).append(image)
    return drawings


def _draw_tasks(
    characters: Sequence[Any], count: int, ways: int, seed: int, subset: str
) -> np.ndarray:
    """[count, 2, ways, ...]: two drawings of each class, a class being a turned character."""
    random = np.random.default_rng([seed, experiment.stream(subset)])

    def pair(number: int) -> np.ndarray:
        drawings = random.choice(characters[number // 4], 2, replace=False)
        return np.rot90(drawings, number % 4, axes=(1, 2))

    classes = (random.choice(4 * len(characters), ways, replace=False) for _ in range(count))
    return np.array([np.stack([pair(number) for number in task], 1) for task in classes])


def _width(predictor: Any) -> int:
    return predictor.get_feature_specification()["condition/labels/label"].shape[-1]


def _classify(predictor: Any, tasks: np.ndarray, shown: int | None = None) -> np.ndarray:
    """The class given to each query, whose right answer is its position."""
    width, ways = _width(predictor), tasks.shape[2]
    shown = ways if shown is None else shown
    labels = np.broadcast_to(np.eye(shown, width), (len(tasks), shown, width))
    features: Mapping[str, Any] = {
        "condition/features/image": tasks[:, 0, :shown],
        "condition/labels/label": labels,
        "inference/features/image": tasks[:, 1],
    }
    return predictor.predict(features)["inference_output"][..., :ways].argmax(-1)


def _nearest(tasks: np.ndarray) -> np.ndarray:
    """The class of the drawing whose ink, centred and blurred, is most like each query's."""
    ink, places = 1 - tasks[..., 0] / np.float32(255), np.arange(SIZE, dtype=np.float32)
    for _ in range(2):  # Along the columns, then along the rows.
        centres = ink.sum(-1) @ places / (ink.sum((-2, -1)) + 1e-9)
        offsets = places[::2, None] - SIZE / 2 + centres[..., None, None] - places
        ink = (np.exp(-np.square(offsets / _BLUR) / 2) @ ink).swapaxes(-2, -1)
    ink = np.sqrt(ink).reshape(*ink.shape[:3], -1)
    ink /= np.linalg.norm(ink, axis=-1, keepdims=True) + 1e-9
    return (ink[:, 1] @ ink[:, 0].swapaxes(1, 2)).argmax(-1)


def _accuracies(guesses: np.ndarray) -> np.ndarray:
    return (guesses == np.arange(guesses.shape[1])).mean(1)


def _draw(tasks: np.ndarray, guesses: np.ndarray, learner: str, out: Path) -> None:
    """Shows the first task, and the first in which the learner makes a mistake."""
    chosen = [0, *1 + np.flatnonzero(_accuracies(guesses[1:]) < 1)[:1]]
    figure = experiment.new_figure(5 * len(chosen), 2.9)
    panels = figure.subfigures(1, len(chosen), squeeze=False, wspace=0.08)[0]
    for panel, task in zip(panels, chosen, strict=True):
        panel.suptitle(
            f"Unseen task {task + 1}{', the first with a mistake' * bool(task)} ({learner})"
        )
        for (side, way), plot in np.ndenumerate(panel.subplots(2, _WAYS)):
            plot.imshow(tasks[task, side, way, ..., 0], cmap="gray", vmin=0, vmax=255)
            guess = guesses[task, way]
            title = f"says {'ABCDE'[guess]}" if side else f"shown {'ABCDE'[way]}"
            plot.set_title(
                title, fontsize=10, color="tab:red" if side and guess != way else "black"
            )
            plot.set(xticks=[], yticks=[])
    figure.savefig(out / "omniglot.png")
