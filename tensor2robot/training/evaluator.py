"""What evaluating means on either engine: one exact pass over each named set."""

import abc
import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tensor2robot.checkpoints import Checkpoint
from tensor2robot.errors import DataError
from tensor2robot.models.results import Mean, terms_of
from tensor2robot.training.failures import explained
from tensor2robot.training.job import Metrics
from tensor2robot.training.run import Run

# Not the run's seed: any job that evaluates a checkpoint gets the same figures.
SEED = 0

Stop = Callable[[], Any]


def metric_rows(mean: Mean) -> tf.Tensor:
    """A batch's `[total, count]` for each term of a metric. A pass adds them up."""
    rows = [[tf.cast(tf.reduce_sum(part), tf.float32) for part in term] for term in terms_of(mean)]
    return tf.convert_to_tensor(rows)


def metric_value(sums: tf.Tensor) -> tf.Tensor:
    """A metric from its rows' sums. It is NaN if the first term counted nothing."""
    totals, counts = tf.unstack(sums, axis=1)
    first = tf.where(counts[0] != 0, totals[0] / counts[0], tf.constant(math.nan, sums.dtype))
    return first + tf.reduce_sum(tf.math.divide_no_nan(totals[1:], counts[1:]))


class Evaluator(abc.ABC):
    """Evaluates a run's checkpoints. An engine supplies the pass."""

    def __init__(self, run: Run) -> None:
        self._run, run._score = run, self.score
        self._datasets: dict[str, Any] = {}

    @abc.abstractmethod
    def _one_pass(self, name: str, checkpoint: Checkpoint, stop: Stop) -> Mapping[str, float]:
        """A set's metrics, or none if it has no batch. It may end early once `stop` is true."""

    def open_datasets(self) -> None:
        """Makes the data sets, which finds a bad file pattern before any training is spent."""
        for name, generator in self._run.job.eval_generators.items():
            generator.set_specification_from_model(self._run.model, "eval")
            with explained(generator):
                self._datasets[name] = generator.create_dataset_input_fn("eval")({"seed": SEED})

    def score(self, name: str, checkpoint: Checkpoint, stop: Stop = bool) -> dict[str, float]:
        """A checkpoint's metrics on one set, the loss first. The run is not told."""
        values = self._one_pass(name, checkpoint, stop)
        if not values:
            kind = type(self._run.job.eval_generators[name]).__name__
            raise DataError(f"The evaluation set {name!r} ({kind}) is empty")
        return {key: values[key] for key in sorted(values, key=lambda key: (key != "loss", key))}

    def evaluate(self, checkpoint: Checkpoint, stop: Stop = bool) -> None:
        """Scores every set and tells the run, unless `stop` turns true on the way."""
        metrics = Metrics()
        for name in self._run.job.eval_generators:
            metrics[name] = self.score(name, checkpoint, stop)
            if stop():
                return
        self._show(checkpoint.step, metrics)
        self._run.after_evaluation(checkpoint, metrics)

    def _show(self, step: int, metrics: Metrics) -> None:  # noqa: B027
        """Writes TensorBoard's events, unless the pass has."""
