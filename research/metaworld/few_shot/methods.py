"""The ways to turn five demonstrations into a policy: the learners, and their controls.

Each takes the `Lab`, trains what it needs, and returns a function from demonstrations to a policy.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.meta_learning import FineTuner, FunctionTaskInputGenerator
from tensor2robot.models import GeneralRegressionModel, weighted_mean
from tensor2robot.research import experiment
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.few_shot.training_data import (
    Arrays,
    FewShotTrainingData,
    MixedKinds,
)

Predict = Callable[[Arrays], Mapping[str, np.ndarray]]
Adapt = Callable[[Arrays, Arrays], Predict]


@dataclasses.dataclass(frozen=True)
class Lab:
    """What every method is given."""

    data: FewShotTrainingData
    out: Path
    seed: int


@gin.configurable
def chunk_loss(
    labels: tf.Tensor, predictions: tf.Tensor, weights: Any = None, decay: float = 0.8
) -> tf.Tensor:
    """A smooth absolute error. Each step of a chunk counts `decay` times the one before."""
    shares = decay ** np.arange(labels.shape[-2], dtype=np.float32)[:, None]
    errors = tf.sqrt(tf.square(predictions - labels) + 0.01) - 0.1
    return weighted_mean(errors * (shares / shares.mean()), weights)


def _network(lab: Lab) -> GeneralRegressionModel:
    features = {"state": {"shape": [lab.data.state_size]}}
    labels = {"action": {"shape": [scene.WINDOW.chunk, 4]}}
    return GeneralRegressionModel(features, labels, episode_window=scene.WINDOW)


@gin.configurable
def meta_learned(
    lab: Lab,
    name: str,
    task_model: Callable[..., Any],
    shown: int = 160,
    asked: int = 96,
    stray_share: float = 0.33,
    augment: bool = True,
) -> Adapt:
    """Meta-trains, and adapts the export.

    Args:
      lab: The data, the run's folder and its seed.
      name: Of the folder for the model. Methods that differ only in their exports share one.
      task_model: Wraps the network, as `TaskModel` and `MAMLModel` do.
      shown: How many demonstrated steps a training task adapts on.
      asked: How many steps of other episodes it is judged on.
      stray_share: The share of those that come from the noisiest episodes.
      augment: Whether to move and mirror each task's scene.

    Returns:
      The function that adapts.
    """

    def task(rng: np.random.Generator, _: int) -> tuple[Arrays, Arrays]:
        return lab.data.task(rng, shown, asked, stray_share, augment)

    model, folder = task_model(_network(lab)), lab.out / name
    experiment.train(model, FunctionTaskInputGenerator(task, shown, asked), folder, lab.seed)
    predictor = experiment.exported(model, folder)
    return lambda features, labels: predictor.adapt(features, labels).predict


@gin.configurable
def fine_tuned(
    lab: Lab,
    name: str,
    learning_rate: float,
    num_steps: int,
    stray_share: float = 0.33,
    augment: bool = True,
) -> Adapt:
    """Trains one policy on all the kinds, and fine-tunes it with Adam.

    Args:
      lab: The data, the run's folder and its seed.
      name: Of the folder for the pre-trained model.
      learning_rate: Of fine-tuning.
      num_steps: Of fine-tuning.
      stray_share: As in `meta_learned`.
      augment: As in `meta_learned`.

    Returns:
      The function that adapts.
    """
    model = _network(lab)
    samples = MixedKinds(lambda rng: lab.data.task(rng, 0, 96, stray_share, augment))
    experiment.train(model, samples, lab.out / name, lab.seed)
    tune = FineTuner(model).fine_tune
    return functools.partial(tune, learning_rate=learning_rate, num_steps=num_steps)


@gin.configurable
def nearest_neighbors(lab: Lab, count: int) -> Adapt:
    """Returns the function that averages the `count` nearest steps' actions. `lab` is not used."""

    def adapt(features: Arrays, labels: Arrays) -> Predict:
        def predict(asked: Arrays) -> Arrays:
            nearest = np.argsort(_distances(asked["state"], features["state"]))[:, :count]
            return {"action": labels["action"][nearest].mean(1)}

        return predict

    return adapt


@gin.configurable
def plain_kernel(lab: Lab, width: float, ridge: float) -> Adapt:
    """Returns `KernelLearner`'s regression on the states over `width`, with `ridge`; no `lab`."""

    def adapt(features: Arrays, labels: Arrays) -> Predict:
        def kernel(states: np.ndarray) -> np.ndarray:
            r = _distances(states, features["state"]) / width
            return (1 + r) * np.exp(-r)

        actions, matrix = labels["action"], kernel(features["state"])
        mean = actions.mean(0)
        residuals = (actions - mean).reshape(len(actions), -1)
        solved = np.linalg.solve(matrix + ridge * np.eye(len(matrix)), residuals)
        return lambda asked: {
            "action": mean + (kernel(asked["state"]) @ solved).reshape(-1, *mean.shape)
        }

    return adapt


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.linalg.norm(first[:, None] - second, axis=-1)
