"""The ways to predict moves from three demonstrations: the learner, and its controls."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.data import GeneratorInputGenerator
from tensor2robot.meta_learning import FineTuner, FunctionTaskInputGenerator, TaskModel
from tensor2robot.models import GeneralRegressionModel, weighted_mean
from tensor2robot.research import experiment
from tensor2robot.research.franka.episodes import HORIZON, NUM_DEMONSTRATIONS, Arrays, joined

# An episode's samples have the features, and the label `move`.
Tasks = Sequence[Sequence[Arrays]]
# Takes demonstrations and an episode's features, and returns its moves.
Method = Callable[[Sequence[Arrays], Arrays], np.ndarray]


def split(samples: Arrays) -> tuple[Arrays, Arrays]:
    """The features and the labels."""
    return {key: x for key, x in samples.items() if key != "move"}, {"move": samples["move"]}


def errors(predicted: np.ndarray, samples: Arrays) -> np.ndarray:
    """How far each sample's prediction is from where the hand ends up."""
    return np.linalg.norm(predicted[:, -1] - samples["move"][:, -1], axis=-1)


def still(_: Sequence[Arrays], asked: Arrays) -> np.ndarray:
    return np.zeros([len(asked["hand"]), HORIZON, 3])


def constant_velocity(_: Sequence[Arrays], asked: Arrays) -> np.ndarray:
    return asked["velocity"][:, -1:] * np.arange(1, HORIZON + 1)[:, None]


def nearest_neighbor(demonstrations: Sequence[Arrays], asked: Arrays) -> np.ndarray:
    """The move of the nearest demonstrated step. Each feature counts alike, whatever its size."""
    shown, squares = joined(demonstrations), 0.0
    for key, values in asked.items():
        known, rows = (x.reshape(len(x), -1) for x in (shown[key], values))
        squares += np.square(rows[:, None] - known).sum(-1) / (known.var(0).sum() + 1e-6)
    return shown["move"][np.argmin(squares, 1)]


@gin.configurable("franka_meta_learned")
def meta_learned(tasks: Tasks, folder: Path, seed: int, shown: int, asked: int) -> Method:
    """Meta-trains on `shown` steps of three episodes and `asked` of another, and exports."""

    def task(rng: np.random.Generator, _: int) -> tuple[Arrays, Arrays]:
        episodes = tasks[int(rng.integers(len(tasks)))]
        other, *three = (episodes[n] for n in rng.permutation(len(episodes)))
        sides = _drawn(rng, three[:NUM_DEMONSTRATIONS], shown), _drawn(rng, [other], asked)
        return split(_turned(rng, joined(sides)))

    model = TaskModel(_network(tasks), gin.REQUIRED)
    data = FunctionTaskInputGenerator(task, shown, asked)
    predictor = experiment.learn(model, data, folder, seed)
    return lambda shown, asked: predictor.adapt(*split(joined(shown))).predict(asked)["move"]


@gin.configurable("franka_fine_tuned")
def fine_tuned(
    tasks: Tasks, folder: Path, seed: int, learning_rate: float, steps: Sequence[int]
) -> Method:
    """Trains one network on all tasks, and fine-tunes it for one of `steps`.

    That is the number which does best on the third demonstration, after tuning on the other two.
    """

    def samples(seed: int) -> Iterator[tuple[Arrays, Arrays]]:
        rng = np.random.default_rng(seed)
        for episodes in itertools.cycle(tasks):
            drawn = _turned(rng, _drawn(rng, episodes, 16))
            yield from (split({key: x[n] for key, x in drawn.items()}) for n in range(16))

    model, rng = _network(tasks), np.random.default_rng(seed)
    # Whole episodes, since a thousand batches of single samples would take longer than training.
    model.preprocessor.fit(split(_turned(rng, episode)) for task in tasks for episode in task)
    experiment.train(model, GeneratorInputGenerator(samples), folder, seed)
    tuner = FineTuner(model)

    def predict(shown: Sequence[Arrays], asked: Arrays, count: int) -> np.ndarray:
        return tuner.fine_tune(*split(joined(shown)), learning_rate, count)(asked)["move"]

    def method(shown: Sequence[Arrays], asked: Arrays) -> np.ndarray:
        *others, last = shown
        best = min(steps, key=lambda n: errors(predict(others, split(last)[0], n), last).mean())
        return predict(shown, asked, best)

    return method


def _network(tasks: Tasks) -> GeneralRegressionModel:
    features, labels = (
        {k: {"shape": x.shape[1:]} for k, x in s.items()} for s in split(tasks[0][0])
    )
    return GeneralRegressionModel(features, labels, loss_function=_distance)


def _distance(labels: tf.Tensor, predictions: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
    squares = tf.reduce_sum(tf.square(predictions - labels), -1)
    return weighted_mean(tf.sqrt(squares + 1e-3), weights)


def _drawn(rng: np.random.Generator, episodes: Sequence[Arrays], count: int) -> Arrays:
    samples = joined(episodes)
    size = len(samples["move"])
    rows = rng.choice(size, count, replace=size < count)
    return {key: x[rows] for key, x in samples.items()}


def _turned(rng: np.random.Generator, samples: Arrays) -> Arrays:
    """The task turned about the robot's base, and maybe mirrored, since six tasks are few."""
    angle = rng.uniform(-0.5, 0.5)
    cos, sin = np.cos(angle), np.sin(angle)
    turn = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) * [1, rng.choice([-1, 1]), 1]
    return samples | {k: samples[k] @ turn.astype(np.float32) for k in ("hand", "velocity", "move")}
