"""The ways to turn five demonstrations into a policy: the learners, and their baselines.

Each takes the `Lab`, trains what it needs, and returns a function from demonstrations to a
predictor.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.meta_learning import FineTuner, FunctionTaskInputGenerator
from tensor2robot.meta_learning.evaluation.baselines import KernelRegression
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.models import GeneralRegressionModel, weighted_mean
from tensor2robot.research.metaworld.acting import Arrays, BaselinePredictor, Fit, Predict
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.few_shot.training_data import FewShotTrainingData, MixedTypes
from tensor2robot.research.teaching.trials import HAND_AND_GRIP
from tensor2robot.teaching import teach

Adapt = Callable[[list[scene.Episode]], Any]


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


def _create_network(lab: Lab) -> GeneralRegressionModel:
    features = {"state": {"shape": [lab.data.state_size]}}
    labels = {"action": {"shape": [scene.WINDOW.chunk, 4]}}
    return GeneralRegressionModel(features, labels, episode_window=scene.WINDOW)


@gin.configurable
def meta_learned(
    lab: Lab,
    name: str,
    task_model: Callable[..., Any],
    num_condition: int = 160,
    num_inference: int = 96,
    noisy_share: float = 0.33,
    augment: bool = True,
) -> Adapt:
    """Meta-trains, and adapts the export.

    Args:
      name: Of the folder for the model. Methods that differ only in their exports share one.
      task_model: Wraps the network, as `TaskModel` and `MAMLModel` do.
      num_condition: How many demonstrated steps a training task adapts on.
      num_inference: How many steps of other episodes it is judged on.
      noisy_share: The share of those that come from the noisiest episodes.
      augment: Whether to move and mirror each task's scene.
    """

    def task(rng: np.random.Generator, _: int) -> tuple[Arrays, Arrays]:
        return lab.data.draw_task(rng, num_condition, num_inference, noisy_share, augment)

    model, folder = task_model(_create_network(lab)), lab.out / name
    runs.train(
        model, FunctionTaskInputGenerator(task, num_condition, num_inference), folder, lab.seed
    )
    predictor = runs.export(model, folder)
    return lambda demos: predictor.adapt_to_episodes(_to_episodes(demos))


@gin.configurable
def taught(lab: Lab) -> Adapt:
    """`t2r.teach`: a kernel with fitted scales, which has no use for the other types."""
    return lambda demos: teach(_to_episodes(demos), description=HAND_AND_GRIP, verbose=False)


def _to_episodes(demos: list[scene.Episode]) -> list[Arrays]:
    return [{"state": demo.states, "action": demo.actions[:, 0]} for demo in demos]


@gin.configurable
def fine_tuned(
    lab: Lab,
    name: str,
    learning_rate: float,
    num_steps: int,
    noisy_share: float = 0.33,
    augment: bool = True,
) -> Adapt:
    """Trains one policy on all the types, and fine-tunes it with Adam.

    `learning_rate` and `num_steps` are fine-tuning's. The other settings are `meta_learned`'s.
    """
    model = _create_network(lab)
    samples = MixedTypes(lambda rng: lab.data.draw_task(rng, 0, 96, noisy_share, augment))
    runs.train(model, samples, lab.out / name, lab.seed)
    tuner = FineTuner(model)
    return _wrap_baseline(
        functools.partial(tuner.fine_tune, learning_rate=learning_rate, num_steps=num_steps)
    )


@gin.configurable
def nearest_neighbors(lab: Lab, count: int) -> Adapt:
    """Averages the actions of the `count` nearest demonstrated steps."""

    def fit(features: Arrays, labels: Arrays) -> Predict:
        def predict(queries: Arrays) -> Arrays:
            nearest = np.argsort(_measure_distances(queries, features))[:, :count]
            return {"action": labels["action"][nearest].mean(1)}

        return predict

    return _wrap_baseline(fit)


@gin.configurable
def plain_kernel(lab: Lab, width: float, ridge: float) -> Adapt:
    """`KernelLearner`'s regression on the states themselves."""

    def fit(features: Arrays, labels: Arrays) -> Predict:
        distances = _measure_distances(features, features)
        regression = KernelRegression(distances, labels["action"], width, ridge)
        return lambda queries: {"action": regression.predict(_measure_distances(queries, features))}

    return _wrap_baseline(fit)


def _measure_distances(first: Arrays, second: Arrays) -> np.ndarray:
    return np.linalg.norm(first["state"][:, None] - second["state"], axis=-1)


def _wrap_baseline(fit: Fit) -> Adapt:
    return lambda demos: BaselinePredictor(fit, *scene.to_samples(demos), scene.WINDOW)
