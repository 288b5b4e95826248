"""The convolutional classifier, and its tests on characters that it never saw."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.data import import_images, read_dataset
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.meta_learning import FewShotInputGenerator, MAMLModel, TaskSplit
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.models import AbstractT2RModel
from tensor2robot.preprocessors import NoOpPreprocessor
from tensor2robot.rollouts import summarize
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct

SIZE = 28


@gin.configurable
class InkPreprocessor(NoOpPreprocessor):
    """Makes ink 1 and paper 0, and in training gives each drawing a slight affine distortion.

    Args:
      shift: The greatest, in pixels.
      distortion: The greatest change to an entry of the 2×2 matrix.
    """

    def __init__(self, shift: float = 2.0, distortion: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._shift, self._distortion = shift, distortion

    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        ink = 1 - tf.cast(features.image, tf.float32) / 255
        features.image = self._distort(ink) if mode == "train" else ink
        return features, labels

    def _distort(self, images: tf.Tensor) -> tf.Tensor:
        count, centre = tf.shape(images)[0], (SIZE - 1) / 2
        noise = tf.random.stateless_uniform([count, 2, 3], randomness.next_seed(), -1.0, 1.0)
        change = self._distortion * noise[..., :2]
        shift = self._shift * noise[..., 2:] - centre * tf.reduce_sum(change, -1, keepdims=True)
        rows = tf.reshape(tf.concat([tf.eye(2) + change, shift], -1), [-1, 6])
        moved = tf.raw_ops.ImageProjectiveTransformV3(
            images=images,
            transforms=tf.pad(rows, [[0, 0], [0, 2]]),
            output_shape=[SIZE, SIZE],
            fill_value=0.0,
            interpolation="BILINEAR",
        )
        return tf.ensure_shape(moved, images.shape)


@gin.configurable
class OmniglotModel(AbstractT2RModel):
    """Blocks of a 3×3 convolution, batch norm and ReLU, then logits as `inference_output`.

    Args:
      num_classes: The most classes that a task can have.
      filters: Each convolution's channels.
      strides: Each convolution's stride.
      embedding_norm: If set, the last block has no ReLU, and gives the head a vector this long.
      freeze_batch_norm: Whether batch norm uses its moving averages, whatever a task shows.
      average_maps: Whether the head gets the last maps' means, as in the MAML paper.
    """

    adjustable_settings = ("freeze_batch_norm",)

    def __init__(
        self,
        num_classes: int = 5,
        filters: Sequence[int] = (64, 64, 64, 64),
        strides: Sequence[int] = (2, 2, 2, 2),
        embedding_norm: float | None = None,
        freeze_batch_norm: bool = False,
        average_maps: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_classes = num_classes
        self._blocks = list(zip(filters, strides, strict=True))
        self._norm, self._freeze_batch_norm = embedding_norm, freeze_batch_norm
        self._averages = average_maps

    @property
    def default_preprocessor_cls(self) -> Any:
        return InkPreprocessor

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        image = ExtendedTensorSpec((SIZE, SIZE, 1), tf.float32, data_format="png")
        return TensorSpecStruct(image=image)

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        return TensorSpecStruct(label=ExtendedTensorSpec((self.num_classes,), tf.float32))

    def create_network(self) -> Any:
        layers, stack = keras.layers, []
        for filters, stride in self._blocks:
            stack += [
                layers.Conv2D(filters, 3, stride, "same", use_bias=False),
                layers.BatchNormalization(trainable=not self._freeze_batch_norm),
                layers.ReLU(),
            ]
        vector = layers.GlobalAveragePooling2D() if self._averages else layers.Flatten()
        if self._norm:
            stack[-1:] = [vector, layers.UnitNormalization(), layers.Rescaling(self._norm)]
        else:
            stack.append(vector)
        head = layers.Dense(self.num_classes, use_bias=not self._norm, kernel_initializer="zeros")
        return keras.Sequential([*stack, head])

    def inference_network_fn(self, features: Any, labels: Any, mode: str, *_: Any) -> Any:
        return {"inference_output": self.network(features.image, training=mode == "train")}

    def model_train_fn(self, features: Any, labels: Any, inference_outputs: Any, *_: Any) -> Any:
        log_likelihoods = labels.label * tf.nn.log_softmax(inference_outputs["inference_output"])
        return -tf.reduce_mean(tf.reduce_sum(log_likelihoods, -1))

    def model_eval_fn(self, features: Any, labels: Any, inference_outputs: Any, *_: Any) -> Any:
        guesses = tf.argmax(inference_outputs["inference_output"], -1)
        return {"accuracy": tf.cast(tf.equal(guesses, tf.argmax(labels.label, -1)), tf.float32)}


_VALIDATION = ("Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)")
_TEST = (
    "Kannada",
    "Keble",
    "Malayalam",
    "Manipuri",
    "Mongolian",
    "Old_Church_Slavonic_(Cyrillic)",
    "Oriya",
    "Sylheti",
    "Syriac_(Serto)",
    "Tengwar",
    "Tibetan",
    "ULOG",
)


def split_characters(names: Iterable[str]) -> dict[str, list[str]]:
    """Sorts names that end in `<alphabet>/<character>` into "train", "validation" and "test"."""
    subsets: dict[str, list[str]] = {"train": [], "validation": [], "test": []}
    for name in names:
        alphabet, character = f"/{name}".split("/")[-2:]
        is_test = alphabet in _TEST or (alphabet == "Gurmukhi" and character >= "character42")
        subset = "test" if is_test else "validation" if alphabet in _VALIDATION else "train"
        subsets[subset].append(name)
    return subsets


_WAYS, _MANY_WAYS = 5, 20
_BLUR = 1.5  # Pixels.
_log = logging.getLogger(__name__)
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
) -> runs.Metrics:
    """Trains each learner, and tests its export on 1-shot tasks of unseen characters.

    Args:
      source: Folders or archives of the drawings. Needed until `out` holds their records.
      learners: Each name is the gin scope of a learner's settings.
      num_test_tasks: Also the number of validation tasks.

    Returns:
      Each learner's 5-way accuracy, and that of the best on validation tasks. `ridge_frozen` is
        `ridge` with batch norm on its moving averages. `accuracy_pixel_rule` takes the nearest
        blurred drawing, and `accuracy_no_demos` is the best learner's when shown nothing. Where
        there are classes enough, each but the last has a 20-way figure too, `..._20_way`.
    """
    runs.get_stream(subset)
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
        with runs.learner_scope(name):
            model = MAMLModel(OmniglotModel())
            split = TaskSplit(subsets["train"], subsets["validation"], subsets["test"])
            tasks = FewShotInputGenerator(records, rotations=True, split=split)
            predictors[name] = runs.learn(model, tasks, out / name, seed)
            if name == "ridge":
                frozen = MAMLModel(OmniglotModel(freeze_batch_norm=True))
                predictors["ridge_frozen"] = runs.export(frozen, out / name, "export_frozen")
    for name, predictor in predictors.items():
        scores[name] = _score_guesses(_classify(predictor, validation)).mean()
        _log.info("%s scores %.4f on the validation characters", name, scores[name])
    best = max(scores, key=lambda name: scores[name])
    _log.info("The best learner is %s", best)

    def guess(tasks: np.ndarray, suffix: str = "") -> dict[str, np.ndarray]:
        able = {name: p for name, p in predictors.items() if _count_classes(p) >= tasks.shape[2]}
        found = {name: _classify(predictor, tasks) for name, predictor in able.items()}
        if best in found:
            found["best"] = found[best]
        return {
            name + suffix: x
            for name, x in (found | {"pixel_rule": _classify_by_pixels(tasks)}).items()
        }

    guesses = guess(test) | {"no_demos": _classify(predictors[best], test, num_demos=0)}
    if 4 * len(subsets[subset]) >= _MANY_WAYS:
        guesses |= guess(draw(subset, _MANY_WAYS), "_20_way")
    _draw(test, guesses["best"], best, out)
    return {f"accuracy_{name}": summarize(_score_guesses(found)) for name, found in guesses.items()}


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
    random = np.random.default_rng([seed, runs.get_stream(subset)])

    def pair(number: int) -> np.ndarray:
        drawings = random.choice(characters[number // 4], 2, replace=False)
        return np.rot90(drawings, number % 4, axes=(1, 2))

    classes = (random.choice(4 * len(characters), ways, replace=False) for _ in range(count))
    return np.array([np.stack([pair(number) for number in task], 1) for task in classes])


def _count_classes(predictor: Any) -> int:
    return predictor.get_feature_specification()["condition/labels/label"].shape[-1]


def _classify(predictor: Any, tasks: np.ndarray, num_demos: int | None = None) -> np.ndarray:
    """The class given to each query, whose right answer is its position."""
    width, ways = _count_classes(predictor), tasks.shape[2]
    num_demos = ways if num_demos is None else num_demos
    labels = np.broadcast_to(np.eye(num_demos, width), (len(tasks), num_demos, width))
    features: Mapping[str, Any] = {
        "condition/features/image": tasks[:, 0, :num_demos],
        "condition/labels/label": labels,
        "inference/features/image": tasks[:, 1],
    }
    return predictor.predict(features)["inference_output"][..., :ways].argmax(-1)


def _classify_by_pixels(tasks: np.ndarray) -> np.ndarray:
    """The class of the drawing whose ink, centred and blurred, is most like each query's."""
    ink, places = 1 - tasks[..., 0] / np.float32(255), np.arange(SIZE, dtype=np.float32)
    for _ in range(2):  # Along the columns, then along the rows.
        centres = ink.sum(-1) @ places / (ink.sum((-2, -1)) + 1e-9)
        offsets = places[::2, None] - SIZE / 2 + centres[..., None, None] - places
        ink = (np.exp(-np.square(offsets / _BLUR) / 2) @ ink).swapaxes(-2, -1)
    ink = np.sqrt(ink).reshape(*ink.shape[:3], -1)
    ink /= np.linalg.norm(ink, axis=-1, keepdims=True) + 1e-9
    return (ink[:, 1] @ ink[:, 0].swapaxes(1, 2)).argmax(-1)


