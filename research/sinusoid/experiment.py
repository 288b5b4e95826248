"""Train each learner on sine waves, and test its export on new ones."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.data import AbstractInputGenerator
from tensor2robot.meta_learning import MAMLModel
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.rollouts import summarize
from tensor2robot.specs import TensorSpecStruct

_BLOCK = 256  # Batches drawn at once: a step takes less time than a few small ops do.


def draw_waves(tasks: tuple[int, ...], points: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns x and y, each [*tasks, points, 1], from the open seed scope."""

    def uniform(count: int, low: float, high: float) -> tf.Tensor:
        return tf.random.stateless_uniform([*tasks, count, 1], randomness.next_seed(), low, high)

    amplitude, phase, x = uniform(1, 0.1, 5.0), uniform(1, 0.0, math.pi), uniform(points, -5.0, 5.0)
    return x, amplitude * tf.sin(x - phase)


def as_tasks(x: Any, y: Any, shots: int) -> tuple[TensorSpecStruct, TensorSpecStruct]:
    """A meta model's features and labels, with the first `shots` points to adapt on."""
    features = TensorSpecStruct(
        condition={"features": {"x": x[..., :shots, :]}, "labels": {"y": y[..., :shots, :]}},
        inference={"features": {"x": x[..., shots:, :]}},
    )
    return features, TensorSpecStruct(y=y[..., shots:, :])


@gin.configurable
class SinusoidInputGenerator(AbstractInputGenerator):
    """Batches of new waves y = A sin(x − φ), with A in [0.1, 5], φ in [0, π] and x in [−5, 5]."""

    def __init__(self, num_shots: int = 10, num_queries: int = 10, batch_size: int = 25) -> None:
        super().__init__(batch_size)
        self._num_shots, self._num_queries = num_shots, num_queries

    def create_dataset(self, mode: str, params: Any = None) -> tf.data.Dataset:
        request = self.resolve_params(mode, params)
        subset = runs.get_stream("train" if request.is_training else "validation")

        @tf.autograph.experimental.do_not_convert
        def block(number: tf.Tensor) -> Any:
            with randomness.seed_scope(request.seed, subset, number):
                x, y = draw_waves((_BLOCK, request.batch_size), self._num_shots + self._num_queries)
            return as_tasks(x, y, self._num_shots)

        first, skipped = divmod(request.start_step, _BLOCK)
        batches = tf.data.Dataset.range(first, 2**62).map(block).unbatch().skip(skipped)
        return batches if request.is_training else batches.take(20)


_POINTS = 100


@gin.configurable
def run_sinusoid(
    out: Path,
    seed: int,
    learners: Sequence[str] = ("maml", "meta_sgd", "ridge"),
    num_test_tasks: int = 2000,
    num_shots: int = 5,
    subset: str = "test",
) -> runs.Metrics:
    """Trains each learner, and tests its export on new waves.

    Args:
      learners: Each name is the gin scope of a learner's settings.
      num_test_tasks: The number of waves. A wave's error is the mean over 100 points.
      num_shots: The points shown of each.

    Returns:
      Each learner's mean squared error after one step, and MAML's after none and ten.
    """
    with randomness.seed_scope(seed, runs.get_stream(subset), -1):
        x, y = (part.numpy() for part in draw_waves((num_test_tasks,), num_shots + _POINTS))
    features, labels = as_tasks(x, y, num_shots)

    found = {}
    for name in learners:
        with runs.learner_scope(name):
            model = MAMLModel(gin.REQUIRED)
            predictor = runs.learn(model, SinusoidInputGenerator(), out / name, seed)
            outputs = predictor.predict(features)
            found[name] = outputs["inference_output"]
            if name == "maml":
                found["no_demos"] = outputs["full_inference_output_unconditioned/inference_output"]
                longer = MAMLModel(gin.REQUIRED, num_test_inner_loop_steps=10)
                outputs = runs.export(longer, out / name, "export_10_steps").predict(features)
                found["maml_10_steps"] = outputs["inference_output"]
    _draw(x, y, num_shots, found, out)
    return {f"mse_{k}": summarize(np.square(v - labels.y).mean((1, 2))) for k, v in found.items()}


def _draw(x: np.ndarray, y: np.ndarray, shots: int, found: dict[str, Any], out: Path) -> None:
    columns = min(3, len(x))
    figure = runs.create_figure(3.6 * columns, 3.4)
    axes = figure.subplots(1, columns, squeeze=False, sharey=True)[0]
    for task, plot in enumerate(axes):
        order = np.argsort(x[task, shots:, 0])
        points = x[task, shots:, 0][order]
        plot.plot(points, y[task, shots:, 0][order], color="0.82", linewidth=6, label="the wave")
        for name, predictions in found.items():
            style = ":" if name == "no_demos" else "-"
            plot.plot(points, predictions[task, order, 0], style, linewidth=1.3, label=name)
        plot.scatter(x[task, :shots], y[task, :shots], 35, "black", zorder=3, label="points shown")
        plot.set(title=f"Unseen wave {task + 1}", xlabel="x", ylim=(-6, 6))
    labelled = axes[0].get_legend_handles_labels()
    figure.legend(*labelled, loc="outside lower center", ncols=7, frameon=False)
    figure.savefig(out / "sinusoid.png")
