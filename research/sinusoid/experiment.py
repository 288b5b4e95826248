"""Train each learner, and test its export on new waves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np

from tensor2robot import randomness
from tensor2robot.meta_learning import MAMLModel
from tensor2robot.research import experiment
from tensor2robot.research.sinusoid.tasks import SinusoidInputGenerator, as_tasks, draw_waves
from tensor2robot.rollouts import summarize

_POINTS = 100


@gin.configurable
def run_sinusoid(
    out: Path,
    seed: int,
    learners: Sequence[str] = ("maml", "meta_sgd", "ridge"),
    num_test_tasks: int = 2000,
    num_shots: int = 5,
    subset: str = "test",
) -> experiment.Metrics:
    """Trains each learner, and tests its export on new waves.

    Args:
      out: The run's folder. What it holds already is not made again.
      seed: Fixes the data, the training and the trials.
      learners: Each name is the gin scope of a learner's settings.
      num_test_tasks: The number of waves. A wave's error is the mean over 100 points.
      num_shots: The points shown of each.
      subset: "test", or "validation" to tune settings.

    Returns:
      Each learner's mean squared error after one step, and MAML's after none and ten.
    """
    with randomness.seed_scope(seed, experiment.stream(subset), -1):
        x, y = (part.numpy() for part in draw_waves((num_test_tasks,), num_shots + _POINTS))
    features, labels = as_tasks(x, y, num_shots)

    found = {}
    for name in learners:
        with experiment.learner_scope(name):
            model = MAMLModel(gin.REQUIRED)
            predictor = experiment.learn(model, SinusoidInputGenerator(), out / name, seed)
            outputs = predictor.predict(features)
            found[name] = outputs["inference_output"]
            if name == "maml":
                found["no_demos"] = outputs["full_inference_output_unconditioned/inference_output"]
                longer = MAMLModel(gin.REQUIRED, num_test_inner_loop_steps=10)
                outputs = experiment.exported(longer, out / name, "export_10_steps").predict(
                    features
                )
                found["maml_10_steps"] = outputs["inference_output"]
    _draw(x, y, num_shots, found, out)
    return {f"mse_{k}": summarize(np.square(v - labels.y).mean((1, 2))) for k, v in found.items()}


def _draw(x: np.ndarray, y: np.ndarray, shots: int, found: dict[str, Any], out: Path) -> None:
    columns = min(3, len(x))
    figure = experiment.new_figure(3.6 * columns, 3.4)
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