def _score_guesses(guesses: np.ndarray) -> np.ndarray:
    return (guesses == np.arange(guesses.shape[1])).mean(1)


def _draw(tasks: np.ndarray, guesses: np.ndarray, learner: str, out: Path) -> None:
    """Shows the first task, and the first in which the learner makes a mistake."""
    chosen = [0, *1 + np.flatnonzero(_score_guesses(guesses[1:]) < 1)[:1]]
    figure = runs.create_figure(5 * len(chosen), 2.9)
    panels = figure.subfigures(1, len(chosen), squeeze=False, wspace=0.08)[0]
    for panel, task in zip(panels, chosen, strict=True):
        remark = ", the first with a mistake" if task else ""
        panel.suptitle(f"Unseen task {task + 1}{remark} ({learner})")
        for (side, way), plot in np.ndenumerate(panel.subplots(2, _WAYS)):
            plot.imshow(tasks[task, side, way, ..., 0], cmap="gray", vmin=0, vmax=255)
            guess = guesses[task, way]
            title = f"says {'ABCDE'[guess]}" if side else f"shown {'ABCDE'[way]}"
            plot.set_title(
                title, fontsize=10, color="tab:red" if side and guess != way else "black"
            )
            plot.set(xticks=[], yticks=[])
    figure.savefig(out / "omniglot.png")
